"""The encoder's Prometheus metrics."""

from triptych_common.telemetry.metrics import Metrics


class EncoderMetrics(Metrics):
    def __init__(self, model_name: str) -> None:
        super().__init__(model_name=model_name)
        self.queries = self.counter("encoder_cache_queries", "Tiles that callers asked for.")
        self.hits = self.counter("encoder_cache_hits", "Of those, tiles that were cached or already on their way.")
        self.stages = self.histogram(
            "encoder_stage_seconds",
            "Decoding a file, cutting its tiles, a tile's wait for the tower, and a batch in the tower.",
            stage=("decode", "cut", "queue", "tower"),
        )
