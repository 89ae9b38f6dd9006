"""The playground: one page, and the ES modules in `scripts/`, which are served as they are written."""

import base64
import hashlib
import secrets
from importlib import resources

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse

from triptych_gateway.paths import PLAYGROUND_SCRIPTS

router = APIRouter(include_in_schema=False)

_FILES = resources.files(__name__)
_STYLE = (_FILES / "style.css").read_text(encoding="utf-8")
_STYLE_DIGEST = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_PAGE = (_FILES / "index.html").read_text(encoding="utf-8").replace("/* style.css */", _STYLE)
_SCRIPTS = {path: file.read_bytes() for path, file in PLAYGROUND_SCRIPTS.items()}
_POLICY = (
    "default-src 'none'",
    "script-src 'nonce-{nonce}' 'self'",  # The page's one script and its modules. An AudioWorklet can have no nonce.
    f"style-src 'sha256-{_STYLE_DIGEST}'",
    "connect-src 'self'",
    "img-src blob: data:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # Assigning a string to innerHTML throws.
)
_HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer", "Cache-Control": "no-cache"}


@router.get("/")
async def page() -> HTMLResponse:
    nonce = secrets.token_urlsafe()
    policy = "; ".join(_POLICY).format(nonce=nonce)
    return HTMLResponse(_PAGE.replace("{nonce}", nonce), headers=_HEADERS | {"Content-Security-Policy": policy})


@router.get("/playground/{name}")
async def script(name: str) -> Response:
    if (source := _SCRIPTS.get(f"/playground/{name}")) is None:
        raise HTTPException(404)
    return Response(source, media_type="text/javascript", headers=_HEADERS)
