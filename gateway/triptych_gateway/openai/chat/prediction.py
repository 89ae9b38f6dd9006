"""The JSON of a chat request's `prediction`."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from triptych_gateway.openai.fields import Many, either

_MAX_PARTS = 1 << 15


class PredictedPart(BaseModel):
    type: Literal["text"]
    text: str


class Prediction(BaseModel):
    """A guess at the answer, such as a file that is to be edited. Where it is right, the same answer comes sooner."""

    type: Literal["content"] = "content"
    content: Annotated[
        str | Annotated[Many[PredictedPart], Field(max_length=_MAX_PARTS)],
        either(f"a string or a list of at most {_MAX_PARTS} text parts"),
    ] = Field(description="At most 1 MiB. Parts are joined with nothing between them.")

    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
