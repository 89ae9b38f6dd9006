"""The routes that list the served models."""

from fastapi import APIRouter, Request

from triptych.v1 import llm_pb2
from triptych_common.errors import ModelNotFound, quoted
from triptych_common.rpc import wire
from triptych_gateway.openai.types import Json
from triptych_gateway.routes.backends import Backends, backends_of

router = APIRouter()


def _abilities(info: llm_pb2.LlmServiceInfoResponse) -> Json:
    """The fields that Triptych adds to OpenAI's model object."""
    modalities = [wire.read_modality(number) for number in info.modalities]
    return {
        "root": info.model.name,
        "max_model_len": info.max_model_len,
        "modalities": modalities,
        "transcribes": info.transcribes,
    }


async def _models(backends: Backends) -> dict[str, Json]:
    """A model object for each served name, by that name."""
    infos = await backends.llm.models()
    common = {"object": "model", "created": backends.started, "owned_by": "triptych"}
    return {name: {"id": name, **common, **_abilities(info)} for info in infos for name in info.served_names}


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
