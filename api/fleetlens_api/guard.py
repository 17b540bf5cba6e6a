"""Who may ask what. This wraps the whole app, so no route or mount can forget to check."""

from urllib.parse import urlsplit

from starlette import types as asgi
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request

from fleetlens_api.cookie import COOKIE, Cookies
from fleetlens_api.errors import ApiError, Code, refusal
from fleetlens_core.access import Access
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope

LARGEST_BODY = 4 << 20
"""The largest request is a list of scores, and 10,000 of them take about 1 MB."""

_READING = ("GET", "HEAD")
# Probes cannot send a token, and the reference is the same on every installation.
_PUBLIC = ("/healthz", "/readyz", "/docs", "/openapi.json")
# A browser needs these before it has a cookie. They hold no data.
_SIGNING_IN = ("/sign-in", "/sign-out")
_ASSETS = "/static/"

# A response that needs more, such as a page with a style sheet, sets its own.
_DEFAULT_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def accepted_scopes(method: str, path: str) -> tuple[Scope, ...]:
    """The scopes of which a request needs one. With none it needs no token."""
    if path in _SIGNING_IN:
        return ()
    if method in _READING:
        return () if path in _PUBLIC or path.startswith(_ASSETS) else (Scope.READ,)
    if (method, path) == ("POST", "/api/v1/scores"):
        return Scope.SCORE, Scope.INGEST
    return (Scope.ADMIN,)


def _bounded(receive: asgi.Receive) -> asgi.Receive:
    """Starlette's own limit answers in plain text, not in the error format."""
    size = 0

    async def receive_within_limit() -> asgi.Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > LARGEST_BODY:
            raise HTTPException(413, f"The body is over {LARGEST_BODY >> 20} MiB. Send it in parts.")
        return message

    return receive_within_limit


class Guard:
    """Refuses a request before its body is read, or notes its scopes in `request.state.scopes`."""

    def __init__(self, app: asgi.ASGIApp, settings: Settings, access: Access, cookies: Cookies) -> None:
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
                self._admit(Request(scope))
            except ApiError as error:
                app = refusal(Request(scope), error.code, str(error))
        return await app(scope, _bounded(receive), send_with_headers)

    def _admit(self, request: Request) -> None:
        if not self._access.allows_host(request.headers.get("host", "")):
            raise ApiError(
                Code.FORBIDDEN, "This port does not answer to that Host. Add it to access.allowed_hosts."
            )
        if request.method not in _READING and self._is_cross_origin(request):
            raise ApiError(Code.FORBIDDEN, "A page from another origin cannot write to Fleetlens.")
        held = self._access.scopes(request.headers.get("authorization"))
        if held is None:
            held = self._cookies.scopes(request.cookies.get(COOKIE, ""))
        request.state.scopes = held or frozenset()
        accepted = accepted_scopes(request.method, request.scope["path"])
        if not accepted:
            return
        needed = f"a token with the {' or '.join(accepted)} scope"
        if held is None:
            raise ApiError(Code.UNAUTHENTICATED, f"Send {needed}, as `Authorization: Bearer TOKEN`.")
        if held.isdisjoint(accepted):
            raise ApiError(Code.FORBIDDEN, f"This needs {needed}.")

    def _is_cross_origin(self, request: Request) -> bool:
        """Browsers send one of these two headers with every write. Other clients send neither."""
        if site := request.headers.get("sec-fetch-site"):
            return site not in ("same-origin", "none")
        if (origin := request.headers.get("origin")) is None:
            return False
        host = origin.lower().partition("://")[2]
        return not host or host not in (request.headers.get("host", "").lower(), self._public_host)
