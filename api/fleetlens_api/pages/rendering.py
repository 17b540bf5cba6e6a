"""Turns a template into a response, with what every page needs."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from fleetlens_api.errors import STATUS, Code
from fleetlens_api.pages import formats
from fleetlens_api.pages.assets import asset_url
from fleetlens_api.pages.evidence import facts
from fleetlens_api.pages.periods import PERIODS
from fleetlens_core.settings.access import Scope

_POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self';"
    " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_LONGEST_MESSAGE = 1000


def link(path: str, /, **query: Any) -> str:
    """Empty values are left out, and a list repeats its name."""
    given = urlencode({name: value for name, value in query.items() if value}, doseq=True)
    return f"{path}?{given}" if given else path


def pairs(cohort: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in cohort.items()]


_TEMPLATES = Environment(
    loader=PackageLoader("fleetlens_api.pages"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {each.__name__: each for each in (*formats.FILTERS, facts, pairs)}
_TEMPLATES.globals |= {"asset_url": asset_url, "link": link, "periods": list(PERIODS)}


def render(request: Request, template: str, *, status: int = 200, **values: Any) -> HTMLResponse:
    def here(**changes: Any) -> str:
        """This page's address, with some of its parameters changed."""
        query = {name: request.query_params.getlist(name) for name in request.query_params}
        return link(request.url.path, **(query | changes))

    scopes = getattr(request.state, "scopes", ())
    page = _TEMPLATES.get_template(template).render(
        here=here,
        section=request.url.path.split("/")[1],
        now=request.app.state.store.clock.now(),
        may_read=Scope.READ in scopes,
        may_act=Scope.ADMIN in scopes,
        has_tokens=bool(request.app.state.settings.access.tokens),
        **values,
    )
    return HTMLResponse(page.encode(errors="replace"), status, {"Content-Security-Policy": _POLICY})


def see_other(url: str) -> RedirectResponse:
    return RedirectResponse(url, 303)


def error_page(request: Request, code: Code, message: str) -> Response | None:
    """A failure as a page, if it is a browser that asked for one."""
    path = request.scope["path"]
    if "text/html" not in request.headers.get("accept", "") or path.startswith("/api/"):
        return None
    if code is Code.UNAUTHENTICATED:
        query = request.url.query
        return see_other(link("/sign-in", next=f"{path}?{query}" if query else path))
    return render(request, "error.html", status=STATUS[code], code=code, message=message[:_LONGEST_MESSAGE])
