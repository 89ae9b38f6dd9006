"""When the engine's outputs go to the event loop."""

from collections.abc import Callable

from triptych_llm.engine.core import EngineOutputs


class Outbox:
    """Passes outputs on, in order for each sequence. Use it from the engine's thread.

    The event loop needs the GIL to send tokens, and so does the engine to prepare its next step, for which a GPU
    would wait. So an outbox that `holds` keeps them until that step is launched, and the two then work side by side.
    A sequence's first token, and all before it, never waits.
    """

    def __init__(self, send: Callable[[EngineOutputs], object], holds: bool) -> None:
        self._send = send
        self._holds = holds
        self._held: EngineOutputs = []

    def put(self, outputs: EngineOutputs) -> None:
        urgent: EngineOutputs = []
        for sequence, output in outputs:
            can_wait = self._holds and sequence.num_output_tokens > 1
            (self._held if can_wait else urgent).append((sequence, output))
        if urgent:
            self._send(urgent)

    def flush(self) -> None:
        """Call it once a step is launched, and before the engine waits."""
        if self._held:
            self._send(self._held)
            self._held = []
