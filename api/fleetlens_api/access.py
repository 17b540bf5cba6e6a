"""Access control for the API port: who is calling, and which scope their request needs."""

import logging
import re
from urllib.parse import urlsplit

from starlette import types as asgi
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request

from fleetlens_api.cookies import COOKIE_NAME
from fleetlens_api.error_responses import error_response
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.sign_in.sessions import Sessions
from fleetlens_core.access import Access
from fleetlens_core.caller import NOBODY, Caller
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope
from fleetlens_core.store.errors import StoreError

_LOG = logging.getLogger(__name__)

MCP_PATH = "/mcp"

MAX_BODY_BYTES = 4 << 20
"""The largest request is a list of scores, and 10,000 scores take about 1 MB."""

READ_METHODS = ("GET", "HEAD")
# Probes cannot send a token, and the API reference is the same on every installation.
_PUBLIC_PATHS = ("/healthz", "/readyz", "/docs", "/openapi.json")
# A browser needs the sign-in form and the static files before it has a cookie. They contain no data.
_SIGN_IN_PATHS = ("/sign-in", "/sign-in/start", "/sign-in/callback", "/sign-out")
_STATIC_PREFIX = "/static/"
# These describe the whole process or the whole fleet, and cannot be limited.
_UNLIMITED_PATHS = ("/metrics", "/api/v1/judges")
_LIMITS_HEADER = "Fleetlens-Limited-By"

# The first rule that matches "METHOD PATH" gives the accepted scopes. A page's form posts to the path of
# its route, without the prefix. Any other read needs `read`, and any other write needs `admin`.
_RULES = [
    (re.compile(pattern), scopes)
    for pattern, scopes in {
        r"(GET|HEAD) /api/v1/runs/[^/]+/verdict|POST /api/v1/verdicts": (Scope.VERDICT, Scope.READ),
        r"(GET|HEAD) /api/v1/actions": (Scope.ADMIN,),
        f"POST {MCP_PATH}": (Scope.READ,),  # its messages are posted, but its tools only read
        r"POST /account": (Scope.READ,),  # it changes only the caller's own cookie
        r"POST /api/v1/scores": (Scope.SCORE, Scope.INGEST),
        # Not `ingest`: an agent must not pose as a person.
        r"POST (/api/v1)?/runs/[^/]+/score": (Scope.RESPOND, Scope.SCORE),
        r"POST (/api/v1)?/runs/[^/]+/(pin|unpin|stop)": (Scope.RESPOND,),
        r"(POST|DELETE) /api/v1/traces/[^/]+/pin": (Scope.RESPOND,),
        r"POST (/api/v1)?/incidents/[^/]+(/(acknowledge|close|note|accept|silence|stop))?": (Scope.RESPOND,),
        r"POST /api/v1/findings/[^/]+/accept": (Scope.RESPOND,),
        r"POST /api/v1/silences|DELETE /api/v1/silences/[^/]+": (Scope.RESPOND,),
    }.items()
]

# A response that needs a looser policy, such as a page with a style sheet, sets its own header.
_DEFAULT_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def accepted_scopes(method: str, path: str) -> tuple[Scope, ...]:
    """Return the scopes that allow a request. Any one is enough. If there are none, it needs no token."""
    if path in _SIGN_IN_PATHS:
        return ()
    reads = method in READ_METHODS
    if reads and (path in _PUBLIC_PATHS or path.startswith(_STATIC_PREFIX)):
        return ()
    for rule, scopes in _RULES:
        if rule.fullmatch(f"{method} {path}"):
            return scopes
    return (Scope.READ,) if reads else (Scope.ADMIN,)


class AccessMiddleware:
    """Checks each request before its body is read, and puts its `Caller` in `request.state.caller`.

    The middleware wraps the whole app, so no route or mount can forget to check.
    """

    def __init__(self, app: asgi.ASGIApp, settings: Settings, access: Access, sessions: Sessions) -> None:
        self._app = app
        self._access = access
        self._sessions = sessions
        self._public_host = urlsplit(settings.public_url or "").netloc.lower()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        async def send_with_headers(message: asgi.Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _DEFAULT_HEADERS.items():
                    headers.setdefault(name, value)
                if where := scope.get("state", {}).get("caller", NOBODY).where:
                    headers[_LIMITS_HEADER] = ", ".join(sorted(where))
            await send(message)

        app = self._app
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] == "http":
            try:
                await self._check(Request(scope))
            except ApiError as error:
                app = error_response(Request(scope), error.code, str(error))
        return await app(scope, _limit_body_size(receive), send_with_headers)

    async def _check(self, request: Request) -> None:
        if not self._access.allows_host(request.headers.get("host", "")):
            raise ApiError(
                Code.FORBIDDEN,
                "The request's Host is not allowed on this port. Add it to access.allowed_hosts.",
            )
        if request.method not in READ_METHODS and self._is_cross_origin(request):
            raise ApiError(Code.FORBIDDEN, "A page from another origin cannot write to Fleetlens.")
        accepted = accepted_scopes(request.method, request.scope["path"])
        caller = self._access.caller(request.headers.get("authorization"))
        request.state.session = None
        if caller is None and accepted:  # a public path must not wait for ClickHouse
            caller = await self._signed_in(request)
        request.state.caller = caller or NOBODY
        if not accepted:
            return
        needed = f"a token with the {' or '.join(accepted)} scope"
        if caller is None:
            raise ApiError(Code.UNAUTHENTICATED, f"Send {needed}, as `Authorization: Bearer TOKEN`.")
        if caller.scopes.isdisjoint(accepted):
            raise ApiError(Code.FORBIDDEN, f"This request needs {needed}.")
        if caller.where and request.scope["path"] in _UNLIMITED_PATHS:
            raise ApiError(Code.FORBIDDEN, "This covers every team, so it needs a token without `where`.")

    async def _signed_in(self, request: Request) -> Caller | None:
        try:
            found = await self._sessions.check(request.cookies.get(COOKIE_NAME, ""))
        except StoreError as error:
            _LOG.warning("A session could not be checked: %s", error)
            raise ApiError(
                Code.UNAVAILABLE,
                "ClickHouse did not answer, so no page can be shown. You need not sign in again."
                " See /readyz and the server's log for the cause.",
            ) from None
        if found is None:
            return None
        request.state.session, caller = found
        return caller

    def _is_cross_origin(self, request: Request) -> bool:
        """Browsers send `Sec-Fetch-Site` or `Origin` with every write. Other clients send neither."""
        if site := request.headers.get("sec-fetch-site"):
            return site not in ("same-origin", "none")
        if (origin := request.headers.get("origin")) is None:
            return False
        host = origin.lower().partition("://")[2]
        return not host or host not in (request.headers.get("host", "").lower(), self._public_host)


def _limit_body_size(receive: asgi.Receive) -> asgi.Receive:
    """Starlette has its own limit, but that one answers in plain text instead of our error format."""
    size = 0

    async def receive_within_limit() -> asgi.Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send it in parts.")
        return message

    return receive_within_limit
