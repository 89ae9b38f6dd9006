"""Reads a Media message."""

from triptych.v1 import llm_pb2 as pb
from triptych_common.media import Modality
from triptych_common.rpc import wire
from triptych_llm.request import MediaForm, MediaPart, require


def read_media(media: pb.Media, param: str) -> MediaPart:
    modality = wire.read_modality(media.modality, param)
    is_document = modality == Modality.DOCUMENT
    require(is_document or not media.pages, f"{param}.pages", "unset except for a document")
    data, form = _read_source(media)
    return MediaPart(
        modality=Modality.IMAGE if is_document else modality,
        data=data,
        detail=wire.read_detail(media.detail),
        param=param,
        form=form,
        uuid=media.uuid,
        pages=media.pages if is_document else None,
    )


def _read_source(media: pb.Media) -> tuple[bytes, MediaForm]:
    if media.HasField("embeddings"):
        return media.embeddings.SerializeToString(), "embeddings"
    return media.data, "uuid" if media.uuid and not media.HasField("data") else "file"
