"""Stores an image's embeddings, and later asks about them with no encoder running. It needs `pip install ./protos`.

triptych encoder
python examples/grpc_stored_embeddings.py store examples/cat.jpg cat.embeddings [HOST:PORT]

triptych llm
python examples/grpc_stored_embeddings.py ask cat.embeddings "Describe this image." [HOST:PORT]
"""

import sys
from pathlib import Path

import grpc
import grpc_client
from grpc_embeddings import messages

from triptych.v1 import common_pb2, encoder_pb2_grpc, llm_pb2


def store(image: str, stored: str, address: str = "127.0.0.1:50051") -> None:
    with grpc.insecure_channel(address) as channel:
        responses = encoder_pb2_grpc.EncoderServiceStub(channel).Encode(messages(Path(image).read_bytes()))
        Path(stored).write_bytes(llm_pb2.MediaEmbeddings(responses=responses).SerializeToString())


def ask(stored: str, question: str, address: str = "127.0.0.1:50052") -> None:
    embeddings = llm_pb2.MediaEmbeddings.FromString(Path(stored).read_bytes())
    media = llm_pb2.Media(modality=common_pb2.MODALITY_IMAGE, embeddings=embeddings)
    grpc_client.ask(media, question, address)


if __name__ == "__main__":
    commands = {"store": store, "ask": ask}
    if len(sys.argv) not in (4, 5) or sys.argv[1] not in commands:
        sys.exit(__doc__)
    try:
        commands[sys.argv[1]](*sys.argv[2:])
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
