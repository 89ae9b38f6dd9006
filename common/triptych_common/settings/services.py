"""Every setting of the three services.

A field `max_num_seqs` is the flag --max-num-seqs and the variable TRIPTYCH_MAX_NUM_SEQS.
"""

import os
from dataclasses import dataclass
from typing import Any, Literal

from triptych_common.settings.field import setting
from triptych_common.settings.generation import generation_overrides, generation_source
from triptych_common.settings.lora import LoraModule, lora_modules
from triptych_common.settings.parsers import (
    ENDLESS,
    addresses,
    block_size,
    byte_size,
    capped,
    context_size,
    device_name,
    hub_token,
    json_names,
    json_object,
    key_file,
    keys,
    kv_cache_dtype,
    log_level,
    media_limits,
    metrics_prefix,
    names,
    one_key,
    one_of,
    parser_name,
    positive,
    request_size,
    token_count,
    url_prefix,
    whole,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MIB = 1 << 20
GIB = 1 << 30

_INT32_MAX = (1 << 31) - 1


def port(default: int) -> Any:
    return setting(default, whole(0, 65535), "PORT", "Port to listen on.")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The settings that all three services have."""

    host: str = setting("127.0.0.1", str, "HOST", "Address to listen on.")
    api_key: tuple[str, ...] = setting((), keys, "KEY…", "Bearer keys that the API requires.")
    api_key_file: str = setting(
        "", key_file, "KEYFILE", "YAML from each tenant's name to its keys. It is read again when it changes."
    )
    trusted_peer_key: tuple[str, ...] = setting(
        (), keys, "KEY…", "Keys that the services share. A gRPC caller with one may say which tenant a call is for."
    )
    max_request_size: int = setting(128 * MIB, request_size, "SIZE", "Largest request, media included.")
    log_level: str = setting("info", log_level, "LEVEL", "How much to log.")
    max_queued_bytes: int = setting(
        GIB, byte_size, "SIZE", "Most data that open requests may hold in all. Further requests get a 429."
    )
    drain_timeout: float = setting(30.0, positive(86_400), "SECONDS", "Time for open requests to end after SIGTERM.")
    grpc_tls_cert: str | None = setting(None, str, "FILE", "This service's PEM certificate, as server and as caller.")
    grpc_tls_key: str | None = setting(None, str, "FILE", "The certificate's private key.")
    grpc_tls_ca: str | None = setting(None, str, "FILE", "The authorities to trust. Calls to services then use TLS.")
    metrics_port: int | None = setting(None, whole(1, 65535), "PORT", "Serve this service's own /metrics on this port.")
    metrics_prefix: str = setting("triptych", metrics_prefix, "NAME", "Prefix of metric names, such as vllm.")
    otlp_traces_endpoint: str | None = setting(
        None, str, "URL", "Where to send traces. Default: OTEL_EXPORTER_OTLP_ENDPOINT, or nowhere."
    )


@dataclass(frozen=True, kw_only=True)
class CallerSettings(ServerSettings):
    """The settings of a service that calls another: the gateway and the LLM service."""

    peer_api_key: tuple[str, ...] = setting(
        (), one_key, "KEY", "Key for calls to services. Default: --trusted-peer-key, or else --api-key."
    )
    peer_timeout: float = setting(10.0, positive(3600), "SECONDS", "Silence after which a replica counts as lost.")
    resolve_interval: float = setting(5.0, positive(3600), "SECONDS", "Time between look-ups of the replicas' names.")
    usage_log: str | None = setting(
        None, os.path.expanduser, "FILE", "Append the usage lines to this file. Default: standard output."
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(ServerSettings):
    """The settings of a service that loads a model: the encoder and the LLM service."""

    model: str = setting(DEFAULT_MODEL, str, "MODEL", "A hub name or a folder.")
    served_model_name: tuple[str, ...] = setting((), names, "NAME…", "Names to answer to. Default: MODEL.")
    health_port: int | None = setting(None, whole(1, 65535), "PORT", "Also answer health checks here, without TLS.")
    grpc_mutual_tls: bool = setting(False, bool, "", "Take only callers with a certificate from --grpc-tls-ca.")
    revision: str | None = setting(None, str, "REV", "The hub branch, tag or commit.")
    download_dir: str | None = setting(
        None, os.path.expanduser, "DIR", "Where to keep models from the hub. Default: the hub's cache."
    )
    hf_token: str | None = setting(None, hub_token, "KEY", "The token for gated models. Default: HF_TOKEN.")
    hf_overrides: dict[str, Any] | None = setting(None, json_object, "JSON", "Changes to the model's config.json.")
    device: str = setting("auto", device_name, "DEVICE", "auto, cpu, cuda or cuda:N.")
    dtype: str = setting(
        "auto",
        one_of("auto", "float32", "float16", "bfloat16", half="float16", float="float32"),
        "DTYPE",
        "auto, float32, float16 or bfloat16. A CPU computes in float32, and a 16-bit type rounds its weights.",
    )
    quantization: str | None = setting(
        None, str.lower, "METHOD", "int8 rounds float weights as they load. A quantized checkpoint needs no flag."
    )
    activations: Literal["int8", "bfloat16"] | None = setting(
        None, one_of("int8", "bfloat16"), "TYPE", "int8 or bfloat16: a CPU rounds its matmuls' operands, for speed."
    )
    mm_processor_kwargs: dict[str, Any] | None = setting(
        None, json_object, "JSON", 'Overrides for the media processor, such as {"max_pixels": 1003520}.'
    )
    media_io_kwargs: dict[str, Any] | None = setting(
        None, json_object, "JSON", 'How media is read, such as {"video": {"num_frames": 32}}.'
    )
    enable_lora: bool = setting(False, bool, "", "Serve LoRA adapters. --lora-modules implies it.")
    lora_modules: tuple[LoraModule, ...] = setting(
        (), lora_modules, "NAME=PATH…", "PEFT adapters to serve under these names, from folders or the hub."
    )
    max_lora_rank: int | None = setting(None, whole(1), "N", "Refuse an adapter of a higher rank. Default: any rank.")

    @property
    def served_names(self) -> tuple[str, ...]:
        """The model's own names, of which the first is shown. They are those of an adapter that replaces the base."""
        replacing = tuple(module.name for module in self.lora_modules if module.replaces_base)
        return self.served_model_name or replacing or (self.model,)


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(ModelSettings):
    """The settings of `triptych encoder`."""

    port: int = port(50051)
    max_image_pixels: int = setting(150_000_000, capped(whole(1), ENDLESS), "N", "Largest image or frame to decode.")
    max_request_pixels: int = setting(
        10**9, capped(whole(1), ENDLESS), "N", "Most pixels in all of a request's images."
    )
    max_media_duration: float = setting(7200.0, positive(86_400), "SECONDS", "Longest recording or video to decode.")
    max_video_pixels: int = setting(10**11, whole(1), "N", "Largest video to decode, as frames × pixels.")
    max_document_pages: int = setting(1000, capped(whole(1), _INT32_MAX), "N", "Most pages to take from a document.")
    page_timeout: float = setting(30.0, positive(3600), "SECONDS", "Longest time to read or render a PDF's page.")
    embedding_cache_memory: int = setting(512 * MIB, byte_size, "SIZE", "Memory for cached embeddings.")
    encoder_batch_memory: int | None = setting(
        None, byte_size, "SIZE", "Activation memory of one batch of tiles. Default: 48MiB on a CPU, 1GiB on a GPU."
    )
    idle_if_text_only: bool = setting(
        False, bool, "", "With a model that takes only text, load nothing and pass health checks. Default: refuse it."
    )


@dataclass(frozen=True, kw_only=True)
class LlmSettings(ModelSettings, CallerSettings):
    """The settings of `triptych llm`."""

    port: int = port(50052)
    max_request_size: int = setting(  # A request is one gRPC message, whose length is a 32-bit integer.
        128 * MIB, capped(request_size, _INT32_MAX), "SIZE", "Largest request, media included, up to 2GiB."
    )
    encoder: tuple[str, ...] = setting(("127.0.0.1:50051",), addresses, "HOST:PORT[,…]", "The encoder services.")
    chat_template: str | None = setting(None, str, "FILE", "A Jinja chat template, as a file or as text.")
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None, json_object, "JSON", "Variables for the chat template. A request's own come first."
    )
    reasoning_parser: str | None = setting(
        None,
        parser_name,
        "NAME",
        "vLLM's name for the markers of thinking. Needed only if the template does not show them.",
    )
    tool_call_parser: str | None = setting(
        None, parser_name, "NAME", "vLLM's name for the calls' format. It is only checked."
    )
    seed: int | None = setting(None, whole(0), "N", "Makes the requests that have no seed repeat from run to run.")
    generation_config: str = setting(
        "auto", generation_source, "SOURCE", "Sampling defaults: auto for the model's, vllm for none, or a folder."
    )
    override_generation_config: dict[str, Any] | None = setting(
        None, generation_overrides, "JSON", 'Sampling defaults above those, such as {"temperature": 0.5}.'
    )
    speculative_config: dict[str, Any] | None = setting(
        None,
        json_object,
        "JSON",
        'Draft from each request\'s own text: {"method": "ngram", "num_speculative_tokens": 5}.',
    )
    max_model_len: int | None = setting(
        None, context_size, "N", "Context length. Default: auto, the model's or what the KV cache holds if less."
    )
    max_num_seqs: int | None = setting(
        None, capped(whole(1), 1 << 16), "N", "Requests in one step. Default: 64 on a CPU, 256 on a GPU."
    )
    max_num_batched_tokens: int | None = setting(
        None, token_count, "N", "Tokens in one step. Default: 256 on a CPU, 4096 on a GPU."
    )
    max_loras: int | None = setting(
        None, capped(whole(1), _INT32_MAX), "N", "Different adapters in one step, and on a card. Default: all."
    )
    max_num_queued_reqs: int = setting(
        256, capped(whole(1), _INT32_MAX), "N", "Requests that may wait. More get a 429."
    )
    block_size: int = setting(16, block_size, "N", "Tokens in a KV block, a multiple of 16.")
    kv_cache_memory: int | None = setting(
        None, byte_size, "SIZE", "Size of the KV cache. Default: 2GiB on a CPU, what is left of a GPU's share."
    )
    kv_cache_dtype: str = setting(
        "auto", kv_cache_dtype, "DTYPE", "float16, bfloat16 or fp8, to hold more. Default: auto, which rounds nothing."
    )
    gpu_memory_utilization: float = setting(
        0.9, positive(1), "SHARE", "Share of the GPU for this service and its encoders together."
    )
    gpu_memory_reserved: int = setting(0, byte_size, "SIZE", "What other models hold of that share, apart from caches.")
    kv_cache_share: float = setting(1.0, positive(1), "SHARE", "This KV cache's part of what is left of that share.")
    enable_prefix_caching: bool = setting(True, bool, "", "Reuse the KV blocks of a prompt prefix seen before.")
    limit_mm_per_prompt: dict[str, int] | None = setting(
        None, media_limits, "JSON", 'Most items in a request, such as {"image": 4}. Default: only tokens limit them.'
    )
    max_mm_tokens: int | None = setting(None, token_count, "N", "Ceiling on a request's encoder tokens.")
    encoder_lookahead_memory: int = setting(
        256 * MIB, byte_size, "SIZE", "Memory for the embeddings of requests that have not started. 0 asks for none."
    )
    media_cache_memory: int = setting(256 * MIB, byte_size, "SIZE", "Memory for the media that has a uuid.")
    live_idle_timeout: float = setting(
        600.0, positive(86_400), "SECONDS", "End a live session whose caller sends or reads nothing for this long."
    )
    min_output_tokens: int = setting(256, whole(1), "N", "Context that media must leave for the answer.")
    enforce_eager: bool = setting(False, bool, "", "Do not use CUDA graphs. No effect on a CPU.")
    async_scheduling: bool = setting(True, bool, "", "Prepare the next step while this one runs. No effect on a CPU.")
    tensor_parallel_size: int = setting(1, whole(1, 1024), "N", "Devices that share each layer of the decoder.")
    nnodes: int = setting(1, whole(1, 1024), "N", "Machines among which those devices are divided equally.")
    node_rank: int = setting(0, whole(0), "N", "This machine's number among them. Only machine 0 serves.")
    master_addr: str = setting("127.0.0.1", str, "HOST", "The address of machine 0, where the ranks meet.")
    master_port: int = setting(29501, whole(1, 65535), "PORT", "The port there. One machine alone takes a free one.")
    distributed_timeout_seconds: float = setting(
        1800.0, positive(86400), "SECONDS", "How long a machine waits at its start for the others."
    )
    headless: bool = setting(False, bool, "", "Run only ranks here. A --node-rank above 0 implies it.")


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(CallerSettings):
    """The settings of `triptych gateway`."""

    port: int = port(8000)
    llm: tuple[str, ...] = setting(("127.0.0.1:50052",), addresses, "HOST:PORT[,…]", "The LLM services.")
    root_path: str = setting("", url_prefix, "PATH", "The prefix under which a proxy serves the gateway.")
    disable_fastapi_docs: bool = setting(False, bool, "", "Serve neither /docs nor /openapi.json.")
    ssl_certfile: str | None = setting(None, str, "FILE", "A PEM certificate, to serve HTTPS.")
    ssl_keyfile: str | None = setting(None, str, "FILE", "The private key, unless --ssl-certfile holds it.")
    drain_delay: int = setting(
        0, capped(whole(0), _INT32_MAX), "SECONDS", "After SIGTERM, fail /health but take requests for this long."
    )
    client_timeout: float = setting(60.0, positive(86_400), "SECONDS", "Drop a client that stalls for this long.")
    allowed_origins: tuple[str, ...] = setting((), json_names, "ORIGIN…", "Sites whose pages may call the API, or *.")
    allowed_methods: tuple[str, ...] = setting(("*",), json_names, "METHOD…", "Methods that CORS requests may use.")
    allowed_headers: tuple[str, ...] = setting(("*",), json_names, "HEADER…", "Headers that CORS requests may send.")
    allow_credentials: bool = setting(False, bool, "", "Let CORS requests send cookies.")
    allowed_media_domains: tuple[str, ...] = setting(
        (), names, "HOST…", "The only hosts to fetch media from. These may have private addresses."
    )
    allowed_local_media_path: str | None = setting(None, str, "DIR", "The folder that file:// URLs may name.")
    media_fetch_timeout: float = setting(20.0, positive(3600), "SECONDS", "Deadline of each fetch.")
    max_media_fetch_size: int = setting(64 * MIB, byte_size, "SIZE", "Largest file to fetch.")
    uvicorn_log_level: str = setting(
        "warning",
        one_of("critical", "error", "warning", "info", "debug", "trace"),
        "LEVEL",
        "How much the HTTP server logs. From info on, it logs each request.",
    )

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"
