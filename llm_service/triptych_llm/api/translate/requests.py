"""Reads a GenerateRequest."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import ContextLengthExceeded, InvalidRequest
from triptych_common.rpc import wire
from triptych_common.rpc.tenants import scoped_salt
from triptych_llm.api.translate.media import read_media
from triptych_llm.request import (
    BASE,
    LoraRequest,
    MediaOptions,
    MediaPart,
    Message,
    OutputOptions,
    PromptOptions,
    Request,
    ResponseFormat,
    SamplingParams,
    Stopping,
    TokenLimits,
    Tool,
    ToolCall,
    Tools,
    require,
)

_ROLES = {pb.ROLE_SYSTEM: "system", pb.ROLE_USER: "user", pb.ROLE_ASSISTANT: "assistant", pb.ROLE_TOOL: "tool"}
_TOOL_MODES: dict[int, Literal["auto", "none", "required"]] = {
    pb.TOOL_MODE_UNSPECIFIED: "auto",
    pb.TOOL_MODE_AUTO: "auto",
    pb.TOOL_MODE_NONE: "none",
    pb.TOOL_MODE_REQUIRED: "required",
}
_MANY_PARTS = 1024
_MAX_SALT_CHARS = 1024
_MAX_TOKEN_IDS = 1 << 22  # More than any context. Reading them holds the GIL.
_SAMPLING_PARAMS = frozenset(field.name for field in dataclasses.fields(SamplingParams))


def has_many_parts(request: pb.GenerateRequest) -> bool:
    """Whether `read_request` would take over about 10 ms. Finding that out takes far less."""
    parts = (1 + len(message.content) + len(message.tool_calls) for message in request.messages)
    return any(total > _MANY_PARTS for total in itertools.accumulate(parts, initial=len(request.tools)))


def read_request(
    request: pb.GenerateRequest, default_sampling: SamplingParams, lora: LoraRequest = BASE, tenant: str = ""
) -> Request:
    wire.check_part_count(len(message.content) + len(message.tool_calls) for message in request.messages)
    messages = (_read_message(message, f"messages[{i}]") for i, message in enumerate(request.messages))
    return Request(
        messages=tuple(_with_results_in_order(messages)),
        raw_prompt=_read_raw_prompt(request.prompt) if request.HasField("prompt") else None,
        prompt_options=_read_prompt_options(request),
        media_options=MediaOptions(request.mm_processor_kwargs, request.media_io_kwargs),
        sampling=read_sampling(request.sampling, default_sampling),
        token_limits=TokenLimits(request.sampling.allowed_token_ids, request.sampling.bad_words),
        stopping=_read_stopping(request.stopping),
        output_options=_read_output_options(request),
        max_mm_tokens=request.max_mm_tokens if request.HasField("max_mm_tokens") else None,
        cache_salt=read_salt(request.cache_salt, tenant),
        prompt_cache_key=request.prompt_cache_key,
        num_choices=request.n if request.HasField("n") else 1,
        response_format=_read_response_format(request.response_format),
        tools=_read_tools(request.tools, request.tool_choice),
        group=request.group,
        lora=lora,
        prediction=request.prediction if request.HasField("prediction") else None,
        tenant=tenant,
    )


def read_salt(cache_salt: str, tenant: str) -> str:
    require(len(cache_salt) <= _MAX_SALT_CHARS, "cache_salt", f"at most {_MAX_SALT_CHARS} characters")
    return scoped_salt(tenant, cache_salt)


def read_sampling(sampling: pb.Sampling | pb.TranscribeOptions, defaults: SamplingParams) -> SamplingParams:
    given = {field.name: value for field, value in sampling.ListFields() if field.name in _SAMPLING_PARAMS}
    return dataclasses.replace(defaults, **given)


def _read_stopping(stopping: pb.Stopping) -> Stopping:
    return Stopping(
        max_tokens=stopping.max_tokens if stopping.HasField("max_tokens") else None,
        min_tokens=stopping.min_tokens,
        strings=tuple(stopping.stop),
        token_ids=frozenset(stopping.stop_token_ids),
        ignore_eos=stopping.ignore_eos,
        include_stop=stopping.include_stop_str_in_output,
    )


def _read_output_options(request: pb.GenerateRequest) -> OutputOptions:
    return OutputOptions(
        skip_special_tokens=request.skip_special_tokens or not request.HasField("skip_special_tokens"),
        shows_doctags=not request.skip_special_tokens,
        top_logprobs=request.top_logprobs if request.HasField("top_logprobs") else None,
        prompt_logprobs=request.prompt_logprobs if request.HasField("prompt_logprobs") else None,
        return_token_ids=request.return_token_ids,
        return_prompt_text=request.return_prompt_text,
        split_reasoning=request.split_reasoning,
    )


def _read_prompt_options(request: pb.GenerateRequest) -> PromptOptions:
    require(request.truncation_side in pb.TruncationSide.values(), "truncation_side", "left or right")
    given = {field.name: value for field, value in request.ListFields()}
    return PromptOptions(
        chat_template_kwargs=request.chat_template_kwargs,
        add_generation_prompt=given.get("add_generation_prompt", not request.continue_final_message),
        continue_final_message=request.continue_final_message,
        add_special_tokens=given.get("add_special_tokens", request.HasField("prompt") or None),
        truncate_prompt_tokens=given.get("truncate_prompt_tokens"),
        truncation_side="right" if request.truncation_side == pb.TRUNCATION_SIDE_RIGHT else "left",
    )


def _read_response_format(form: pb.ResponseFormat) -> ResponseFormat | None:
    if not (kind := form.WhichOneof("kind")):
        return None
    return ResponseFormat(
        kind=kind,
        texts=tuple(form.one_of.texts) if kind == "one_of" else (getattr(form, kind),),
        disable_any_whitespace=form.disable_any_whitespace,
        whitespace_pattern=form.whitespace_pattern if form.HasField("whitespace_pattern") else None,
        disable_additional_properties=form.disable_additional_properties,
    )


def _read_tools(tools: Iterable[pb.Tool], choice: pb.ToolChoice) -> Tools:
    require(choice.mode in _TOOL_MODES, "tool_choice", "auto, none or required")
    offered = (Tool(t.name, t.description, t.parameters, t.strict, f"tools[{i}]") for i, t in enumerate(tools))
    return Tools(tuple(offered), _TOOL_MODES[choice.mode], frozenset(choice.names), choice.single_call)


def _with_results_in_order(messages: Iterable[Message]) -> Iterator[Message]:
    """Sorts tool results into the order of their calls. Few templates show ids, so the model goes by order."""
    order: dict[str, int] = {}
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results:
            run.sort(key=lambda result: order.get(result.call_id, len(order)))
        order = {call.id: index for index, call in enumerate(call for message in run for call in message.calls)}
        yield from run


def _read_raw_prompt(prompt: pb.RawPrompt) -> str | tuple[int, ...]:
    if len(prompt.token_ids.ids) > _MAX_TOKEN_IDS:
        message = f"A prompt may have at most {_MAX_TOKEN_IDS:,} token ids, even if it is truncated."
        raise ContextLengthExceeded(message, "prompt")
    return prompt.text if prompt.HasField("text") else tuple(prompt.token_ids.ids)


def _read_message(message: pb.Message, param: str) -> Message:
    require(message.role in _ROLES, f"{param}.role", "system, user, assistant or tool")
    require(not message.tool_calls or message.role == pb.ROLE_ASSISTANT, f"{param}.tool_calls", "an assistant's")
    require(not message.reasoning or message.role == pb.ROLE_ASSISTANT, f"{param}.reasoning", "an assistant's")
    calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls)
    parts = tuple(_read_part(part, f"{param}.content[{i}]") for i, part in enumerate(message.content))
    return Message(_ROLES[message.role], parts, message.name, calls, message.tool_call_id, message.reasoning)


def _read_part(part: pb.Part, param: str) -> str | MediaPart:
    if part.HasField("text"):
        return part.text
    if not part.HasField("media"):
        raise InvalidRequest("A part needs text or media.", param)
    return read_media(part.media, param)
