"""The type aliases that the reply builders share."""

from collections.abc import AsyncIterator
from typing import Any

from triptych.v1 import llm_pb2 as pb

Json = dict[str, Any]
GenerateStream = tuple[pb.Accepted, AsyncIterator[pb.GenerateResponse]]
"""An accepted Generate call: its first event, and the rest, which end with Finished."""
