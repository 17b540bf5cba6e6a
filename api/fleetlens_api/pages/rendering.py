"""Renders templates into responses, and serves the static files that every page loads."""

import hashlib
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.datastructures import URL, QueryParams
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context

from fleetlens_analytics.cohorts.score_units import ScoreUnit, score_unit
from fleetlens_api.error_responses import HTTP_STATUS, MAX_MESSAGE_LENGTH
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.pages import formats
from fleetlens_api.pages.evidence import evidence_rows
from fleetlens_api.pages.parameters import PERIODS
from fleetlens_core.caller import NOBODY
from fleetlens_core.settings.access import Scope

router = APIRouter()

_SECURITY_POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self';"
    " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)

_STATIC_TYPES = {"pages.css": "text/css", "pages.js": "text/javascript", "icon.svg": "image/svg+xml"}
_STATIC_FILES = {name: (files(__package__) / "static" / name).read_bytes() for name in _STATIC_TYPES}
_STATIC_VERSION = hashlib.sha256(b"".join(_STATIC_FILES.values())).hexdigest()[:12]


@router.get("/static/{name}")
async def get_asset(name: str, v: str = "") -> Response:
    if name not in _STATIC_FILES:
        raise ApiError(Code.NOT_FOUND, "There is no such file.")
    # During an upgrade, an old replica may be asked for the new version. Its old file must not be cached.
    caching = "public, max-age=31536000, immutable" if v == _STATIC_VERSION else "no-store"
    return Response(_STATIC_FILES[name], media_type=_STATIC_TYPES[name], headers={"Cache-Control": caching})


def asset_url(name: str) -> str:
    return f"/static/{name}?v={_STATIC_VERSION}"


def link(path: str, /, **query: Any) -> str:
    """Build a URL. Parameters with empty values are left out, and a list becomes a repeated parameter."""
    given = urlencode({name: value for name, value in query.items() if value}, doseq=True)
    return f"{path}?{given}" if given else path


def pairs(cohort: Mapping[str, str]) -> list[str]:
    """Write a cohort as `DIMENSION=VALUE` conditions, for the `where` parameter of a link."""
    return [f"{name}={value}" for name, value in cohort.items()]


def _in_own_units(format_value: Callable[[Any, str, ScoreUnit | None], str]) -> Callable[..., str]:
    """Make a filter that shows a score on its own scale, so that no template can forget to."""
    return pass_context(
        lambda context, value, metric: format_value(value, metric, context["unit_of"](metric))
    )


_TEMPLATES = Environment(
    loader=PackageLoader("fleetlens_api.pages"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {each.__name__: each for each in (*formats.FILTERS, evidence_rows, pairs)}
_TEMPLATES.filters |= {each.__name__: _in_own_units(each) for each in (formats.metric_value, formats.change)}
_TEMPLATES.globals |= {"asset_url": asset_url, "link": link, "periods": list(PERIODS)}


def render(
    request: Request, template: str, *, status: int = 200, address: str | None = None, **values: Any
) -> HTMLResponse:
    """`address` is the page's own URL, if it differs from the request's, as it does after a form's POST."""
    url = URL(address) if address else request.url
    given = QueryParams(url.query)

    def here(**changes: Any) -> str:
        """Return this page's URL, with some of its parameters changed."""
        query = {name: given.getlist(name) for name in given}
        return link(url.path, **(query | changes))

    values.setdefault("mistake", None)
    caller = getattr(request.state, "caller", NOBODY)
    page = _TEMPLATES.get_template(template).render(
        here=here,
        unit_of=lambda metric: score_unit(metric, request.app.state.settings),
        section=request.url.path.split("/")[1],
        now=request.app.state.clock.now(),
        may_read=Scope.READ in caller.scopes,
        may_act=Scope.RESPOND in caller.scopes,
        reader=caller,  # Jinja keeps the name `caller` for itself
        signed_in=getattr(request.state, "session", None),
        has_tokens=bool(request.app.state.settings.access.tokens),
        **values,
    )
    return HTMLResponse(page.encode(errors="replace"), status, {"Content-Security-Policy": _SECURITY_POLICY})


def redirect(url: str) -> RedirectResponse:
    return RedirectResponse(url, 303)


def error_page(request: Request, code: Code, message: str) -> Response | None:
    """Return the error as a page if a browser asked for a page. Otherwise return None."""
    path = request.scope["path"]
    if "text/html" not in request.headers.get("accept", "") or path.startswith("/api/"):
        return None
    if code is Code.UNAUTHENTICATED:
        query = request.url.query
        return redirect(link("/sign-in", next=f"{path}?{query}" if query else path))
    if code is Code.INVALID and message.startswith("path.trace_id") and request.method == "GET":
        return redirect(link("/runs", q=request.path_params["trace_id"]))  # pages print only an id's start
    if code is Code.INVALID and message.startswith("path."):
        message = "The id in this address is incomplete or mistyped."
    return render(
        request, "error.html", status=HTTP_STATUS[code], code=code, message=message[:MAX_MESSAGE_LENGTH]
    )
