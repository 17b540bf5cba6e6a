"""`/docs`: the OpenAPI document as one plain page, with no scripts and no external files."""

import base64
import hashlib
from importlib.resources import files

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment
from markupsafe import Markup

from fleetlens_api.pages.formats import prose

router = APIRouter()

_FOLDER = files(__package__) / "templates"
_STYLE = (_FOLDER / "reference.css").read_text("utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_SECURITY_POLICY = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; frame-ancestors 'none'"

# Unlike the other pages, this one allows undefined values, because most keys in OpenAPI are optional.
_ENVIRONMENT = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
_ENVIRONMENT.filters["prose"] = prose
_TEMPLATE = _ENVIRONMENT.from_string((_FOLDER / "reference.html").read_text("utf-8"))


@router.get("/docs")
def get_reference(request: Request) -> HTMLResponse:
    page = _TEMPLATE.render(schema=request.app.openapi(), style=Markup(_STYLE))
    return HTMLResponse(page, headers={"Content-Security-Policy": _SECURITY_POLICY})
