"""A live session by itself, with a transcriber that needs no model."""

import asyncio
import contextlib
import math
from collections import defaultdict
from types import SimpleNamespace

import pytest

from support.calls import eventually
from support.live import RATE, ToneTranscriber, pcm, silence, text_of, tones
from triptych_common import errors
from triptych_common.media import Detail, Modality
from triptych_llm.request import MediaPart, SpeechRequest
from triptych_llm.serving.live import events
from triptych_llm.serving.live.audio import AudioFormat
from triptych_llm.serving.live.host import Host
from triptych_llm.serving.live.meter import ItemLimits, Meter
from triptych_llm.serving.live.options import LiveOptions, TurnDetection
from triptych_llm.serving.live.session import LiveSession

SECOND = 2 * RATE  # In bytes.
MODEL = SimpleNamespace(
    processor=SimpleNamespace(num_tokens=lambda size: size.samples),
    tokenizer=SimpleNamespace(encode=str.split, escape=str),
    limits=SimpleNamespace(max_mm_tokens=None, max_model_len=448),
)


def settings(finds_turns=True, rate=RATE, most_s=math.inf, **fields):
    audio_format = AudioFormat("pcm_s16le", rate)
    request = SpeechRequest(MediaPart(Modality.AUDIO, b"", Detail.HIGH, "file"), **fields)
    options = LiveOptions(request, audio_format, TurnDetection() if finds_turns else None)
    return options, Meter(MODEL, audio_format, 0, None, lambda: ItemLimits(1 << 30, most_s))


class Caller:
    """Both sides of a session: its service, and whoever reads its events."""

    def __init__(self):
        self.transcriber = ToneTranscriber()
        self.is_loaded = False
        self.held_bytes = self.most_held_bytes = 0
        self.billed = []
        self.events = []
        self.reads = asyncio.Event()
        self.reads.set()

    @contextlib.asynccontextmanager
    async def session(self, **options):
        transcribe = self.transcriber.transcribe
        host = Host(transcribe, lambda: self.is_loaded, self._admit, lambda: asyncio.sleep(0), self._hold)
        async with asyncio.TaskGroup() as tasks:
            session = LiveSession(host, tasks, *settings(**options))
            tasks.create_task(self._read(session))
            yield session
            session.end_audio()
            session.close()
        assert self.held_bytes == 0
        self._check_order()

    def of_kind(self, kind):
        return [event for _, event in self.events if isinstance(event, kind)]

    @property
    def texts(self):
        return [event.transcript.text for event in self.of_kind(events.ItemCompleted)]

    @property
    def spans(self):
        pairs = zip(self.of_kind(events.ItemStarted), self.of_kind(events.ItemCommitted), strict=True)
        return [(started.start_s, committed.end_s) for started, committed in pairs]

    async def _read(self, session):
        while await self.reads.wait() and (event := await session.next_event()):
            self.events.append(event)

    @contextlib.contextmanager
    def _admit(self, usage_id, user):
        yield SimpleNamespace(update=self.billed.append, close=lambda *_: None)

    def _hold(self, size_bytes):
        self.held_bytes += size_bytes
        self.most_held_bytes = max(self.most_held_bytes, self.held_bytes)

    def _check_order(self):
        by_item = defaultdict(list)
        for number, event in self.events:
            by_item[number].append(event)
        for own in (own for number, own in by_item.items() if number):
            kinds = [type(event).__name__ for event in own if not isinstance(event, events.ItemText)]
            endings = (["ItemCommitted", "ItemCompleted"], ["ItemCommitted", "ItemFailed"], ["Cleared"])
            assert isinstance(own[0], events.ItemStarted) and kinds[1:] in endings
            if isinstance(own[-1], events.ItemCompleted):
                pieces = [event.text for event in own if isinstance(event, events.ItemText)]
                assert "".join(pieces) == own[-1].transcript.text
        ended = [number for number, each in self.events if isinstance(each, events.ItemCompleted | events.ItemFailed)]
        settled = [each.size_bytes for each in self.of_kind(events.Progress)]
        assert ended == sorted(ended) and settled == sorted(set(settled))


@pytest.fixture
def caller():
    return Caller()


async def speak(session, data, piece_bytes=SECOND // 10):
    """No faster than the session's passes, which wait for no clock."""
    for at in range(0, len(data), piece_bytes):
        await session.append(data[at : at + piece_bytes])
        for _ in range(5):
            await asyncio.sleep(0)


async def test_turns_do_not_depend_on_how_the_audio_is_cut():
    data = pcm(tones(range(4)), silence(3.33), tones(range(4, 7)), silence(0.7), tones([7]))
    callers = {piece_bytes: Caller() for piece_bytes in (333, 4801, len(data))}
    for piece_bytes, caller in callers.items():
        async with caller.session() as session:
            await speak(session, data, piece_bytes)
        assert caller.texts == ["w0 w1 w2 w3", "w4 w5 w6", "w7"] and caller.spans == callers[333].spans
        assert caller.of_kind(events.Progress)[-1] == events.Progress(len(data), len(data) / SECOND)


async def test_text_comes_while_the_speaker_talks_and_the_pass_at_the_pause_is_the_last(caller):
    async with caller.session() as session:
        await speak(session, pcm(tones(range(12))))
        early = "".join(event.text for event in caller.of_kind(events.ItemText))
        await speak(session, pcm(silence(0.3)))
        assert not caller.of_kind(events.ItemCommitted)
        passes = list(caller.transcriber.requests)
        await speak(session, pcm(silence(0.3), tones([20, 21])))
    assert early.startswith(text_of(range(5))) and caller.texts == [text_of(range(12)), "w20 w21"]
    assert [each.is_unfinished for each in passes] == [True] * (len(passes) - 1) + [False]
    later = caller.transcriber.requests[len(passes) :]
    assert (later[-1].said, later[-1].usual_language) == ("", "en") and not any("w0" in each.said for each in later)
    assert [usage.completion_tokens for usage in caller.billed] == [12, 2]


async def test_early_text_does_not_hold_a_turn_to_the_language_before(caller):
    def german(request, seconds):
        return request.usual_language if request.usual_language and (request.said or seconds < 3) else "de"

    async with caller.session() as session:
        await speak(session, pcm(tones(range(3)), silence(1)))
        caller.transcriber.language_of = german
        await speak(session, pcm(tones(range(3, 20))))
        assert len(caller.of_kind(events.ItemText)) > 1
    assert [each.transcript.language for each in caller.of_kind(events.ItemCompleted)] == ["en", "de"]


async def test_a_pause_that_does_not_end_the_turn_loses_no_words(caller):
    async with caller.session() as session:
        await speak(session, pcm(tones([0, 1]), silence(0.3), tones([2])))
    assert caller.texts == ["w0 w1 w2"] and sum(not each.is_unfinished for each in caller.transcriber.requests) == 2


async def test_a_loaded_engine_gets_one_pass_for_a_turn(caller):
    caller.is_loaded = True
    async with caller.session() as session:
        await speak(session, pcm(tones(range(12)), silence(1)))
    assert caller.texts == [text_of(range(12))] and len(caller.transcriber.requests) == 1


async def test_a_partial_pass_gives_way_to_the_final_one(caller):
    caller.transcriber.may_answer = lambda request: not request.is_unfinished
    async with caller.session(finds_turns=False) as session:
        await speak(session, pcm(tones(range(6))))
    assert caller.texts == [text_of(range(6))] and caller.transcriber.num_cancelled == 1


async def test_partial_passes_that_loop_settle_nothing(caller):
    async with caller.session() as session:
        await speak(session, pcm(tones([1] * 12)))
        early = "".join(event.text for event in caller.of_kind(events.ItemText))
        await speak(session, pcm(tones([1] * 20)))
        later = "".join(event.text for event in caller.of_kind(events.ItemText))
    assert early and len(later.split()) < 16 and caller.texts == [text_of([1] * 32)]


async def test_a_partial_pass_may_fail(caller):
    def may_answer(request):
        if request.is_unfinished:
            raise errors.Unavailable("No encoder.")
        return True

    caller.transcriber.may_answer = may_answer
    async with caller.session() as session:
        await speak(session, pcm(tones(range(6))))
    assert caller.texts == [text_of(range(6))] and caller.transcriber.requests[0].is_unfinished


@pytest.mark.parametrize("is_loaded", [False, True], ids=["with partial passes", "without"])
async def test_a_long_item_has_each_word_once_and_holds_one_window(caller, is_loaded):
    caller.is_loaded = is_loaded
    async with caller.session(finds_turns=False, word_times="aligned") as session:
        await speak(session, pcm(tones(range(100)), silence(30), tones(range(100, 130))), SECOND // 2)
    assert caller.texts == [text_of(range(130))] and caller.most_held_bytes < 30 * SECOND
    (completed,) = caller.of_kind(events.ItemCompleted)
    starts_s = [0.4 * number + 30 * (number >= 100) for number in range(130)]
    assert [word.start_s for word in completed.words] == pytest.approx(starts_s)
    assert "".join(word.text for word in completed.words).lstrip() == caller.texts[0]
    assert completed.transcript.usage.audio_seconds == 82


@pytest.mark.parametrize("is_loaded", [False, True], ids=["with partial passes", "without"])
async def test_a_long_item_is_heard_afresh_after_a_pause_so_its_language_may_change(caller, is_loaded):
    caller.is_loaded = is_loaded
    async with caller.session(finds_turns=False) as session:
        await speak(session, pcm(tones(range(3)), silence(1), tones(range(3, 40)), silence(1), tones(range(40, 80))))
    forced = [each.said.split() for each in caller.transcriber.requests]
    assert caller.texts == [text_of(range(80))] and not any("w39" in said for said in forced)
    assert is_loaded or any({"w2", "w3"} <= set(said) for said in forced)


async def test_silence_is_settled_as_it_comes_and_is_no_item(caller):
    async with caller.session() as session:
        await speak(session, pcm(silence(10)))
        assert caller.of_kind(events.Progress)[-1].duration_s > 6.5 and caller.most_held_bytes < 3 * SECOND
    assert not caller.of_kind(events.ItemStarted)


async def test_commits_and_clears_mix_with_turn_detection(caller):
    async with caller.session() as session:
        session.commit()
        await speak(session, pcm(tones([0, 1])))
        session.commit()
        await speak(session, pcm(tones([2, 3])))
        session.clear()
        await speak(session, pcm(tones([4, 5]), silence(1)))
    assert caller.texts == ["w0 w1", "w4 w5"] and "no audio" in caller.of_kind(events.Refused)[0].error.message
    assert [each.is_detected for each in caller.of_kind(events.ItemCommitted)] == [False, True]
    assert (2, events.Cleared()) in caller.events


async def test_a_new_format_ends_the_open_item_and_keeps_the_clock(caller):
    async with caller.session(finds_turns=False) as session:
        await session.append(pcm(tones([0, 1])) + b"\0")
        session.configure(*settings(finds_turns=False, rate=2 * RATE))
        await session.append(bytes(2 * SECOND))
    assert caller.spans == [(0, 0.8), (0.8, 1.8)] and caller.texts == ["w0 w1", ""]
    assert caller.of_kind(events.Progress)[-1].size_bytes == 2.8 * SECOND + 1


async def test_an_item_over_a_limit_fails_at_its_end_and_the_next_is_heard(caller):
    caller.is_loaded = True
    async with caller.session(most_s=2) as session:
        await speak(session, pcm(tones(range(8)), silence(1), tones([8])))
    assert "--max-media-duration" in caller.of_kind(events.ItemFailed)[0].error.message and caller.texts == ["w8"]
    assert [bool(usage.total_tokens) for usage in caller.billed] == [False, True]


@pytest.mark.parametrize("held_up", ["many items", "much audio", "unread events"])
async def test_a_session_that_is_behind_takes_no_more_and_then_catches_up(caller, held_up):
    async def send():
        for number in range(40):
            await session.append(pcm(tones([number]), silence(1.6 if held_up == "much audio" else 0)))
            if held_up != "much audio":
                session.commit()
            sent.append(number)

    sent = []
    if held_up == "unread events":
        caller.reads.clear()
    else:
        caller.transcriber.may_answer = lambda _: False
    async with caller.session(finds_turns=False) as session:
        sending = asyncio.create_task(send())
        for _ in range(3000):  # Turns of the loop enough to send it all.
            await asyncio.sleep(0)
        assert 0 < len(sent) <= {"many items": 3, "much audio": 30, "unread events": 20}[held_up]
        caller.reads.set()
        caller.transcriber.may_answer = lambda _: True
        await sending
    assert " ".join(caller.texts) == text_of(range(40))


async def test_closing_at_a_pause_leaves_the_rest_unsettled(caller):
    async with caller.session() as session:
        await speak(session, pcm(tones([0, 1])))
        paused = asyncio.create_task(session.until_pause())
        await speak(session, pcm(tones([2])))
        assert not paused.done()
        await speak(session, pcm(silence(0.3)))
        await paused
        session.close()
        await eventually(lambda: caller.of_kind(events.Progress))
        assert caller.texts == ["w0 w1 w2"] and caller.of_kind(events.Progress)[-1].duration_s == pytest.approx(1.4)
