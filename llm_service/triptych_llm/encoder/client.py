"""The encoder replicas of this service, and what is known about them."""

import functools
import json
import statistics
from collections import Counter
from typing import NamedTuple

from triptych.v1 import encoder_pb2 as pb
from triptych.v1 import encoder_pb2_grpc
from triptych_common.cpus import CpuUse
from triptych_common.errors import ModelMismatch, RequestError
from triptych_common.media import Color, Modality, Size
from triptych_common.models.adapters import Adapter
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import MediaProcessor, family_of
from triptych_common.rpc import wire
from triptych_common.rpc.replica import Replica, Service
from triptych_common.rpc.replicas import Replicas
from triptych_common.rpc.tenants import current_caller
from triptych_common.settings import LlmSettings
from triptych_llm.encoder.chunks import RangeCost
from triptych_llm.encoder.shape import EmbeddingShape
from triptych_llm.encoder.speed import EncoderSpeed, RecentItems
from triptych_llm.encoder.stream import PEER, Info, MediaStream
from triptych_llm.encoder.supplied import Expected, SuppliedMedia
from triptych_llm.request import MediaPart

_NAME = pb.DESCRIPTOR.services_by_name["EncoderService"].full_name


class EncoderStatus(NamedTuple):
    address: str
    problem: str  # Empty for an encoder that serves.
    shares_cores: bool = False


class EncoderClient:
    """Opens streams to the encoders. For a model that takes only text, there are none."""

    def __init__(self, settings: LlmSettings, checkpoint: Checkpoint, processor: MediaProcessor | None) -> None:
        self.own_cpu: CpuUse | None = None  # Where the decoder computes, once it is known to be on a CPU.
        self._checkpoint = checkpoint
        self._fingerprint = checkpoint.fingerprint
        self._tower_fingerprint = checkpoint.fingerprint_of(family_of(checkpoint).is_tower_tensor)
        self._processor = processor
        self.recent_items = RecentItems()
        request = pb.EncoderServiceInfoRequest()
        service = Service(_NAME, PEER, encoder_pb2_grpc.EncoderServiceStub, request, self._check_model)
        self.replicas = Replicas(settings.encoder if processor else (), service, settings)

    def stream(
        self,
        part: MediaPart,
        sha256: bytes,
        request_id: str,
        cache_salt: str,
        background: Color,
        adapter: Adapter | None = None,
        routing_key: bytes = b"",
    ) -> MediaStream:
        """A file's stream. Its `routing_key` chooses the encoder, and is by default its hash."""
        opening = pb.OpenMedia(
            modality=wire.MODALITIES[Modality.DOCUMENT if part.is_document else part.modality],
            pages=part.pages or "",
            sha256=sha256,
            size_bytes=len(part.data),
            model_fingerprint=self._fingerprint,
            tower_fingerprint=self._tower_fingerprint,
            request_id=request_id,
            cache_salt=cache_salt,
            group=current_caller.get().tenant,
            transient=part.is_transient,
        )
        if background and part.modality == Modality.IMAGE and not part.is_document:  # The rest reach it as a size.
            opening.media_io_kwargs = json.dumps({"image": {"rgba_background_color": list(background)}})
        if adapter and adapter.touches_tower:  # Any other has the base's embeddings, which every encoder gives.
            opening.adapter = adapter.name
            opening.adapter_fingerprint = adapter.tower_fingerprint
        return MediaStream(self.replicas, opening, part, routing_key or sha256)

    def supplied(self, part: MediaPart, adapter: Adapter | None) -> SuppliedMedia:
        """What stands in for the stream of a part that brings its own embeddings."""
        assert self._processor
        adapted = adapter.tower_fingerprint if adapter and adapter.touches_tower else ""
        return SuppliedMedia(part, Expected(self._processor, self._shape, self._tower_fingerprint, adapted))

    @functools.cached_property
    def _shape(self) -> EmbeddingShape:
        return EmbeddingShape.of(self._checkpoint)

    async def statuses(self) -> list[EncoderStatus]:
        await self.replicas.settled()
        known = [
            EncoderStatus(each.address, each.problem.message if each.problem else "", self._shares_cores(each))
            for each in self.replicas.all
        ]
        return known + [EncoderStatus(name, why) for name, why in self.replicas.unresolved.items()]

    def shares_cores(self) -> bool:
        """Whether an encoder is on this service's cores. Safe on any thread."""
        return any(map(self._shares_cores, self.replicas.all))

    def competes_for_cores(self) -> bool:
        """Whether an encoder on this service's cores is at work for it now. Safe on any thread."""
        return any(replica.load and self._shares_cores(replica) for replica in self.replicas.all)

    async def until_loaded(self, timeout_s: float) -> None:
        """Waits until every encoder has answered, but no longer than that."""
        replicas = self.replicas
        await replicas.until(lambda: not replicas.unresolved and all(each.info for each in replicas.all), timeout_s)

    def gpu_bytes(self) -> Counter[str]:
        """What the encoders hold on each card, by its UUID."""
        taken = Counter[str]()
        for info in (each.info for each in self.replicas.all if each.info):
            taken[info.gpu_uuid] += info.gpu_memory_bytes
        return taken

    async def metrics(self, timeout_s: float) -> dict[str, str]:
        """The metrics of each encoder that answers, by its address."""
        await self.replicas.settled()
        request = pb.EncoderServiceMetricsRequest()
        replies = (await self.replicas.ask_each(self.replicas.all, "Metrics", request, timeout_s)).items()
        return {replica.address: reply.text for replica, reply in replies if not isinstance(reply, RequestError)}

    async def speed(self) -> EncoderSpeed:
        """The encoders' speed on recent requests or, before the first, as they measured it at their start."""
        if recent := self.recent_items.speed():
            return recent
        await self.replicas.settled()
        if not (infos := [each.info for each in self.replicas.serving() if each.info]):
            raise self.replicas.why_not(self.replicas.all)
        return EncoderSpeed(statistics.fmean(info.seconds_per_token for info in infos))

    def record_speed(self, size: Size, cost: RangeCost) -> None:
        """Takes note of what a whole item cost the encoder."""
        assert self._processor
        self.recent_items.record(self._processor.num_encoded_tokens(size), cost.encode_s, cost.preprocess_s)

    async def close(self) -> None:
        await self.replicas.close()

    def _shares_cores(self, replica: Replica[Info]) -> bool:
        info = replica.info
        if not (self.own_cpu and info and info.HasField("cpu")):
            return False
        return self.own_cpu.competes_with(wire.read_cpu_use(info.cpu))

    def _check_model(self, info: Info) -> None:
        """Compares the whole checkpoints or, if the encoder knows only its own part, the towers."""
        theirs = info.model.fingerprint or info.tower_fingerprint
        ours = self._fingerprint if info.model.fingerprint else self._tower_fingerprint
        if theirs != ours:
            raise ModelMismatch(
                f"{PEER} holds another checkpoint ({info.model.name}, fingerprint {theirs[:8]}) than the LLM service "
                f"({self._checkpoint.name}, {ours[:8]}). Give both the same model and --revision."
            )
