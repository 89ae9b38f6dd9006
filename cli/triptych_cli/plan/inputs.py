"""Turns the flags of `triptych plan` into what the planner takes."""

import json

from triptych_cli.plan.settings import PlanSettings
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import MediaProcessor, media_processor
from triptych_common.settings import LlmSettings
from triptych_llm.serving.capacity.fit import Workload
from triptych_llm.serving.capacity.planning.memory import Hardware

_FILE_FPS = 30  # Of the video's file, from which frames are taken.


def hardware(wanted: PlanSettings, encoder_device: str | None) -> Hardware:
    if not (card := wanted.gpu):
        return Hardware(wanted.gpu_memory, encoder_device=encoder_device)
    memory_bytes = card.memory_bytes if wanted.gpu_memory is None else wanted.gpu_memory
    return Hardware(memory_bytes, card.name, card.capability, encoder_device)


def workload(wanted: PlanSettings) -> Workload:
    return Workload(
        wanted.prompt_tokens,
        wanted.output_tokens,
        wanted.images,
        wanted.image_size or Workload.image_size,
        Detail(wanted.detail),
        wanted.audio_seconds,
        _video(wanted),
        wanted.transcription,
    )


def processor(wanted: PlanSettings, server: LlmSettings, checkpoint: Checkpoint) -> MediaProcessor | None:
    """That of a request which asks for the video's rate or frames in its media_io_kwargs."""
    servers = media_processor(checkpoint, server.mm_processor_kwargs, server.media_io_kwargs)
    if not servers or Modality.VIDEO not in servers.modalities:
        return servers
    sampling = {"fps": wanted.video_fps if wanted.video_seconds else None, "num_frames": wanted.video_frames}
    return servers.for_request("", json.dumps({"video": sampling}))


def _video(wanted: PlanSettings) -> Size:
    """The file, which has at least as many frames as are asked for."""
    frames = wanted.video_frames or 0
    if not (seconds := wanted.video_seconds or frames / _FILE_FPS):
        return Size()
    frames = max(1, frames, round(seconds * max(_FILE_FPS, wanted.video_fps or 0)))
    return Size(*(wanted.video_size or Workload.image_size).sides, frames, seconds)
