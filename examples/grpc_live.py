"""Transcribes speech from standard input as it comes, over gRPC. It needs only the stubs: `pip install ./protos`.

triptych serve openai/whisper-tiny --llm-port 50052
arecord -q -t raw -f S16_LE -r 16000 | python examples/grpc_live.py [HOST:PORT]
"""

import os
import sys
from collections.abc import Iterator

import grpc

from triptych.v1 import llm_pb2, llm_pb2_grpc


def messages() -> Iterator[llm_pb2.TranscribeLiveRequest]:
    options = llm_pb2.LiveOptions(sample_rate=16_000, turn_detection=llm_pb2.TurnDetection())
    yield llm_pb2.TranscribeLiveRequest(options=options)
    while audio := os.read(sys.stdin.fileno(), 3200):
        yield llm_pb2.TranscribeLiveRequest(audio=audio)


def main(address: str = "127.0.0.1:50052") -> None:
    with grpc.insecure_channel(address) as channel:
        try:
            for event in llm_pb2_grpc.LlmServiceStub(channel).TranscribeLive(messages()):
                if event.HasField("partial"):
                    print(event.partial.text, end="", flush=True)
                elif event.HasField("completed") and event.completed.transcript.text:
                    print()
                elif event.HasField("failed"):
                    print(f"[{event.failed.message}]")
        except grpc.RpcError as error:
            sys.exit(f"{error.code().name}: {error.details()}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) <= 2 else sys.exit(__doc__)
