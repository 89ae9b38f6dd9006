"""When the engine's outputs go to the event loop."""

import time
from collections.abc import Callable

from triptych_llm.engine.core import EngineOutputs
from triptych_llm.engine.sequence_state import SequenceState, TokenOutput

_INTERVAL_S_PER_SEQUENCE = 200e-6  # Some five times what the event loop takes to send a message.


class Outbox:
    """Passes outputs on, in order for each sequence. Use it from the engine's thread.

    The event loop needs the GIL to send tokens, and so does the engine to prepare its next step, for which a GPU
    would wait. So an outbox that `holds` keeps them until that step is launched, and the two then work side by side.
    With many sequences, sending would outlast the step, so their tokens go several steps' at a time.
    A sequence's first token, and all before it, never waits.
    """

    def __init__(self, send: Callable[[EngineOutputs], object], holds: bool) -> None:
        self._send = send
        self._holds = holds
        self._held: dict[SequenceState, EngineOutputs] = {}
        self._due: set[SequenceState] = set()  # Those that have ended, or ask for something.
        self._flushed_at = 0.0

    def put(self, outputs: EngineOutputs) -> None:
        urgent: EngineOutputs = []
        for sequence, output in outputs:
            if not (self._holds and sequence.num_output_tokens > 1):
                urgent.append((sequence, output))
                continue
            self._held.setdefault(sequence, []).append((sequence, output))
            if not isinstance(output, TokenOutput) or output.finish_reason:
                self._due.add(sequence)
        if urgent:
            self._send(urgent)

    def note_launch(self) -> None:
        """Call it once a step is launched."""
        if not self._held:
            return
        if time.monotonic() - self._flushed_at >= len(self._held) * _INTERVAL_S_PER_SEQUENCE:
            self.flush()
        elif self._due:
            self._send([each for sequence in self._due for each in self._held.pop(sequence)])
            self._due.clear()

    def flush(self) -> None:
        """Call it before the engine waits."""
        if self._held:
            self._send([each for outputs in self._held.values() for each in outputs])
            self._held = {}
            self._due.clear()
            self._flushed_at = time.monotonic()
