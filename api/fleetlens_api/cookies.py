"""Signed cookies, which any replica can check. The browser can read their content, but cannot change it."""

import base64
import hmac
from typing import TypeVar

import msgspec
from starlette.responses import Response

from fleetlens_core.clock import SECOND, nanoseconds
from fleetlens_core.settings.sign_on import MAX_SESSION

COOKIE_NAME = "fleetlens"
COOKIE_LIFETIME = nanoseconds(MAX_SESSION)
MAX_COOKIE_LENGTH = 4000
"""Browsers silently drop a cookie of over 4,096 bytes, including its name."""

T = TypeVar("T", bound=msgspec.Struct)


def sign(content: msgspec.Struct, key: str) -> str:
    text = base64.urlsafe_b64encode(msgspec.json.encode(content)).decode().rstrip("=")
    return f"{text}.{_signature(type(content), text, key)}"


def verify(kind: type[T], cookie: str, key: str) -> T | None:
    """Return the cookie's content, or None unless it is a `kind` that was signed with this key."""
    text, _, signature = cookie.partition(".")
    if not (cookie.isascii() and hmac.compare_digest(_signature(kind, text, key), signature)):
        return None
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(f"{text}=="), type=kind)
    except (ValueError, msgspec.DecodeError):
        return None


def set_cookie(
    response: Response, name: str, value: str, lifetime: int, *, secure: bool, path: str = "/"
) -> None:
    # With SameSite=Lax, the cookie is sent when a person follows an alert's link or returns from a provider.
    response.set_cookie(
        name, value, lifetime // SECOND, path=path, secure=secure, httponly=True, samesite="lax"
    )


def _signature(kind: type[msgspec.Struct], text: str, key: str) -> str:
    # The fields are signed too, so a cookie of another kind, or from a release with other fields, is refused.
    message = f"{kind.__name__}{kind.__struct_fields__}:{text}"
    return hmac.new(key.encode(errors="replace"), message.encode(), "sha256").hexdigest()
