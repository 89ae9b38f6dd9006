"""Translation of a chat request to protobuf."""

from collections.abc import Sequence

from triptych.v1 import common_pb2
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidRequest
from triptych_gateway.media.data_urls import as_url
from triptych_gateway.openai.chat.media import MediaSource, fill_media
from triptych_gateway.openai.chat.messages import Message
from triptych_gateway.openai.chat.schema import ChatRequest
from triptych_gateway.openai.chat.tools import Function, SomeTools, Tool
from triptych_gateway.openai.choices.translate import as_text, shared_fields

_ROLES = {
    "system": pb.ROLE_SYSTEM,
    "developer": pb.ROLE_SYSTEM,
    "user": pb.ROLE_USER,
    "assistant": pb.ROLE_ASSISTANT,
    "tool": pb.ROLE_TOOL,
    "function": pb.ROLE_TOOL,
}
_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


def chat_request(chat: ChatRequest, request_id: str) -> tuple[pb.GenerateRequest, list[MediaSource]]:
    """Builds the GenerateRequest for a chat body. It is complete once its sources have been through `fetch_media`."""
    if chat.top_logprobs and not chat.logprobs:
        raise InvalidRequest("top_logprobs needs `logprobs` to be true.", "top_logprobs")
    request = shared_fields(chat, request_id, (chat.top_logprobs or 0) if chat.logprobs else None)
    if chat.max_completion_tokens:
        request.stopping.max_tokens = chat.max_completion_tokens
    request.split_reasoning = True
    if chat.prediction:
        request.prediction = chat.prediction.text()
    _add_rendering(request, chat)
    _add_tools(request, chat)
    sources = [
        source for i, message in enumerate(chat.messages) for source in _add_message(request, message, f"messages[{i}]")
    ]
    return request, sources


def _add_rendering(request: pb.GenerateRequest, chat: ChatRequest) -> None:
    request.chat_template_kwargs = as_text(chat.template_variables() or None)
    request.mm_processor_kwargs = as_text(chat.mm_processor_kwargs or None)
    request.media_io_kwargs = as_text(chat.media_io_kwargs or None)
    request.continue_final_message = bool(chat.continue_final_message)
    if chat.add_generation_prompt is not None:
        request.add_generation_prompt = chat.add_generation_prompt


def _add_tools(request: pb.GenerateRequest, chat: ChatRequest) -> None:
    for function in chat.functions or [tool.function for tool in chat.tools or ()]:
        request.tools.add(
            name=function.name,
            description=function.description,
            parameters=as_text(function.parameters),
            strict=function.strict,
        )
    function_call = chat.function_call if chat.functions else None
    request.tool_choice.MergeFrom(_tool_choice(function_call or chat.tool_choice or "auto"))
    request.tool_choice.single_call |= chat.parallel_tool_calls is False or bool(chat.functions)


def _tool_choice(choice: str | Function | Tool | SomeTools) -> pb.ToolChoice:
    if isinstance(choice, str):
        return pb.ToolChoice(mode=_TOOL_MODES[choice])
    if isinstance(choice, Tool):
        return _tool_choice(choice.function)
    if isinstance(choice, Function):
        return pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, names=[choice.name], single_call=True)
    if not (names := [tool.function.name for tool in choice.allowed_tools.tools]):
        raise InvalidRequest("allowed_tools needs at least one tool.", "tool_choice")
    return pb.ToolChoice(mode=_TOOL_MODES[choice.allowed_tools.mode], names=names)


def _add_message(request: pb.GenerateRequest, message: Message, param: str) -> list[MediaSource]:
    """Appends a message to the request, and returns its media parts, whose bytes are still to be fetched."""
    if message.content is None and message.role not in ("assistant", "function") and not message.images:
        raise InvalidRequest(f"{param} needs `content`.", f"{param}.content")
    if message.role == "function" and not message.name:
        raise InvalidRequest(f"{param} needs the function's `name`.", f"{param}.name")
    added = request.messages.add(role=_ROLES[message.role], name=message.name, tool_call_id=message.tool_call_id)
    if message.role == "assistant":
        added.reasoning = message.reasoning or message.reasoning_content or ""
    for call in message.tool_calls or ():
        added.tool_calls.add(id=call.id, name=call.function.name, arguments=as_text(call.function.arguments))
    if message.function_call or message.role == "function":
        _link_function(request.messages, message)
    content = added.content
    sources = []
    for i, image in enumerate(message.images or ()):
        media = content.add(media=pb.Media(modality=common_pb2.MODALITY_IMAGE, detail=common_pb2.DETAIL_HIGH)).media
        sources.append(MediaSource(media, as_url(image), f"{param}.images[{i}]"))
    for i, part in enumerate(message.content or ()):
        where = f"{param}.content[{i}].{part.type}"
        value = getattr(part, part.type)
        is_text = part.type in ("text", "refusal")
        if value is None and (is_text or not part.uuid):
            raise InvalidRequest(f"A part of type {part.type} needs the field `{part.type}`.", where)
        if is_text:
            content.add(text=value)
        elif source := fill_media(content.add().media, part, where):
            sources.append(source)
    return sources


def _link_function(messages: Sequence[pb.Message], message: Message) -> None:
    """Completes the last of `messages` from one in the older form, whose calls and results have no ids.

    A call is named after its message's place, in the nine letters and digits that Mistral's templates insist on.
    """
    added = messages[-1]
    if function := message.function_call:
        if not message.tool_calls:  # Some clients keep both forms of the same call.
            added.tool_calls.add(id=f"fn{len(messages):07}", name=function.name, arguments=as_text(function.arguments))
    elif not added.tool_call_id:
        calls = messages[-2].tool_calls if len(messages) > 1 else ()
        added.tool_call_id = calls[-1].id if calls else f"fn{len(messages):07}"
