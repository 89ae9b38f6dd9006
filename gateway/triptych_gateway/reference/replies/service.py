"""The replies of the routes that run no model: tokens, models, capacity and status."""

from typing import Literal, NotRequired

from triptych_common.media import Modality
from triptych_gateway.reference.replies.shared import Described, MediaReport


class TokenCount(Described):
    count: int
    """The body's `prompt_tokens`."""
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None
    """With `return_token_strs`."""
    media: list[MediaReport]


class Detokenized(Described):
    prompt: str


class Model(Described):
    id: str
    """The name to send as `model`."""
    object: Literal["model"]
    created: int
    owned_by: Literal["triptych"]
    root: str
    """The hub name or folder of its checkpoint, or of its adapter."""
    parent: str | None
    """Of an adapter, the name of its base."""
    max_model_len: int
    modalities: list[Modality]
    """The media that it takes."""
    generates: bool
    """Whether it answers chat, completions and responses."""
    transcribes: bool
    """Whether it answers the audio routes."""


class ModelList(Described):
    object: Literal["list"]
    data: list[Model]


class Capacity(Described):
    max_concurrent_requests: int
    limited_by: Literal["kv_cache", "max_num_seqs", "max_model_len", "max_mm_tokens"]
    kv_cache_tokens: int
    max_queued_requests: int
    encoder_tokens: int
    """Of one request."""
    replicas: int
    tokens_per_second_per_request: float | None
    """Null if no request fits."""
    first_token_ms: float | None


class ServiceHealth(Described):
    address: str
    serving: bool
    problem: str | None


class LlmHealth(ServiceHealth):
    models: NotRequired[list[str]]
    usage_log: NotRequired[str]
    """Why its usage lines are not being written."""


class Health(Described):
    status: Literal["ok", "degraded", "unavailable", "draining"]
    llm: list[LlmHealth]
    encoder: list[ServiceHealth]
    usage_log: NotRequired[str]
    """Why the gateway's own usage lines are not being written."""


class Ping(Described):
    status: Literal["ok"]


class Version(Described):
    version: str
