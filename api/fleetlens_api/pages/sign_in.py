"""The sign-in page, its form that exchanges a token for a cookie, and signing out."""

import logging
import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from fleetlens_api.cookies import COOKIE_LIFETIME, COOKIE_NAME, set_cookie
from fleetlens_api.dependencies import SettingsDep
from fleetlens_api.pages.rendering import link, redirect, render
from fleetlens_api.sign_in.failures import Failures, address_of
from fleetlens_api.sign_in.sessions import Sessions
from fleetlens_core.store.errors import StoreError

_LOG = logging.getLogger(__name__)

router = APIRouter()

START_PATH = "/sign-in/start"

# Browsers read `//host` and `/\host` as another site, and they ignore tabs and line breaks in a URL.
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")
# A token of this length cannot be guessed at any rate, so the rate limit need not hold it up.
_UNGUESSABLE_LENGTH = 32


def safe_target(path: str) -> str:
    """Return the path if it is on this site, or else the home page."""
    return path if _LOCAL_PATH.fullmatch(path) else "/"


def sign_in_page(request: Request, next: str, status: int = 200, problem: str = "") -> Response:
    settings, next = request.app.state.settings, safe_target(next)
    # The provider returns the browser to `public_url`, so the attempt's cookie must be set there too.
    start = settings.sign_on and link(settings.public_url.rstrip("/") + START_PATH, next=next)
    return render(request, "sign_in.html", status=status, next=next, problem=problem, sign_on_url=start)


def too_many_failures(request: Request, next: str, seconds: int) -> Response:
    problem = f"Too many sign-ins have failed. Try again in {seconds} seconds."
    response = sign_in_page(request, next, 429, problem)
    response.headers["Retry-After"] = str(seconds)
    return response


@router.get("/sign-in")
def show_sign_in(request: Request, settings: SettingsDep, next: str = "/") -> Response:
    return sign_in_page(request, next) if settings.access.tokens else redirect(safe_target(next))


@router.post("/sign-in")
async def sign_in(
    request: Request, token: Annotated[str, Form()], next: Annotated[str, Form()] = "/"
) -> Response:
    sessions: Sessions = request.app.state.sessions
    failures: Failures = request.app.state.failures
    cookie = sessions.for_token(token)
    # Behind a proxy, a stranger's failures may be counted for the same address as the person on call.
    if cookie is None or len(token.strip()) < _UNGUESSABLE_LENGTH:
        client = "token", address_of(request)
        if seconds := failures.count(client):
            return too_many_failures(request, next, seconds)
        if cookie is None:
            return sign_in_page(request, next, 401, "That token is not known, or it lacks the read scope.")
        failures.take_back(client)
    response = redirect(safe_target(next))
    # Behind a proxy that terminates TLS, only the Origin header shows that the browser used HTTPS.
    secure = request.headers.get("origin", str(request.url)).startswith("https:")
    set_cookie(response, COOKIE_NAME, cookie, COOKIE_LIFETIME, secure=secure)
    return response


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    sessions: Sessions = request.app.state.sessions
    response: Response = redirect("/sign-in")
    try:
        sessions.end(request.cookies.get(COOKIE_NAME, ""))
    except StoreError as error:
        _LOG.warning("A sign-out could not be recorded: %s", error)
        problem = (
            "This browser is signed out, but ClickHouse did not record it."
            " If anyone copied its cookie, the copy works until it expires."
        )
        response = sign_in_page(request, "/", 503, problem)
    response.delete_cookie(COOKIE_NAME)
    return response
