"""Embeddings as an encoder gave them, for requests."""

import hashlib

from triptych.v1 import encoder_pb2, encoder_pb2_grpc
from triptych.v1 import llm_pb2 as pb
from triptych_common.rpc import channels


class Stored:
    """A part for `request`."""

    def __init__(self, modality, embeddings):
        self.modality = modality
        self.embeddings = embeddings

    def media(self, _):
        return pb.Media(modality=f"MODALITY_{self.modality.upper()}", embeddings=self.embeddings)

    def edited(self, edit):
        embeddings = pb.MediaEmbeddings.FromString(self.embeddings.SerializeToString())
        edit(embeddings.responses)
        return Stored(self.modality, embeddings)


async def stored_embeddings(address, file, pages=(0,), **opening):
    digest = hashlib.sha256(file.data).digest()
    opening |= {"modality": f"MODALITY_{file.modality.upper()}", "sha256": digest, "size_bytes": len(file.data)}
    messages = [{"open": opening}, {"data": {"data": file.data}}, *({"rows": {"page": page}} for page in pages)]
    async with channels.open_channel(address) as channel:
        call = encoder_pb2_grpc.EncoderServiceStub(channel).Encode(encoder_pb2.EncodeRequest(**m) for m in messages)
        return Stored(file.modality, pb.MediaEmbeddings(responses=[each async for each in call]))
