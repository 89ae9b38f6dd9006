"""Makes a rule of a constraint, and compiles it for a vocabulary of bytes to see that it holds.

This may take long or crash, so only the trial's process does it.
"""

import json
import re

from triptych_common.errors import InvalidRequest, quoted
from triptych_llm.structured_output import schema_rule
from triptych_llm.structured_output.constraint import Constraint, Rule, Suspect
from triptych_llm.structured_output.gbnf import reader, writer
from triptych_llm.structured_output.json_text import read_schema
from triptych_llm.structured_output.lark import error_of
from triptych_llm.structured_output.lark_rule import lark_rule
from triptych_llm.structured_output.regex_lexeme import as_lexeme, lexeme_problem
from triptych_llm.structured_output.schema.diagnosis import pattern_problem
from triptych_llm.structured_output.schema.node import SchemaError
from triptych_llm.structured_output.structural_tag import structural_tag_rule

_TAG = re.compile(r'<[^<>"\s]++>')


def make_rule(constraint: Constraint) -> Rule:
    """Raises an InvalidRequest that says what is wrong and where, and quotes none of llguidance's grammar."""
    text = constraint.texts[0]
    param = constraint.param
    try:
        match constraint.kind:
            case "regex":
                return _regex_rule(text, param)
            case "one_of":
                return _choice_rule(constraint.texts, param)
            case "json_schema":
                return schema_rule.value_rule(read_schema(text, param), constraint.json_options, param)
            case "arguments":
                return schema_rule.arguments_rule(
                    read_schema(text, param), constraint.call_format, constraint.tags, param
                )
            case "grammar":
                return _with_tags(_grammar_rule(text.removeprefix("\ufeff"), constraint), text)
            case "structural_tag":
                rule = structural_tag_rule(read_schema(text, param), constraint.json_options, param)
                return _with_tags(rule, rule.body)
    except SchemaError as error:
        raise InvalidRequest(str(error), param) from None


def _regex_rule(pattern: str, param: str) -> Rule:
    body = as_lexeme(pattern, use_ascii="dw")
    if problem := lexeme_problem(pattern, body):
        raise SchemaError(f"The pattern {quoted(pattern)} {problem}.")
    return Rule(body, (Suspect(f"the pattern {quoted(pattern)}", (), param),))


def _choice_rule(texts: tuple[str, ...], param: str) -> Rule:
    body = "ANY\nANY: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
    if error_of(body):
        raise SchemaError("The list of choices is too complex to compile.")
    return Rule(body, (Suspect("the list of choices", (), param),))


def _grammar_rule(text: str, constraint: Constraint) -> Rule:
    if not reader.is_gbnf(text):
        return lark_rule(text, constraint.json_options, constraint.param)
    body = writer.write(reader.read(text))
    if error := error_of(body):
        raise SchemaError(f"The grammar {pattern_problem(error)}.")
    return Rule(body)


def _with_tags(rule: Rule, text: str) -> Rule:
    return rule._replace(tags=tuple(sorted(set(_TAG.findall(text)) - set(rule.tokens))))
