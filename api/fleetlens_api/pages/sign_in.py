"""The sign-in form, which exchanges a token for a cookie, and signing out."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from fleetlens_api.cookies import COOKIE_LIFETIME, COOKIE_NAME, SignInCookies
from fleetlens_api.dependencies import SettingsDep
from fleetlens_api.pages.rendering import redirect, render
from fleetlens_core.clock import SECOND

router = APIRouter()

# Browsers read `//host` and `/\host` as another site, and they ignore tabs and line breaks in a URL.
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")


def _safe_target(path: str) -> str:
    """Return the path if it is on this site, or else the home page."""
    return path if _LOCAL_PATH.fullmatch(path) else "/"


@router.get("/sign-in")
def show_sign_in(request: Request, settings: SettingsDep, next: str = "/") -> Response:
    if not settings.access.tokens:
        return redirect(_safe_target(next))
    return render(request, "sign_in.html", next=_safe_target(next), refused=False)


@router.post("/sign-in")
def sign_in(request: Request, token: Annotated[str, Form()], next: Annotated[str, Form()] = "/") -> Response:
    cookies: SignInCookies = request.app.state.cookies
    if (cookie := cookies.issue(token)) is None:
        return render(request, "sign_in.html", status=401, next=_safe_target(next), refused=True)
    response = redirect(_safe_target(next))
    # Behind a proxy that terminates TLS, only the Origin header shows that the browser used HTTPS.
    secure = request.headers.get("origin", str(request.url)).startswith("https:")
    # With SameSite=Lax, a reader who follows a link in an alert is still signed in.
    response.set_cookie(
        COOKIE_NAME, cookie, COOKIE_LIFETIME // SECOND, secure=secure, httponly=True, samesite="lax"
    )
    return response


@router.post("/sign-out")
def sign_out() -> Response:
    response = redirect("/sign-in")
    response.delete_cookie(COOKIE_NAME)
    return response
