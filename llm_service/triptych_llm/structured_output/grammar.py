"""What a request lets its answer be, as llguidance's grammars."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from triptych_common.errors import InvalidRequest, quoted
from triptych_llm.request import Request, Tool, Tools, require
from triptych_llm.structured_output.calls import CallFormat
from triptych_llm.structured_output.calls.parameter_types import ParameterTypes
from triptych_llm.structured_output.constraint import WHITESPACE_PARAM, Constraint, JsonOptions, Rule, Suspect
from triptych_llm.structured_output.json_text import MAX_CHARS, check_schema_size
from triptych_llm.structured_output.lark import ANY_TEXT, Tags, text_without
from triptych_llm.structured_output.schema import patterns

_FORMAT_PARAM = "response_format"


class Grammar(NamedTuple):
    """A grammar in llguidance's Lark syntax, and the request field that it came from."""

    source: str
    param: str
    suspects: tuple[Suspect, ...]
    tag_ids: tuple[int, ...] = ()  # Tokens that may stand for their own text.

    def with_any_spelling(self) -> "Grammar":
        """Where only one text can come next, llguidance otherwise allows only the tokenizer's own way to split it."""
        return self._replace(source=f'%llguidance {{"no_forcing": true}}\n{self.source}')


def needs_grammar(request: Request) -> bool:
    """Whether the answer is constrained. A free choice among loose tools is only parsed, so any schema will do."""
    tools = request.tools
    enforced = tools.mode == "required" or tools.only or tools.single_call
    return request.response_format is not None or any(enforced or tool.strict for tool in tools.allowed)


def constraints(request: Request, form: CallFormat, tags: Tags) -> tuple[Constraint, ...]:
    """All that the caller wrote and the answer must keep to. Each has a `param` of its own."""
    tools = request.tools
    is_required = tools.mode == "required"
    enforced = [tool for tool in tools.allowed if tool.strict or is_required]
    result = [
        Constraint("arguments", (tool.parameters or "{}",), _param(tool), call_format=form, tags=tags)
        for tool in enforced
    ]
    if (output := request.response_format) and not is_required:
        whitespace = output.whitespace_pattern or ""
        require(len(whitespace) <= patterns.MAX_CHARS, WHITESPACE_PARAM, f"at most {patterns.MAX_CHARS} characters")
        options = JsonOptions(
            output.disable_any_whitespace, output.whitespace_pattern, output.disable_additional_properties
        )
        result.append(Constraint(output.kind, output.texts, _FORMAT_PARAM, options))
    for each in result:
        if each.kind == "one_of":
            require(0 < each.characters <= MAX_CHARS, each.param, "one or more texts of at most 1 MiB in all")
        elif each.kind == "regex":
            require(each.characters <= MAX_CHARS, each.param, "a pattern of at most 8192 characters")
        elif each.kind == "grammar":
            require(len(each.texts[0]) <= MAX_CHARS, each.param, "a grammar of at most 1 MiB")
        else:
            check_schema_size(each.texts[0], each.param)
    return tuple(result)


def grammars(
    tools: Tools, rules: Mapping[str, Rule], form: CallFormat, tags: Tags, tag_id: Callable[[str], int | None]
) -> list[Grammar]:
    """The grammars of which the answer must match one. A single lexer could not tell an object from a bare call.

    `rules` are those of the request's constraints, by their `param`. `tag_id` gives the token of a tag that shows in
    an answer's text, if the model has one.
    """
    output = rules.get(_FORMAT_PARAM)
    result = [_format_grammar(output, tag_id)] if output else []
    if tools.allowed:
        arguments = {tool.name: rules.get(_param(tool)) or _any_arguments(form, tags) for tool in tools.allowed}
        calls = _calls(arguments, form, tags, tools.single_call, or_text=tools.mode == "auto" and not output)
        suspects = (
            each._replace(keys=(name, *each.keys)) for name, rule in arguments.items() for each in rule.suspects
        )
        result.append(Grammar(calls, "tools", tuple(suspects)))
    return result


def _format_grammar(rule: Rule, tag_id: Callable[[str], int | None]) -> Grammar:
    for spelling in rule.tokens:
        if tag_id(spelling) is None:
            raise InvalidRequest(
                f"The grammar names the token {quoted(spelling)}, but may name only those of this model's tags that "
                "show in an answer, and no control token. To match that text, put it in quotes.",
                _FORMAT_PARAM,
            )
    tag_ids = tuple(token_id for token_id in map(tag_id, rule.tags) if token_id is not None)
    return Grammar(f"start: {rule.body}", _FORMAT_PARAM, rule.suspects, tag_ids)


@functools.cache
def _any_arguments(form: CallFormat, tags: Tags) -> Rule:
    return Rule(form.arguments_rule({"type": ["object"]}, ParameterTypes(), tags))


def _param(tool: Tool) -> str:
    return f"{tool.param}.parameters"


def _calls(arguments: Mapping[str, Rule], form: CallFormat, tags: Tags, single_call: bool, or_text: bool) -> str:
    bodies = {body: f"arguments{i}" for i, body in enumerate(dict.fromkeys(rule.body for rule in arguments.values()))}
    rules = [
        f"calls: {form.calls_rule('call', tags, single_call)}",
        f"call: {' | '.join(f'tool{i}' for i in range(len(arguments)))}",
        *(
            f"tool{i}: {form.call_rule(name, bodies[rule.body], tags)}"
            for i, (name, rule) in enumerate(arguments.items())
        ),
        *(f"{name}: {body}" for body, name in bodies.items()),
    ]
    opener = tags(form.opener)
    if not form.opener:
        lead = tags(form.lead) + "?" if tags.is_token(form.lead) else ""
        rules += [f"start: {lead} calls" + " | TEXT" * or_text, r"TEXT: /\s*([^{\s](?s:.*))?/"]
    elif not or_text:
        rules += [f"start: {opener} calls"]
    elif tags.is_token(form.opener):
        rules += [f"start: TEXT ({opener} calls)?", f"TEXT: {text_without([form.opener])}"]
    else:
        rules += ["start: TEXT | opened calls", f"opened[lazy]: TEXT {opener}", f"TEXT: {ANY_TEXT}"]
    return "\n".join(rules)
