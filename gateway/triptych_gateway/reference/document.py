"""The OpenAPI document, as far as it is the same for every server."""

import functools
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter

from triptych_gateway.openai.types import Json
from triptych_gateway.paths import OPEN_PATHS
from triptych_gateway.reference.errors import other_refusal, refusal
from triptych_gateway.reference.operations import FORM, JSON, OPERATIONS, Operation
from triptych_gateway.reference.replies.shared import ErrorReply

_KEY_SCHEME = "ApiKey"
_KEY = {
    "type": "http",
    "scheme": "bearer",
    "description": "A key from the server's `--api-key` or `--api-key-file`. Without those flags, none is needed.",
}
_REQUEST_ID = {"description": "The request's own, if it sent one.", "schema": {"type": "string"}}


def described(outline: Json) -> Json:
    """FastAPI's own document, which has the routes and their parameters, with their bodies, replies and errors.

    The first call makes the schemas, which is too slow for the event loop. `outline` is left as it is.
    """
    _, schemas = _schemas()
    paths = {
        path: {method: entry | _entry(path, operation) for method, entry in outline["paths"][path].items()}
        for path, operation in OPERATIONS.items()
    }
    statuses = sorted({status for operation in OPERATIONS.values() for status in operation.errors})
    refusals = {_refusal_name(status): refusal(status, _schema(ErrorReply)) for status in statuses}
    components = {"schemas": schemas, "responses": refusals, "securitySchemes": {_KEY_SCHEME: _KEY}}
    return outline | {"paths": paths, "components": components}


def _entry(path: str, operation: Operation) -> Json:
    entry: Json = {"tags": [operation.tag], "responses": _responses(operation)}
    if operation.body:
        entry["requestBody"] = {"required": True, "content": {JSON: {"schema": _schema(operation.body)}}}
    if operation.form:
        entry["requestBody"] = {"required": True, "content": {FORM: _form(operation.form.model_json_schema())}}
    if path not in OPEN_PATHS:
        entry["security"] = [{_KEY_SCHEME: []}]
    return entry


def _form(schema: Json) -> Json:
    """A form's schema is written in place, since each server gives its fields their examples."""
    lists = [name for name, field in schema["properties"].items() if field.get("type") == "array"]
    return {"schema": schema, "encoding": {name: {"explode": True} for name in lists}}  # Repeated, and not with commas.


def _responses(operation: Operation) -> Json:
    counts = {name: {"description": text, "schema": {"type": "integer"}} for name, text in operation.headers.items()}
    responses: Json = {
        "200": {
            "description": operation.description,
            "headers": {"X-Request-Id": _REQUEST_ID} | counts,
            "content": {media_type: {"schema": _schema(kind)} for media_type, kind in operation.replies.items()},
        }
    }
    for status, kind in operation.other_replies.items():
        responses[str(status)] = {
            "description": HTTPStatus(status).phrase,
            "content": {JSON: {"schema": _schema(kind)}},
        }
    for status in sorted(operation.errors):
        responses[str(status)] = {"$ref": f"#/components/responses/{_refusal_name(status)}"}
    return responses | {"default": other_refusal(_schema(ErrorReply))}


def _refusal_name(status: int) -> str:
    return f"Error{status}"


def _schema(kind: Any) -> Json:
    """The schema of a JSON body or of a reply. It refers to the named ones."""
    by_type, _ = _schemas()
    return by_type[kind]


@functools.cache
def _schemas() -> tuple[dict[Any, Json], Json]:
    """The schema of each body and reply by its type, and the named schemas that they refer to."""
    kinds: list[Any] = [ErrorReply]
    for operation in OPERATIONS.values():
        kinds += filter(None, [operation.body, *operation.replies.values(), *operation.other_replies.values()])
    by_key, named = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in dict.fromkeys(kinds)],
        ref_template="#/components/schemas/{model}",
    )
    return {kind: schema for (kind, _), schema in by_key.items()}, named["$defs"]
