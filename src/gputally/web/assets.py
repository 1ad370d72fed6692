"""Styles and scripts, all from installed packages: clusters are often offline."""

import gzip
import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter, Request, Response

from gputally.web.refusal import NOT_FOUND, Refusal

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@cache
def _files() -> dict[str, Path]:
    plotly = find_spec("plotly")  # Found, not imported: only its script is used.
    assert plotly
    assert plotly.origin
    own = (path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _TYPES)
    script = Path(plotly.origin).with_name("package_data") / "plotly.min.js"
    return {path.name: path for path in (*own, script)}


@cache
def asset_url(name: str) -> str:
    """It changes with the content, so a browser may keep the file for good."""
    return f"static/{name}?v={hashlib.sha256(_files()[name].read_bytes()).hexdigest()[:10]}"


@cache
def _packed(name: str) -> bytes:
    return gzip.compress(_files()[name].read_bytes(), 6)


def asset_routes() -> APIRouter:
    router = APIRouter()

    @router.get("/static/{name}")
    def asset(name: str, request: Request) -> Response:
        if name not in _files():
            raise Refusal(NOT_FOUND, "There is no such file.")
        headers = {"Cache-Control": "public, max-age=31536000, immutable"}
        packed = "gzip" in request.headers.get("accept-encoding", "")
        headers |= {"Content-Encoding": "gzip", "Vary": "Accept-Encoding"} if packed else {}
        body = _packed(name) if packed else _files()[name].read_bytes()
        return Response(body, media_type=_TYPES[Path(name).suffix], headers=headers)

    return router
