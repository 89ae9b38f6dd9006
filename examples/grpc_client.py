"""Asks the LLM service about an image, over gRPC. It needs only the stubs: `pip install ./protos`.

triptych serve --llm-port 50052
python examples/grpc_client.py examples/cat.jpg "Describe this image." [HOST:PORT]
"""

import sys
from pathlib import Path

import grpc

from triptych.v1 import common_pb2, llm_pb2, llm_pb2_grpc


def ask(media: llm_pb2.Media, question: str, address: str) -> None:
    content = [llm_pb2.Part(media=media), llm_pb2.Part(text=question)]
    request = llm_pb2.GenerateRequest(
        messages=[llm_pb2.Message(role=llm_pb2.ROLE_USER, content=content)],
        sampling=llm_pb2.Sampling(temperature=0),
        stopping=llm_pb2.Stopping(max_tokens=64),
    )
    with grpc.insecure_channel(address) as channel:
        try:
            for event in llm_pb2_grpc.LlmServiceStub(channel).Generate(request):
                if event.HasField("delta"):
                    print(event.delta.text, end="", flush=True)
                elif event.HasField("finished"):
                    print(f"\n\n{event.finished.usage}")
        except grpc.RpcError as error:
            sys.exit(f"{error.code().name}: {error.details()}")


def main(image: str, question: str, address: str = "127.0.0.1:50052") -> None:
    media = llm_pb2.Media(
        modality=common_pb2.MODALITY_IMAGE, data=Path(image).read_bytes(), detail=common_pb2.DETAIL_LOW
    )
    ask(media, question, address)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
