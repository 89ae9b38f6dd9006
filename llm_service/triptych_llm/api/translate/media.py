"""Reads a Media message."""

from triptych.v1 import llm_pb2 as pb
from triptych_common.rpc import wire
from triptych_llm.request import MediaPart


def read_media(media: pb.Media, param: str) -> MediaPart:
    return MediaPart(wire.read_modality(media.modality, param), media.data, wire.read_detail(media.detail), param)
