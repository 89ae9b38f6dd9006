"""The LLM service's Prometheus metrics, under vLLM's names."""

from collections.abc import Sequence

from triptych_common.errors import RequestError
from triptych_common.media import TOKEN_MODALITIES
from triptych_common.telemetry.metrics import TOKENS, Metrics
from triptych_llm.speculation.sources import DraftCounts
from triptych_llm.usage import Timings, Usage

_ENDINGS = ("stop", "length", "abort")
_DRAFT_SOURCES = ("grammar", "prediction", "ngram")


class LlmMetrics(Metrics):
    """The service's metrics. Gauges are added by the owners of what they read.

    `requests` has those of each adapter by its name, and the base's under "". A service with no adapters shows no
    label for them.
    """

    def __init__(self, model_name: str, adapters: Sequence[str] = ("",)) -> None:
        super().__init__(model_name=model_name)
        self.requests = {
            adapter: RequestMetrics(self.labelled(adapter=adapter) if any(adapters) else self, model_name, adapter)
            for adapter in adapters
        }


class RequestMetrics:
    """The counters and histograms that the requests of one adapter feed, or those of the base."""

    def __init__(self, metrics: Metrics, model_name: str, adapter: str) -> None:
        self.served_name = adapter or model_name
        self.adapter = adapter
        counter = metrics.counter
        histogram = metrics.histogram
        self.preemptions = counter("num_preemptions", "Times that a request had to give up its KV blocks.")
        self.inter_token = histogram("inter_token_latency_seconds", "From one token of an answer to the next.")
        self._prompt = counter("prompt_tokens", "The prompt_tokens of accepted requests.")
        self._generated = counter("generation_tokens", "Their completion_tokens.")
        self._encoder = counter("encoder_tokens", "Their encoder tokens.", modality=TOKEN_MODALITIES)
        self._by_tenant = metrics.private_counter("tenant_tokens", "The tokens of ended requests.", "tenant", "kind")
        self._queries = counter("prefix_cache_queries", "Prompt tokens that could be looked up.")
        self._hits = counter("prefix_cache_hits", "Their cached_tokens.")
        self._ended = counter("request_success", "Requests that ended with no error.", finished_reason=_ENDINGS)
        self._failed = counter("request_failure", "The others.", code=[RequestError.code, *RequestError.by_code])
        self._drafts = counter("spec_decode_num_drafts", "Drafts that a step computed.", source=_DRAFT_SOURCES)
        self._drafted = counter("spec_decode_num_draft_tokens", "Their tokens.", source=_DRAFT_SOURCES)
        self._accepted = counter("spec_decode_num_accepted_tokens", "Those that were right.", source=_DRAFT_SOURCES)
        self._prompt_sizes = histogram("request_prompt_tokens", "A request's prompt_tokens.", TOKENS)
        self._answer_sizes = histogram("request_generation_tokens", "A request's completion_tokens.", TOKENS)
        self._per_token = histogram("request_time_per_output_token_seconds", "A request's mean token gap.")
        self._stages = {
            stage: histogram(name, f"A request's timings.{stage}_ms.")
            for stage, name in (
                ("preprocess", "request_preprocess_time_seconds"),
                ("encode", "request_encode_time_seconds"),
                ("queue", "request_queue_time_seconds"),
                ("prefill", "request_prefill_time_seconds"),
                ("decode", "request_decode_time_seconds"),
                ("first_token", "time_to_first_token_seconds"),
                ("total", "e2e_request_latency_seconds"),
            )
        }

    def count(self, before: Usage, now: Usage) -> None:
        """Advances the counters by what a request's usage has grown."""
        self._generated.inc(now.completion_tokens - before.completion_tokens)
        if now.cached_tokens > before.cached_tokens:
            self._hits.inc(now.cached_tokens - before.cached_tokens)
        if not before.prompt_tokens:
            self._prompt.inc(now.prompt_tokens)
            self._queries.inc(now.prompt_tokens)
            for modality, tokens in now.media_tokens.items():
                self._encoder[modality].inc(tokens)

    def count_drafts(self, source: str, counts: DraftCounts) -> None:
        self._drafts[source].inc(counts.num_drafts)
        self._drafted[source].inc(counts.num_tokens)
        self._accepted[source].inc(counts.num_accepted)

    def count_for_tenant(self, tenant: str, usage: Usage) -> None:
        """Adds the usage of a request that has ended. Encoder and cached tokens are among the prompt's."""
        self._by_tenant(tenant, "prompt").inc(usage.prompt_tokens)
        self._by_tenant(tenant, "completion").inc(usage.completion_tokens)
        self._by_tenant(tenant, "encoder").inc(usage.encoder_tokens)
        self._by_tenant(tenant, "cached").inc(usage.cached_tokens)

    def end(self, outcome: str, usage: Usage, timings: Timings, choices: int) -> None:
        """Records a request that has ended."""
        (self._ended if outcome in _ENDINGS else self._failed)[outcome].inc()
        if outcome in ("stop", "length"):
            self._prompt_sizes.observe(usage.prompt_tokens)
            self._answer_sizes.observe(usage.completion_tokens)
            if usage.completion_tokens > choices:
                self._per_token.observe(timings.decode_s / (usage.completion_tokens / choices - 1))
            for stage, histogram in self._stages.items():
                histogram.observe(getattr(timings, f"{stage}_s"))
