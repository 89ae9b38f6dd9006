"""How the decoder divides a CPU with an encoder that competes for it.

The encoder always uses all its threads. While it works for this service, the decoder uses half of its own. When several
requests wait for it, and the decoder has only answers about media to continue, the decoder also pauses between steps:
its batches then grow, and the encoder gets the time that small ones would have cost. Text-only requests are never
paused for, and anything that arrives ends a pause.

A prompt gains no time by running beside the encoder that it waits for, and each piece of it is a pass over the weights.
So with nothing else to do, its first text waits for its first embeddings, and those for any that follow at once.

Nor is the encoder asked ahead for the queue. That would only take the cores from earlier requests.
"""

from collections.abc import Callable

from triptych_llm.engine.core import EngineCore

_BACKLOG = 2  # Requests that wait for the encoder.
_PAUSE_STEPS = 6
_LONGEST_PAUSE_S = 0.25
_CACHED_TILE_GAP_S = 0.01  # The tiles that an encoder has in its cache come closer together than this.


def pause_after(step_s: float, backlog: int) -> float:
    """The longest pause after a step that only continued answers about media, while `backlog` requests wait."""
    return min(_LONGEST_PAUSE_S, _PAUSE_STEPS * step_s) if backlog >= _BACKLOG else 0.0


class CoreSharing:
    """The policy above, for one engine. Use it from the engine's thread."""

    def __init__(
        self, core: EngineCore, encoder_competes: Callable[[], bool], shares_cores: Callable[[], bool] = lambda: False
    ) -> None:
        """`shares_cores` says whether an encoder is on this service's cores, `encoder_competes` if it is at work."""
        self._core = core
        self._encoder_competes = encoder_competes
        self._shares_cores = shares_cores
        self._backlog = 0

    def before_step(self) -> None:
        awaiting = sum(bool(each.encoder_inputs.num_awaited) for each in self._core.sequences.values())
        self._backlog = awaiting if awaiting and self._encoder_competes() else 0
        self._core.worker.share_cores(self._backlog > 0)
        if self._core.scheduler.waiting:
            self._core.scheduler.lookahead.enabled = not self._shares_cores()

    def postpones(self) -> bool:
        """Whether a step would be only some text before embeddings that are on their way, with nobody in the queue."""
        scheduler = self._core.scheduler
        num_tokens = 0
        for sequence in scheduler.running:
            inputs = sequence.encoder_inputs
            if sequence.num_ready_tokens and (inputs.has_any or not inputs.num_awaited):
                return False
            num_tokens += sequence.num_ready_tokens
        return num_tokens < scheduler.config.max_batched_tokens and not scheduler.waiting and self._shares_cores()

    def linger_s(self) -> float:
        """How long to wait for another command. A step would keep its half of the threads after the encoder is done."""
        all_await = all(each.encoder_inputs.num_awaited for each in self._core.sequences.values())
        return _CACHED_TILE_GAP_S if all_await and self._encoder_competes() else 0.0

    def pause_s(self, step_s: float) -> float:
        """The longest wait after a step that took `step_s`."""
        if not (pause_s := pause_after(step_s, self._backlog)):
            return 0.0
        scheduler = self._core.scheduler
        ready = [each for each in scheduler.running if each.num_ready_tokens]
        only_media = all(each.encoder_inputs.items for each in (*ready, *scheduler.waiting))
        return pause_s if only_media and all(each.is_decoding for each in ready) else 0.0
