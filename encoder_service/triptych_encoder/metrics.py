"""The encoder's Prometheus metrics."""

from triptych_common.telemetry.metrics import Metrics


class EncoderMetrics(Metrics):
    """The counters and the histogram that several parts update. Each gauge is added by the part that it reads."""

    def __init__(self, model_name: str) -> None:
        super().__init__(model_name=model_name)
        self.queries = self.counter("encoder_cache_queries", "Tiles that callers asked for.")
        self.hits = self.counter("encoder_cache_hits", "Of those, tiles whose equal was cached or on its way.")
        self.stages = self.histogram(
            "encoder_stage_seconds",
            "Decoding a file, cutting its tiles, a tile's wait in the queue, and encoding a batch.",
            stage=("decode", "cut", "queue", "tower"),
        )
