"""Access control for the API port: which token a request needs, and the browser's sign-in cookie."""

import hashlib
import hmac
import re
from urllib.parse import urlsplit

from starlette import types as asgi
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request

from fleetlens_api.error_responses import error_response
from fleetlens_api.errors import ApiError, Code
from fleetlens_core.access import Access
from fleetlens_core.clock import DAY, SECOND, Clock
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope

COOKIE_NAME = "fleetlens"
COOKIE_LIFETIME = 7 * DAY  # one on-call shift

MCP_PATH = "/mcp"

MAX_BODY_BYTES = 4 << 20
"""The largest request is a list of scores, and 10,000 scores take about 1 MB."""

_READ_METHODS = ("GET", "HEAD")
# Probes cannot send a token, and the API reference is the same on every installation.
_PUBLIC_PATHS = ("/healthz", "/readyz", "/docs", "/openapi.json")
# A browser needs the sign-in form and the static files before it has a cookie. They contain no data.
_SIGN_IN_PATHS = ("/sign-in", "/sign-out")
_STATIC_PREFIX = "/static/"
_PERSON_SCORE_PATH = re.compile(r"(/api/v1)?/runs/[^/]+/score")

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
    if method in _READ_METHODS:
        return () if path in _PUBLIC_PATHS or path.startswith(_STATIC_PREFIX) else (Scope.READ,)
    if path == MCP_PATH:
        return (Scope.READ,)  # its messages are posted, but its tools only read
    if (method, path) == ("POST", "/api/v1/scores"):
        return Scope.SCORE, Scope.INGEST
    if method == "POST" and _PERSON_SCORE_PATH.fullmatch(path):
        return (Scope.SCORE,)  # not `ingest`: an agent must not pose as a person
    return (Scope.ADMIN,)


class SignInCookies:
    """Issues and checks the cookie that a browser sends instead of a token.

    The cookie holds an expiry time signed with the token. It never holds the token itself, because browsers
    send cookies to every port of a host. Any replica can check the cookie. Replacing or removing a token
    signs out everyone who signed in with it.
    """

    def __init__(self, access: Access, clock: Clock) -> None:
        self._access = access
        self._clock = clock

    def issue(self, token: str) -> str | None:
        """Return a cookie for the token, or None if the token does not have the `read` scope."""
        if Scope.READ not in (self._access.scopes(f"Bearer {token}") or ()):
            return None
        return _sign(token.strip(), str((self._clock.now() + COOKIE_LIFETIME) // SECOND))

    def scopes(self, cookie: str) -> frozenset[Scope] | None:
        """Return the scopes of the cookie's token, or None if the cookie is missing, altered or expired."""
        expiry = cookie.partition(".")[0]
        for token in self._access.tokens() if cookie.isascii() else ():
            if hmac.compare_digest(_sign(token, expiry), cookie):
                expired = self._clock.now() >= int(expiry) * SECOND
                return None if expired else self._access.scopes(f"Bearer {token}")
        return None


def _sign(token: str, expiry: str) -> str:
    return f"{expiry}.{hmac.new(token.encode(), f'sign-in:{expiry}'.encode(), hashlib.sha256).hexdigest()}"


class AccessMiddleware:
    """Checks each request before its body is read, and puts the caller's scopes in `request.state.scopes`.

    The middleware wraps the whole app, so no route or mount can forget to check.
    """

    def __init__(self, app: asgi.ASGIApp, settings: Settings, access: Access, cookies: SignInCookies) -> None:
        self._app = app
        self._access = access
        self._cookies = cookies
        self._public_host = urlsplit(settings.public_url or "").netloc.lower()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        async def send_with_headers(message: asgi.Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _DEFAULT_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        app = self._app
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] == "http":
            try:
                self._check(Request(scope))
            except ApiError as error:
                app = error_response(Request(scope), error.code, str(error))
        return await app(scope, _limit_body_size(receive), send_with_headers)

    def _check(self, request: Request) -> None:
        if not self._access.allows_host(request.headers.get("host", "")):
            raise ApiError(
                Code.FORBIDDEN,
                "The request's Host is not allowed on this port. Add it to access.allowed_hosts.",
            )
        if request.method not in _READ_METHODS and self._is_cross_origin(request):
            raise ApiError(Code.FORBIDDEN, "A page from another origin cannot write to Fleetlens.")
        granted = self._access.scopes(request.headers.get("authorization"))
        if granted is None:
            granted = self._cookies.scopes(request.cookies.get(COOKIE_NAME, ""))
        request.state.scopes = granted or frozenset()
        accepted = accepted_scopes(request.method, request.scope["path"])
        if not accepted:
            return
        needed = f"a token with the {' or '.join(accepted)} scope"
        if granted is None:
            raise ApiError(Code.UNAUTHENTICATED, f"Send {needed}, as `Authorization: Bearer TOKEN`.")
        if granted.isdisjoint(accepted):
            raise ApiError(Code.FORBIDDEN, f"This request needs {needed}.")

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
