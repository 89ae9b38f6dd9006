"""Embeddings as an encoder gave them, for requests."""

from support.encoding import encode_pages
from triptych.v1 import encoder_pb2_grpc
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
    ranges, modality = [{"page": page} for page in pages], f"MODALITY_{file.modality.upper()}"
    async with channels.open_channel(address) as channel:
        stub = encoder_pb2_grpc.EncoderServiceStub(channel)
        replies = await encode_pages(stub, file.data, ranges, modality=modality, **opening)
    return Stored(file.modality, pb.MediaEmbeddings(responses=replies))
