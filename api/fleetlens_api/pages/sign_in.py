"""Exchanging a token for a cookie."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from fleetlens_api.cookie import COOKIE, LIFETIME, Cookies
from fleetlens_api.dependencies import SettingsDep
from fleetlens_api.pages.rendering import render, see_other
from fleetlens_core.clock import SECOND

router = APIRouter()

# Browsers read `//host` and `/\host` as another site, and skip tabs and line breaks.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


def _own(path: str) -> str:
    return path if _OWN_PATH.fullmatch(path) else "/"


@router.get("/sign-in")
def show_sign_in(request: Request, settings: SettingsDep, next: str = "/") -> Response:
    if not settings.access.tokens:
        return see_other(_own(next))
    return render(request, "sign_in.html", next=_own(next), refused=False)


@router.post("/sign-in")
def sign_in(request: Request, token: Annotated[str, Form()], next: Annotated[str, Form()] = "/") -> Response:
    cookies: Cookies = request.app.state.cookies
    if (cookie := cookies.issue(token)) is None:
        return render(request, "sign_in.html", status=401, next=_own(next), refused=True)
    response = see_other(_own(next))
    # Behind a proxy that ends TLS, only the browser's Origin says how it reached us.
    secure = request.headers.get("origin", str(request.url)).startswith("https:")
    # Lax, so that a link in an alert arrives signed in.
    response.set_cookie(COOKIE, cookie, LIFETIME // SECOND, secure=secure, httponly=True, samesite="lax")
    return response


@router.post("/sign-out")
def sign_out() -> Response:
    response = see_other("/sign-in")
    response.delete_cookie(COOKIE)
    return response
