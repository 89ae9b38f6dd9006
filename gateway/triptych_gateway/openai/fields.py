"""The pydantic field types that the request schemas share."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import Field, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

Item = TypeVar("Item")
FAIL_FAST = Field(fail_fast=True)  # An error for each of many wrong items would take far more memory than the body.
Many = Annotated[list[Item], FAIL_FAST]
Count = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[int, Field(ge=1, lt=2**32)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]


def either(forms: str) -> WrapValidator:
    """A validator that gives a union one error message, in place of one for each member. `forms` lists them."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("either", "Input should be {forms}", {"forms": forms}) from None

    return WrapValidator(validate)


def as_label(given: Any) -> str | None:
    """A caller's name for something, which may be a number. Any other value is dropped, not refused."""
    return str(given) if type(given) in (str, int) else None
