"""Hand-made segments, and an LLM service that answers every recording with them."""

import asyncio
import contextlib
import re

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from triptych.v1 import common_pb2, llm_pb2_grpc
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidMedia
from triptych_common.rpc import status

DURATION_S = 100
NOT_AUDIO = b"not audio"
_LANGUAGES = {"en": "english", "de": "german", "ja": "japanese"}


def segment_of(words, language="en"):
    """A segment of (text, start_s, end_s) triples."""
    return pb.Segment(
        start_s=words[0][1],
        end_s=words[-1][2],
        text="".join(text for text, _, _ in words),
        language=language,
        language_name=_LANGUAGES[language],
        words=[pb.Word(text=text, start_s=start_s, end_s=end_s) for text, start_s, end_s in words],
    )


def spoken(text, start_s=0, word_s=0.3, language="en"):
    """A segment whose words follow each other evenly. `|` is a pause of 0.7 s."""
    words = []
    for word in re.findall(r"\s*\S+", f" {text}"):
        if word.strip() == "|":
            start_s += 0.7
        else:
            words.append((word, start_s, start_s := start_s + word_s))
    return segment_of(words, language)


class ScriptedLlm(llm_pb2_grpc.LlmServiceServicer):
    """Takes the steps of its script for each recording: a Segment to send, an Event to wait for or an error to raise.

    It accepts none while it has a `refusal`. `requests` has the options and the file of each call, and `hung_up` is set
    once a call has ended in any way.
    """

    def __init__(self, transcribes):
        self.address = ""
        self._transcribes = transcribes
        self.play()

    def play(self, *steps):
        self.steps = steps
        self.refusal = None
        self.requests = []
        self.hung_up = asyncio.Event()
        return self

    async def Info(self, request, context):
        return pb.LlmServiceInfoResponse(
            served_names=["scripted"], transcribes=self._transcribes, modalities=[common_pb2.MODALITY_AUDIO]
        )

    async def Transcribe(self, messages, context):
        first, *pieces = [message async for message in messages]
        data = b"".join(piece.data for piece in pieces)
        self.requests.append((first.options, data))
        hung_up = self.hung_up
        try:
            async with status.reporting_errors(context):
                if self.refusal:
                    raise self.refusal
                if data == NOT_AUDIO:
                    raise InvalidMedia("The file is not audio.", "file")
                await context.write(pb.TranscribeResponse(accepted=pb.TranscriptStart(duration_s=DURATION_S)))
                await self._answer(context)
        finally:
            hung_up.set()

    async def _answer(self, context):
        text = ""
        for step in self.steps:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, asyncio.Event):
                await step.wait()
            else:
                text += step.text
                await context.write(pb.TranscribeResponse(segment=step))
        end = pb.TranscriptEnd(text=text.strip(), language_name="english")
        await context.write(pb.TranscribeResponse(finished=end))


@contextlib.asynccontextmanager
async def scripted_llm(transcribes=True):
    llm = ScriptedLlm(transcribes)
    server = grpc.aio.server()
    llm_pb2_grpc.add_LlmServiceServicer_to_server(llm, server)
    healthy = health.aio.HealthServicer()
    await healthy.set(pb.DESCRIPTOR.services_by_name["LlmService"].full_name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
    llm.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        yield llm
    finally:
        await server.stop(None)
