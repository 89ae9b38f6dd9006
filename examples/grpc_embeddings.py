"""Gets an image's embedding rows from the encoder alone. It needs the stubs, `pip install ./protos`, and numpy.

triptych encoder
python examples/grpc_embeddings.py examples/cat.jpg [HOST:PORT]
"""

import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path

import grpc
import numpy as np

from triptych.v1 import common_pb2, encoder_pb2_grpc
from triptych.v1 import encoder_pb2 as pb

PIECE_BYTES = 1 << 20


def messages(data: bytes) -> Iterator[pb.EncodeRequest]:
    """The whole exchange at once, without waiting to hear whether the encoder knows the file."""
    digest = hashlib.sha256(data).digest()
    yield pb.EncodeRequest(open=pb.OpenMedia(modality=common_pb2.MODALITY_IMAGE, sha256=digest, size_bytes=len(data)))
    for start in range(0, len(data), PIECE_BYTES):
        yield pb.EncodeRequest(data=pb.MediaData(data=data[start : start + PIECE_BYTES]))
    yield pb.EncodeRequest(rows=pb.RowRange(detail=common_pb2.DETAIL_LOW))


def as_float32(tensor: pb.Tensor) -> np.ndarray:
    if tensor.dtype == pb.DATA_TYPE_BFLOAT16:  # numpy has no such type.
        values = (np.frombuffer(tensor.data, "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(tensor.data, "<f2" if tensor.dtype == pb.DATA_TYPE_FLOAT16 else "<f4")
    return values.astype(np.float32).reshape(tuple(tensor.shape))


def main(image: str, address: str = "127.0.0.1:50051") -> None:
    data = Path(image).read_bytes()
    with grpc.insecure_channel(address) as channel:
        try:
            replies = list(encoder_pb2_grpc.EncoderServiceStub(channel).Encode(messages(data)))
        except grpc.RpcError as error:
            sys.exit(f"{error.code().name}: {error.details()}")
    tensors = [tensor for reply in replies for tensor in reply.rows.tensors if tensor.name == "embeddings"]
    rows = np.concatenate([as_float32(tensor) for tensor in tensors])
    print(f"{rows.shape[0]} rows of {rows.shape[1]}\n{rows}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
