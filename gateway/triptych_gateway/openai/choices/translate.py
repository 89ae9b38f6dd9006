"""Translation to protobuf of the fields that chat and text completions share."""

from typing import Any

import pydantic_core

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidRequest
from triptych_gateway.openai.choices.formats import FormatFields
from triptych_gateway.openai.choices.schema import ChoicesRequest

_TRUNCATION_SIDES = {
    None: pb.TRUNCATION_SIDE_UNSPECIFIED,
    "left": pb.TRUNCATION_SIDE_LEFT,
    "right": pb.TRUNCATION_SIDE_RIGHT,
}


def shared_fields(body: ChoicesRequest, request_id: str, top_logprobs: int | None) -> pb.GenerateRequest:
    """A GenerateRequest with the body's model, sampling, stopping and output format, and no prompt yet."""
    return pb.GenerateRequest(
        model=body.model or "",
        sampling=pb.Sampling(
            **{field.name: getattr(body, field.name, None) for field in pb.Sampling.DESCRIPTOR.fields}
        ),
        stopping=pb.Stopping(
            max_tokens=body.max_tokens,
            min_tokens=body.min_tokens or 0,
            stop=body.stop,
            stop_token_ids=body.stop_token_ids,
            ignore_eos=bool(body.ignore_eos),
            include_stop_str_in_output=bool(body.include_stop_str_in_output),
        ),
        max_mm_tokens=body.max_mm_tokens,
        cache_salt=body.cache_salt or "",
        prompt_cache_key=body.prompt_cache_key or "",
        request_id=request_id,
        user=body.end_user,
        n=body.n,
        top_logprobs=top_logprobs,
        response_format=_response_format(body),
        continuous_usage=bool(body.stream and body.stream_options and body.stream_options.continuous_usage_stats),
        add_special_tokens=body.add_special_tokens,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        truncation_side=_TRUNCATION_SIDES[body.truncation_side],
        prompt_logprobs=body.num_prompt_logprobs,
        return_token_ids=bool(body.return_token_ids),
        return_prompt_text=bool(body.return_prompt_text),
        skip_special_tokens=body.skip_special_tokens,
    )


def as_text(value: Any) -> str:
    """A string as it is, None as the empty string, and anything else as JSON."""
    return (value or "") if isinstance(value, str | None) else pydantic_core.to_json(value).decode()


def _response_format(body: FormatFields) -> pb.ResponseFormat | None:
    if not (formats := body.formats()):
        return None
    patterns = body.whitespace_patterns()
    if len(formats) > 1 or len(set(patterns.values())) > 1:
        rivals = list(formats if len(formats) > 1 else patterns)
        raise InvalidRequest(f"Give only one of {' and '.join(rivals)}.", rivals[-1])
    ((kind, value),) = formats.values()
    constraint: dict[str, Any] = {kind: pb.Texts(texts=value) if kind == "one_of" else as_text(value)}
    form = pb.ResponseFormat(**constraint, whitespace_pattern=next(iter(patterns.values()), None))
    if structured := body.structured_outputs:
        form.disable_any_whitespace = bool(structured.disable_any_whitespace)
        form.disable_additional_properties = bool(structured.disable_additional_properties)
    return form
