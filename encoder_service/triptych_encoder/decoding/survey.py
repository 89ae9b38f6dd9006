"""Reads a file's packets without decoding them, to learn how long a stream is and whether all of it is there."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.stream import Discard, Stream

from triptych_encoder.decoding.containers import Wanted, demuxer_of, is_stamped, longest_gap_s, packets, played_streams
from triptych_encoder.decoding.gaps import SHORTEST_GAP_S, with_gaps
from triptych_encoder.decoding.headers import declared_bytes, declared_seconds, lacks_first_cluster, padded_packet_bytes

_FRAMING_BYTES = 300  # The most that a container puts between two packets, unless it pads them.
_OWN_CLOCK_S = 60  # A stream that starts this long after the others have ended is not late: it has another clock.


class Survey(NamedTuple):
    """What the packets say about one stream."""

    lead_s: float  # By which it starts after the file does.
    length_s: float  # From its first packet to its last, with its gaps.
    skipped_s: float  # Of that length, where the file is damaged.
    cut_s: float  # That the file declares outside that length.
    last_offset: int  # In the file, of the last packet of any stream.

    @property
    def missing_s(self) -> float:
        return self.skipped_s + self.cut_s

    @property
    def present_s(self) -> float:
        return max(self.length_s - self.skipped_s, 0)


def survey(
    data: bytes, file: InputContainer, stream: Stream, wanted: Wanted, check: Callable[[int, float], None]
) -> Survey:
    """Reads the whole file. `check` is given the number and the time of each of the stream's packets, and may raise."""
    coverage = _Coverage(file, _FRAMING_BYTES + padded_packet_bytes(data))
    for each in file.streams:
        each.discard = Discard.default

    def pieces() -> Iterator[tuple[float, float | None, float]]:
        index, stamped, is_audio = stream.index, is_stamped(file), stream.type == "audio"
        for packet in packets(file, None, wanted):
            start_s, length_s = coverage.add(packet)
            if packet.stream_index == index and not packet.is_discard:
                length_s = length_s if is_audio else 0.0  # A frame's length is often only the nominal one.
                yield length_s, start_s if stamped else None, length_s

    time_s = 0.0
    for number, (gap_s, length_s) in enumerate(with_gaps(pieces(), longest_gap_s(file, stream))):
        check(number, time_s + gap_s)
        time_s += gap_s + length_s
    return Survey(coverage.lead_s(stream), time_s, *_losses_s(data, file, stream, coverage), coverage.last_offset)


@dataclass
class _Break:
    """A hole in a file's bytes, and the pause in its time that goes with it."""

    block: int  # The number of the block after it. A block is the packets that have one offset.
    hole_bytes: int
    pause_s: float


class _Coverage:
    """The bytes and the times that a file's packets cover, all streams together.

    A demuxer skips damage in silence. That leaves a hole in the bytes and a pause in time, at most a block apart,
    whereas padding leaves only the hole, and a still picture or a muted call only the pause.
    """

    def __init__(self, file: InputContainer, framing_bytes: int) -> None:
        self.end_s = -math.inf
        self.last_offset = 0
        self._ticks_s = {stream.index: float(stream.time_base or 0) for stream in played_streams(file)}
        self._starts_s: dict[int, float] = {}  # By stream.
        self._ends_s: dict[int, float] = {}
        self._paused_s = 0.0
        self._block_pause_s = 0.0  # Of this block, unless a break has it.
        self._framing_bytes = framing_bytes
        self._next_offset = 0
        self._read_bytes = 0
        self._blocks = 0
        self._previous: Any = None
        self._breaks: list[_Break] = []

    def add(self, packet: Any) -> tuple[float | None, float]:
        """Counts a packet. Returns its time stamp and its length, in seconds."""
        self._add_bytes(packet)
        index = packet.stream_index
        stamp = packet.dts if packet.pts is None else packet.pts
        tick_s = self._ticks_s.get(index, 0.0)
        length_s = (packet.duration or 0) * tick_s
        if stamp is None or not tick_s or packet.is_discard:
            return None, length_s
        start_s = stamp * tick_s
        if self._starts_s and start_s - self.end_s > SHORTEST_GAP_S:
            self._add_pause(start_s - self.end_s)
        self._starts_s.setdefault(index, start_s)
        self._ends_s[index] = max(self._ends_s.get(index, start_s), start_s + length_s)
        self.end_s = max(self.end_s, start_s + length_s)
        return start_s, length_s

    @property
    def start_s(self) -> float:
        return min(self._starts_s.values(), default=0.0)

    def lead_s(self, stream: Stream) -> float:
        """The seconds for which other streams play before this one."""
        own_s = self._starts_s.get(stream.index, -math.inf)
        starts_s = [self._starts_s[index] for index, end_s in self._ends_s.items() if own_s < end_s + _OWN_CLOCK_S]
        lead_s = own_s - min(starts_s, default=math.inf)
        return lead_s if lead_s >= SHORTEST_GAP_S else 0.0

    def span_s(self, stream: Stream) -> float:
        return self._ends_s.get(stream.index, 0.0) - self._starts_s.get(stream.index, 0.0)

    def skipped_s(self, removed_s: float) -> float:
        """The seconds of the pauses that are explained by holes, or by `removed_s` of the file being gone."""
        byte_s = self.byte_s()
        broken_s = sum(min(each.hole_bytes * byte_s, each.pause_s) for each in self._breaks)
        return min(broken_s + removed_s, self._paused_s)

    def unread_s(self, end_offset: int) -> float:
        """The seconds that the holes would play, with all from the last packet to `end_offset`."""
        tail_bytes = max(end_offset - self._next_offset - self._framing_bytes, 0)
        return (sum(each.hole_bytes for each in self._breaks) + tail_bytes) * self.byte_s()

    def byte_s(self) -> float:
        """The seconds that a byte plays, on average."""
        if not self._starts_s:
            return 0.0
        played_s = self.end_s - self.start_s - sum(each.pause_s for each in self._breaks)
        return max(played_s, 0) / self._read_bytes

    def _add_bytes(self, packet: Any) -> None:
        offset = packet.pos
        if offset is not None and offset > self.last_offset:
            self._blocks += 1
            hole_bytes = offset - self._next_offset - self._framing_bytes
            if hole_bytes > 0 and self._previous is not None:
                hole_bytes -= sum(each.data_size for each in self._previous.iter_sidedata())  # Such as WebM's alpha.
                if hole_bytes > 0:
                    self._breaks.append(_Break(self._blocks, hole_bytes, self._block_pause_s))
            self._block_pause_s = 0.0
            self.last_offset = self._next_offset = offset
        self._next_offset += packet.size
        self._read_bytes += packet.size
        self._previous = packet

    def _add_pause(self, pause_s: float) -> None:
        self._paused_s += pause_s
        if self._breaks and self._breaks[-1].block >= self._blocks - 1:
            self._breaks[-1].pause_s += pause_s
        else:
            self._block_pause_s += pause_s


def _losses_s(data: bytes, file: InputContainer, stream: Stream, coverage: _Coverage) -> tuple[float, float]:
    """The seconds that were skipped and those that were cut off. Neither is known if no length is declared.

    Bytes and time must both be lacking, since a file may lack only its index, or declare a wrong duration.
    """
    demuxer = demuxer_of(file)
    end_offset = len(data) if demuxer == "ogg" else declared_bytes(data)
    if not end_offset or not is_stamped(file):
        return 0.0, 0.0
    absent_bytes = max(end_offset - len(data), 0)
    if demuxer in ("mov", "avi"):  # They declare each stream's length.
        shortfall_s = max(declared_seconds(data, demuxer, stream) - coverage.span_s(stream), 0)
    elif file.duration and not (demuxer == "asf" and absent_bytes):  # FFmpeg guesses at a short one's duration.
        shortfall_s = max(file.duration / av.time_base - coverage.end_s, 0)
    else:
        shortfall_s = math.inf
    if demuxer != "mov":
        cut_s = min(shortfall_s, coverage.unread_s(end_offset))
        if lacks_first_cluster(data):  # Otherwise a late first packet only means that the clock has an offset.
            cut_s += max(coverage.start_s, 0)
        return coverage.skipped_s(max(absent_bytes * coverage.byte_s() - cut_s, 0)), cut_s
    # Its index gives a packet for any bytes that are there, damaged or not.
    if coverage.last_offset < end_offset and data.find(b"moof\0\0\0\x10mfhd", end_offset) >= 0:
        return 0.0, coverage.unread_s(len(data))  # Fragments go on after a damaged one.
    is_cut = absent_bytes or any(entry.pos > len(data) for entry in stream.index_entries[-1:])
    return 0.0, shortfall_s if is_cut else 0.0
