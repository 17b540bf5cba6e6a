"""The style sheet, the script and the icon."""

import hashlib
from importlib.resources import files

from fastapi import APIRouter, Response

from fleetlens_api.errors import ApiError, Code

router = APIRouter()

_TYPES = {"pages.css": "text/css", "pages.js": "text/javascript", "icon.svg": "image/svg+xml"}
_BODIES = {name: (files(__package__) / "static" / name).read_bytes() for name in _TYPES}
_VERSION = hashlib.sha256(b"".join(_BODIES.values())).hexdigest()[:12]


def asset_url(name: str) -> str:
    return f"/static/{name}?v={_VERSION}"


@router.get("/static/{name}")
async def get_asset(name: str, v: str = "") -> Response:
    if name not in _BODIES:
        raise ApiError(Code.NOT_FOUND, "There is no such file.")
    # During an upgrade an old replica may be asked for the new version, which must not be cached.
    caching = "public, max-age=31536000, immutable" if v == _VERSION else "no-store"
    return Response(_BODIES[name], media_type=_TYPES[name], headers={"Cache-Control": caching})
