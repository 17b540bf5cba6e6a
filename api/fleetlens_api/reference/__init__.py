"""`/docs`: the OpenAPI schema as one plain page, with no script and nothing from elsewhere."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment
from markupsafe import Markup

from fleetlens_api.pages.formats import prose

router = APIRouter(include_in_schema=False)

_STYLE = (files(__name__) / "reference.css").read_text("utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_POLICY = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; frame-ancestors 'none'"


_TEMPLATES = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
_TEMPLATES.filters["prose"] = prose
_PAGE = _TEMPLATES.from_string((files(__name__) / "reference.html").read_text("utf-8"))


@router.get("/docs")
def get_reference(request: Request) -> HTMLResponse:
    schema: dict[str, Any] = request.app.openapi()
    page = _PAGE.render(schema=schema, style=Markup(_STYLE))
    return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})
