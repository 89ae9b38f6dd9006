"""A steady load played through a model of the encoder and the engine, on a clock of its own."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from triptych_llm.engine.core_sharing import pause_after
from triptych_llm.layers.cache_size import TableShape, keys_seen
from triptych_llm.worker.step_times import StepWork

SEND_S = 0.002
"""What the gateway takes over each request. So one that follows an answer misses the very next step."""

_WARM_UP_ROUNDS = 2
_LEAST_MEASURED = 12  # Requests.


class Load(NamedTuple):
    """Callers that each send the same kind of request, again as soon as it is answered."""

    callers: int
    sequence_tokens: int  # The decoder's prompt, in which media comes first.
    output_tokens: int
    media_tokens: int = 0  # In the prompt, or before it for cross-attention.
    cross_attends: bool = False
    cross_packing: int = 1
    tiles: int = 0  # In which the media is encoded.
    tables: Sequence[TableShape] = ()  # The cache's.
    step_ends: Sequence[int] = ()  # In the prompt, for snapshots of recurrent state.

    @property
    def cross_embeddings(self) -> int:
        return self.media_tokens if self.cross_attends else 0

    @property
    def prefill_tokens(self) -> int:
        return self.cross_embeddings + self.sequence_tokens

    def decode_work(self, num_sequences: int) -> StepWork:
        """A step of answers that are half done."""
        keys_each = self.cross_embeddings / self.cross_packing + self.sequence_tokens + self.output_tokens / 2
        keys = num_sequences * keys_seen(self.tables, keys_each)
        return StepWork(steps=1, tokens=num_sequences, samples=num_sequences, keys_read=keys, key_pairs=keys)

    def prefill_work(self, start: int, end: int) -> StepWork:
        """What a chunk of one prompt adds to its step."""
        context = max(0, end - self.cross_embeddings)
        tokens = context - max(0, start - self.cross_embeddings)
        keys = self.cross_embeddings / self.cross_packing + context if tokens else 0
        key_pairs = tokens * keys_seen(self.tables, keys - tokens / 2)
        is_last = end == self.prefill_tokens
        return StepWork(0, tokens, is_last, keys_seen(self.tables, keys), key_pairs, end - start - tokens)


class Services(NamedTuple):
    """How fast the services work."""

    step_s: Callable[[StepWork], float]
    max_batched_tokens: int
    tile_s: float = 0.0
    prepare_s: float = 0.0  # From a request's arrival until its tiles are queued.
    encoders: int = 1
    # Where the two share cores: how much longer a step takes while the encoder works, and the encoder's speed in it.
    shared_step_slowdown: float = 1.0
    shared_encoder_speed: float = 1.0


class Speeds(NamedTuple):
    """The means of a load's requests."""

    tokens_per_s: float  # After the first token.
    first_token_s: float


@dataclass(eq=False)
class _Request:
    sent_at: float
    encoded_tiles: int = 0
    computed_tokens: int = 0
    first_token_at: float = 0.0
    last_step: int = 0


class Simulation:
    """One run of a load, whose callers start together.

    It follows the services' rules: requests take turns in the encoder tile by tile, and each tile is prefilled as it
    comes, in steps that also carry a token of every answer.
    """

    def __init__(self, load: Load, services: Services) -> None:
        self._load = load
        self._services = services
        self._now = 0.0
        self._num_steps = 0
        self._tile_left_s = services.tile_s  # Of the first request in `_encoding`.
        self._last_sent_at = 0.0
        # A request goes through these in order, and is in the middle two together.
        self._arriving: deque[_Request] = deque()
        self._encoding: deque[_Request] = deque()
        self._prefilling: set[_Request] = set()  # Those that have tokens ready.
        self._decoding: deque[_Request] = deque()
        self._answer_s: dict[_Request, float] = {}

    def run(self) -> Speeds:
        for _ in range(self._load.callers):
            self._send()
        first = _WARM_UP_ROUNDS * self._load.callers
        end = first + max(self._load.callers, _LEAST_MEASURED)
        while len(self._answer_s) < end:
            if self._prefilling or self._decoding:
                self._step()
            else:
                self._wait(math.inf)
        measured = list(self._answer_s)[first:end]
        answer_s = fmean(self._answer_s[each] for each in measured)
        first_token_s = fmean(each.first_token_at - each.sent_at for each in measured)
        return Speeds((self._load.output_tokens - 1) / answer_s, first_token_s)

    def _send(self) -> None:
        self._last_sent_at = max(self._now, self._last_sent_at) + SEND_S
        self._arriving.append(_Request(self._last_sent_at))

    def _step(self) -> None:
        """Runs one step, or as many steps of decoding alone as nothing interrupts."""
        chunks = self._take_chunks()
        prefills = (self._load.prefill_work(each.computed_tokens, end) for each, end in chunks.items())
        work = StepWork(*map(sum, zip(self._load.decode_work(len(self._decoding)), *prefills, strict=True)))
        services = self._services
        is_shared = bool(self._encoding) and services.shared_encoder_speed < 1
        step_s = services.step_s(work) * (services.shared_step_slowdown if is_shared else 1)
        pause_s = pause_after(step_s, len(self._encoding)) if is_shared else 0.0
        repeats = 1
        if not chunks:
            steps_left = self._decoding[0].last_step - self._num_steps
            repeats = max(1, int(min(steps_left, self._until_event_s() / (step_s + pause_s))))
        self._pass((repeats - 1) * pause_s)
        self._pass(repeats * step_s, services.shared_encoder_speed if is_shared else 1.0)
        self._num_steps += repeats
        for request, end in chunks.items():
            self._finish_chunk(request, end)
        while self._decoding and self._decoding[0].last_step <= self._num_steps:
            self._finish_request(self._decoding.popleft())
        if not self._prefilling:
            self._wait(pause_s)

    def _take_chunks(self) -> dict[_Request, int]:
        """The end of the chunk of each prompt that the step has room for."""
        room = max(1, self._services.max_batched_tokens - len(self._decoding))
        chunks = {}
        for request in sorted(self._prefilling, key=lambda each: each.sent_at):
            if room:
                ends = (end for end in self._load.step_ends if end > request.computed_tokens)
                chunks[request] = min(self._ready_tokens(request), request.computed_tokens + room, *ends)
                room -= chunks[request] - request.computed_tokens
        return chunks

    def _ready_tokens(self, request: _Request) -> int:
        load = self._load
        if request.encoded_tiles == load.tiles:
            return load.prefill_tokens
        return load.media_tokens * request.encoded_tiles // load.tiles

    def _finish_chunk(self, request: _Request, end: int) -> None:
        request.computed_tokens = end
        if end == self._ready_tokens(request):
            self._prefilling.remove(request)
        if end == self._load.prefill_tokens:
            request.first_token_at = self._now
            request.last_step = self._num_steps + self._load.output_tokens - 1
            self._decoding.append(request)

    def _finish_request(self, request: _Request) -> None:
        self._answer_s[request] = self._now - request.first_token_at
        self._send()

    def _until_event_s(self, encoder_speed: float = 1.0) -> float:
        """The time until a request arrives or a tile is encoded."""
        arrives_at = self._arriving[0].sent_at + self._services.prepare_s if self._arriving else math.inf
        encoded_in_s = self._tile_left_s / self._encoders_at_work() / encoder_speed if self._encoding else math.inf
        return max(0.0, min(arrives_at - self._now, encoded_in_s))

    def _encoders_at_work(self) -> int:
        return min(self._services.encoders, len(self._encoding))

    def _wait(self, most_s: float) -> None:
        """The engine sleeps, and any event wakes it."""
        self._pass(min(most_s, self._until_event_s()))

    def _pass(self, seconds: float, encoder_speed: float = 1.0) -> None:
        """Moves the clock, while requests arrive and the encoder works."""
        while (until_event_s := self._until_event_s(encoder_speed)) <= seconds:
            seconds -= until_event_s
            self._advance(until_event_s, encoder_speed)
            if self._encoding and self._tile_left_s <= 1e-9:
                self._finish_tile()
            else:
                (self._encoding.append if self._load.tiles else self._prefilling.add)(self._arriving.popleft())
        self._advance(seconds, encoder_speed)

    def _advance(self, seconds: float, encoder_speed: float) -> None:
        self._now += seconds
        self._tile_left_s -= seconds * encoder_speed * self._encoders_at_work()

    def _finish_tile(self) -> None:
        request = self._encoding.popleft()
        request.encoded_tiles += 1
        self._tile_left_s = self._services.tile_s
        self._prefilling.add(request)
        if request.encoded_tiles < self._load.tiles:
            self._encoding.append(request)
