"""Conversions between the shared plain types and their protobuf forms, and the limit on a request's parts."""

import dataclasses
import itertools
from collections.abc import Iterable

from triptych.v1 import common_pb2, encoder_pb2
from triptych_common.cpus import CpuQuota, CpuUse
from triptych_common.errors import InvalidRequest
from triptych_common.media import Detail, Modality, Size
from triptych_common.models.checkpoint import Checkpoint

MODALITIES = {
    Modality.IMAGE: common_pb2.MODALITY_IMAGE,
    Modality.AUDIO: common_pb2.MODALITY_AUDIO,
    Modality.VIDEO: common_pb2.MODALITY_VIDEO,
    Modality.DOCUMENT: common_pb2.MODALITY_DOCUMENT,
}
_MODALITIES_BY_NUMBER = {number: modality for modality, number in MODALITIES.items()}
_MAX_PARTS = 16_384


def check_part_count(parts_by_message: Iterable[int]) -> None:
    """Raises InvalidRequest if the messages have too many parts. A message with none counts as one.

    Empty parts cost no tokens, so the context length does not bound the time spent on them.
    """
    if any(total > _MAX_PARTS for total in itertools.accumulate(max(1, count) for count in parts_by_message)):
        raise InvalidRequest(f"The messages may have at most {_MAX_PARTS} parts in all.", "messages")


def read_modality(number: common_pb2.Modality.ValueType, param: str | None = None) -> Modality:
    if number not in _MODALITIES_BY_NUMBER:
        raise InvalidRequest("A media item needs a modality.", param)
    return _MODALITIES_BY_NUMBER[number]


def read_detail(number: common_pb2.Detail.ValueType) -> Detail:
    return Detail.LOW if number == common_pb2.DETAIL_LOW else Detail.HIGH


def read_size(size: common_pb2.MediaSize) -> Size:
    return Size(**{field.name: value for field, value in size.ListFields()})


def write_size(size: Size) -> common_pb2.MediaSize:
    return common_pb2.MediaSize(**dataclasses.asdict(size))


def read_cpu_use(cpu: encoder_pb2.CpuUse) -> CpuUse:
    quota = CpuQuota(cpu.quota_cores, cpu.quota_cgroup_id) if cpu.quota_cores else None
    return CpuUse(cpu.machine_id, frozenset(cpu.core_ids), cpu.threads, quota)


def write_cpu_use(cpu: CpuUse) -> encoder_pb2.CpuUse:
    quota = cpu.quota or CpuQuota(0, 0)
    return encoder_pb2.CpuUse(
        machine_id=cpu.machine_id,
        core_ids=sorted(cpu.core_ids),
        threads=cpu.threads,
        quota_cores=quota.cores,
        quota_cgroup_id=quota.cgroup_id,
    )


def write_identity(checkpoint: Checkpoint) -> common_pb2.ModelIdentity:
    return common_pb2.ModelIdentity(
        name=checkpoint.name, architecture=checkpoint.architecture, fingerprint=checkpoint.fingerprint
    )
