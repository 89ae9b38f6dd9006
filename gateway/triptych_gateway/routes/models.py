"""The routes that list the served models."""

from fastapi import APIRouter, Request

from triptych.v1 import llm_pb2
from triptych_common.errors import ModelNotFound, quoted
from triptych_common.rpc import wire
from triptych_gateway.openai.types import Json
from triptych_gateway.routes.backends import Backends, backends_of
from triptych_gateway.upstream.catalog import adapter_of, generates

router = APIRouter()


def _abilities(info: llm_pb2.LlmServiceInfoResponse, name: str) -> Json:
    """The fields that Triptych adds to OpenAI's model object."""
    modalities = [wire.read_modality(number) for number in info.modalities]
    adapter = adapter_of(info, name)
    return {
        "root": adapter.root if adapter else info.model.name,
        "parent": adapter.parent if adapter else None,
        "max_model_len": info.max_model_len,
        "modalities": modalities,
        "generates": generates(info),
        "transcribes": info.transcribes,
    }


async def _models(backends: Backends) -> dict[str, Json]:
    """A model object for each served name, by that name."""
    infos = await backends.llm.models()
    common = {"object": "model", "created": backends.started, "owned_by": "triptych"}
    served = {name: info for info in infos for name in backends.llm.names_of(info)}
    return {name: {"id": name, **common, **_abilities(info, name)} for name, info in served.items()}


@router.get("/v1/models")
async def list_models(request: Request) -> Json:
    """Lists the models that are being served."""
    return {"object": "list", "data": list((await _models(backends_of(request))).values())}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, request: Request) -> Json:
    """Describes one served model."""
    if (model := (await _models(backends_of(request))).get(name)) is None:
        raise ModelNotFound(f"The model {quoted(name)} does not exist.", "model")
    return model
