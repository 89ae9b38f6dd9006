"""Calls of the encoder about documents."""

import contextlib
import hashlib

import grpc
import torch

from support.stack import running_encoder
from triptych.v1 import common_pb2, encoder_pb2_grpc
from triptych.v1 import encoder_pb2 as pb


@contextlib.asynccontextmanager
async def encoder_stub(folder, **settings):
    async with running_encoder(folder, **settings) as address, grpc.aio.insecure_channel(address) as channel:
        yield encoder_pb2_grpc.EncoderServiceStub(channel)


async def encode_pages(stub, data, ranges, send=True, modality=common_pb2.MODALITY_DOCUMENT, **fields):
    """All the replies of one stream. Unless `send` is false, the data goes unasked."""
    opening = pb.OpenMedia(modality=modality, sha256=hashlib.sha256(data).digest(), size_bytes=len(data), **fields)
    requests = [{"open": opening}, *[{"data": {"data": data}}] * send, *({"rows": wanted} for wanted in ranges)]
    return [reply async for reply in stub.Encode(pb.EncodeRequest(**request) for request in requests)]


async def describe(stub, data, **fields):
    return description_of(await encode_pages(stub, data, [], **fields))


def description_of(replies):
    return next(reply.description for reply in replies if reply.HasField("description"))


def ranges_of(replies):
    """Each range's embeddings, with its RangeDone."""
    ranges, chunks = [], []
    for reply in replies:
        if reply.HasField("rows"):
            tensor = reply.rows.tensors[0]
            chunks.append(torch.frombuffer(bytearray(tensor.data), dtype=torch.float32).view(*tensor.shape))
        elif reply.HasField("done"):
            ranges.append((torch.cat(chunks), reply.done))
            chunks = []
    return ranges
