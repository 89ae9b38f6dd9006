"""The checks that several parts of a request share."""

from triptych_common.errors import InvalidRequest


def require(holds: bool, param: str, what: str) -> None:
    """Refuses the request unless `holds`, with the message "`param` must be `what`"."""
    if not holds:
        raise InvalidRequest(f"{param} must be {what}.", param)
