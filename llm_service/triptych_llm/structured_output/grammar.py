"""What a request lets its answer be, as llguidance's grammars."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import llguidance

from triptych_llm.request import Request, ResponseFormat, Tool, Tools, require
from triptych_llm.structured_output.call_format import CallFormat
from triptych_llm.structured_output.json_text import MAX_CHARS, read_parameters, read_schema
from triptych_llm.tokenizer import Tokenizer

# White space is bounded, or a model that wants to say something else would fill the answer with it.
_INDENTED = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = "/(?s:.*)/"
_MAX_PATTERN_CHARS = 8192


class Grammar(NamedTuple):
    """A grammar in llguidance's Lark syntax, and the request field that it came from."""

    source: str
    param: str
    parts: tuple["Grammar", ...] = ()  # All that the caller wrote, if that is not the whole.


def needs_grammar(request: Request) -> bool:
    """Whether the answer is constrained. A free choice among loose tools is only parsed, so any schema will do."""
    tools = request.tools
    enforced = tools.mode == "required" or tools.only or tools.single_call
    return request.response_format is not None or any(enforced or tool.strict for tool in tools.allowed)


def grammars(request: Request, form: CallFormat, tokenizer: Tokenizer) -> list[Grammar]:
    """The grammars of which the answer must match one. A single lexer could not tell an object from a bare call."""
    tools = request.tools
    output = request.response_format
    result = [_output(output)] if output and tools.mode != "required" else []
    if tools.allowed:
        result.append(_calls(tools, form, tokenizer, or_text=tools.mode == "auto" and not output))
    return result


def _output(output: ResponseFormat) -> Grammar:
    param = "response_format"
    texts = output.texts
    if output.kind == "json_schema":
        body = _json(read_schema(texts[0], param), _INDENTED, param)
    elif output.kind == "regex":
        _check_patterns(texts, param)
        body = f"/{llguidance.regex_to_lark(texts[0], use_ascii='dw')}/"
    else:
        require(0 < len(texts) + sum(map(len, texts)) <= MAX_CHARS, param, "one or more texts of at most 1 MiB in all")
        body = "ANY\nANY: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
    return Grammar(f"start: {body}", param)


def _json(schema: dict[str, Any], options: dict[str, Any], param: str) -> str:
    _check_patterns(_patterns(schema), param)
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _patterns(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from [pattern] if isinstance(pattern := value.get("pattern"), str) else ()
        yield from keyed if isinstance(keyed := value.get("patternProperties"), dict) else ()
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _patterns(inner)


def _check_patterns(patterns: Iterable[str], param: str) -> None:
    """Refuses long patterns. One is expanded within a step, when the answer reaches it, in quadratic time."""
    short = all(len(pattern) <= _MAX_PATTERN_CHARS for pattern in patterns)
    require(short, param, f"free of patterns over {_MAX_PATTERN_CHARS} characters")


def _arguments(tool: Tool, enforced: bool) -> str:
    schema = read_parameters(tool) if enforced else {}
    return _json(schema | {"type": "object"}, _ON_ONE_LINE, f"{tool.param}.parameters")


def _calls(tools: Tools, form: CallFormat, tokenizer: Tokenizer, or_text: bool) -> Grammar:
    def tag(text: str) -> str:
        token = tokenizer.control_id(text)
        return f"<[{token}]>" if token is not None else json.dumps(text) if text else ""

    arguments = {tool: _arguments(tool, tool.strict or tools.mode == "required") for tool in tools.allowed}
    opener = tag(form.opener)
    spelled = json.dumps(form.opener)
    more = "" if tools.single_call else f"({json.dumps(form.separator)} {opener} call)*"
    rules = [
        f"calls: call {more}",
        f"call: ({' | '.join(f'tool{i}' for i in range(len(arguments)))}) {tag('}' + form.gap)} {tag(form.closer)}",
        *(f"tool{i}: {tag(form.head(tool.name))} {schema}" for i, (tool, schema) in enumerate(arguments.items())),
    ]
    if not form.opener:
        lead = "" if tokenizer.control_id("<|python_tag|>") is None else tag("<|python_tag|>") + "?"
        rules += [f"start: {lead} calls" + " | TEXT" * or_text, r"TEXT: /\s*([^{\s](?s:.*))?/"]
    elif not or_text:
        rules += [f"start: {opener} calls"]
    elif opener == spelled:
        rules += ["start: TEXT | opened calls", f"opened[lazy]: TEXT {opener}", f"TEXT: {_ANY_TEXT}"]
    else:
        rules += [f"start: TEXT ({opener} calls)?", f"TEXT: {_ANY_TEXT} & ~({_ANY_TEXT} {spelled} {_ANY_TEXT})"]
    parts = (Grammar(f"start: {schema}", f"{tool.param}.parameters") for tool, schema in arguments.items())
    return Grammar("\n".join(rules), "tools", tuple(parts))
