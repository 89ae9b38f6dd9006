"""What --idle-if-text-only runs in place of an encoder: a service that is healthy, and loads nothing.

A deployment with a fixed set of services can then serve any model.
"""

import contextlib
import logging
from collections.abc import AsyncIterator

from triptych.v1 import common_pb2, encoder_pb2_grpc
from triptych.v1 import encoder_pb2 as pb
from triptych_common import VERSION
from triptych_common.errors import ModelMismatch
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.rpc import status
from triptych_common.rpc.server import Server
from triptych_common.settings import EncoderSettings

logger = logging.getLogger(__name__)

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["EncoderService"].full_name


class _IdleServicer:
    """It names its model, so that the LLM service of another model can say why it refuses this encoder."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = common_pb2.ModelIdentity(name=checkpoint.name, architecture=checkpoint.architecture)

    async def Info(
        self, request: pb.EncoderServiceInfoRequest, context: status.Context
    ) -> pb.EncoderServiceInfoResponse:
        return pb.EncoderServiceInfoResponse(model=self._model, version=VERSION)

    async def Metrics(
        self, request: pb.EncoderServiceMetricsRequest, context: status.Context
    ) -> pb.EncoderServiceMetricsResponse:
        return pb.EncoderServiceMetricsResponse()

    async def Encode(self, requests: AsyncIterator[pb.EncodeRequest], context: status.Context) -> None:
        async with status.reporting_errors(context):
            raise ModelMismatch(f"This encoder is idle, since {self._model.name} takes only text.")


@contextlib.asynccontextmanager
async def running(settings: EncoderSettings, checkpoint: Checkpoint) -> AsyncIterator[int]:
    """Runs the service for the length of the block, and yields its port. The checkpoint needs no weights."""
    server = Server(settings, settings.port, _SERVICE_NAME)
    register = encoder_pb2_grpc.add_EncoderServiceServicer_to_server
    async with server.listening(register, _IdleServicer(checkpoint)) as port:
        logger.info("%s takes only text, so the encoder on port %d is idle", checkpoint.name, port)
        yield port
