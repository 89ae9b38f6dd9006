"""Builders for LlmService requests, and a reader for its answers."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace

from triptych.v1 import common_pb2
from triptych.v1 import llm_pb2 as pb


@dataclass
class File:
    modality: str
    data: bytes
    decoded: object = None  # As the oracle takes it.

    def media(self, detail):
        return pb.Media(modality=f"MODALITY_{self.modality.upper()}", data=self.data, detail=detail)


def request(*parts, low=False, system=None, sampling=None, max_tokens=8, ignore_eos=True, stopping=None, **fields):
    """One user message, whose parts are strings, image files and Files. Greedy unless `sampling` is given."""
    detail = common_pb2.DETAIL_LOW if low else common_pb2.DETAIL_HIGH
    files = [File("image", part) if isinstance(part, bytes) else part for part in parts]
    content = [pb.Part(text=part) if isinstance(part, str) else pb.Part(media=part.media(detail)) for part in files]
    opening = [pb.Message(role=pb.ROLE_SYSTEM, content=[{"text": system}])] if system else []
    return pb.GenerateRequest(
        messages=[*opening, pb.Message(role=pb.ROLE_USER, content=content)] if parts else [],
        sampling=pb.Sampling(**{"temperature": 0} if sampling is None else sampling),
        stopping=pb.Stopping(max_tokens=max_tokens, ignore_eos=ignore_eos, **stopping or {}),
        **fields,
    )


@dataclass
class Reply:
    accepted: pb.Accepted
    text: str
    tokens: list
    finished: pb.Finished


async def read_reply(call):
    first, *deltas, last = [event async for event in call]
    kinds = [event.WhichOneof("event") for event in (first, *deltas, last)]
    assert kinds == ["accepted", *["delta"] * len(deltas), "finished"]
    tokens = [token for event in deltas for token in event.delta.token_ids]
    return Reply(first.accepted, "".join(event.delta.text for event in deltas), tokens, last.finished)


async def read_choices(call):
    """Each choice's deltas as one. It checks the order of the events."""
    first, *middle, last = [event async for event in call]
    assert first.HasField("accepted") and last.HasField("finished")
    scores = [event.prompt_logprobs for event in middle if event.HasField("prompt_logprobs")]
    choices = [pb.Delta() for _ in last.finished.choices]
    for event in middle[len(scores) :]:
        choice = choices[event.delta.index]
        assert event.HasField("delta") and not choice.finish_reason
        event.delta.text = choice.text + event.delta.text
        event.delta.reasoning = choice.reasoning + event.delta.reasoning
        choice.MergeFrom(event.delta)
    assert [each.finish_reason for each in choices] == [each.finish_reason for each in last.finished.choices]
    positions = [position for each in scores for position in each.positions]
    return SimpleNamespace(accepted=first.accepted, prompt_logprobs=positions, choices=choices, finished=last.finished)


def speech_messages(data, **options):
    pieces = [pb.TranscribeRequest(data=data[at : at + 100_000]) for at in range(0, len(data), 100_000)]
    return [pb.TranscribeRequest(options=options), *pieces]


async def read_transcript(call):
    first, *middle, last = [event async for event in call]
    assert first.HasField("accepted") and last.HasField("finished")
    segments = [event.segment for event in middle if event.HasField("segment")]
    return SimpleNamespace(accepted=first.accepted, segments=segments, finished=last.finished)


async def eventually(condition):
    """Waits for a condition, which may be async. The deadline only ends a test that would hang."""
    async with asyncio.timeout(60):
        while not (await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(0.01)
