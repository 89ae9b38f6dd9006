"""Parsing of JSON bodies, and their entries in the OpenAPI document."""

import codecs
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from triptych_common.errors import InvalidRequest

Body = TypeVar("Body", bound=BaseModel)
BODIES: list[type[BaseModel]] = []
"""The schemas registered by `json_body`, which the application adds to its OpenAPI document."""


def json_body(kind: type[BaseModel]) -> dict[str, Any]:
    """Registers a body's schema, and returns the `openapi_extra` for a route that takes it."""
    BODIES.append(kind)
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}


def first_error(invalid: ValidationError) -> InvalidRequest:
    """The first of pydantic's errors as an InvalidRequest, located by a path such as `messages[0].role`."""
    first = invalid.errors(include_input=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
    return InvalidRequest(f"{param or 'The body'}: {first['msg']}.", param or None)


def parse(kind: type[Body], body: bytes) -> Body:
    """Parses and validates a JSON body, or raises InvalidRequest."""
    try:
        return kind.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as invalid:
        raise first_error(invalid) from None
