"""Serves the web page. Its files hold no secret, so they need no key."""

from hashlib import sha256
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Request, Response

from endpoints.admin.service import home

router = APIRouter(include_in_schema=False)

_STATIC = Path(__file__).with_name("static")
_FILES = {
    path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*") if path.is_file()
}
# Not `mimetypes`: Windows's registry often calls a script plain text, which no browser will run.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_POLICY = (
    *("default-src 'none'", "script-src 'self'", "style-src 'self'", "font-src 'self'"),
    "img-src 'self' data:",  # an attached image is a data URL
    *("connect-src 'self'", "base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"),
    *("require-trusted-types-for 'script'", "trusted-types 'none'"),  # no string becomes markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-DNS-Prefetch-Control": "off",  # or a link in a reply would tell its host that it was shown
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade would mix old modules with new
}


@router.get("/")
async def page(request: Request) -> Response:
    """The page for a browser, and the way to the API's reference for any other client."""
    is_browser = "text/html" in request.headers.get("accept", "")
    response = _file(_FILES["index.html"]) if is_browser else await home()
    response.headers["Vary"] = "Accept"
    return response


@router.get("/web/{name:path}")
async def asset(name: str, if_none_match: Annotated[str, Header()] = "") -> Response:
    """One of the page's files, or 304 if the browser has it already."""
    path = _FILES.get(name)
    if path is None or path.suffix not in _TYPES:
        raise HTTPException(404)
    response = _file(path)
    # Not from its date, which an image or a package may fix for all its versions.
    tag = response.headers["ETag"] = f'"{sha256(response.body).hexdigest()}"'
    return Response(None, 304, _HEADERS | {"ETag": tag}) if tag in if_none_match else response


def _file(path: Path) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])
