"""Asks a running server, for the commands that read its data."""

import os
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from fleetlens_core.errors import FleetlensError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from fleetlens_core.settings import Settings

_Reply = TypeVar("_Reply", bound="BaseModel")

TOKEN_VARIABLE = "FLEETLENS_TOKEN"
_TIMEOUT_SECONDS = 120


class NotFoundError(FleetlensError):
    """The server has no such thing. The message says why."""


def authorization() -> dict[str, str]:
    """Return the header that carries the user's token, if there is one."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise FleetlensError(f"{TOKEN_VARIABLE} must hold one token and nothing else.")
    return {"Authorization": f"Bearer {token}"} if token else {}


class Client:
    """Every failure is a `FleetlensError`. Any other would exit with 1, as a regression does."""

    def __init__(
        self, url: str | None, settings: "Settings", remedy: str = "Start `fleetlens serve`"
    ) -> None:
        from fleetlens_analytics.alerts.links import address

        self._url = url or address(settings, settings.port)
        self._remedy = remedy

    def get(self, model: type[_Reply], path: str, query: Mapping[str, Any] | None = None) -> _Reply:
        """Get a path under `/api/v1`. Parameters with empty values are left out."""
        import httpx

        headers = authorization()
        params = {
            name: value.isoformat() if isinstance(value, datetime) else value
            for name, value in (query or {}).items()
            if value
        }
        try:
            address = f"{self._url.rstrip('/')}/api/v1{path}"
            response = httpx.get(address, params=params, headers=headers, timeout=_TIMEOUT_SECONDS)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise FleetlensError(
                f"Cannot reach a server at {self._url}. {self._remedy}, or set --url. Cause: {error}"
            ) from error
        try:
            if response.is_success:
                return model.model_validate_json(response.content)
            message = response.json()["error"]["message"]
        except (ValueError, KeyError, TypeError) as error:
            raise FleetlensError(
                f"{self._url} does not look like a Fleetlens server of this version"
                f" (HTTP {response.status_code})."
            ) from error
        if response.status_code == 404:
            raise NotFoundError(message)
        raise FleetlensError(f"{message}{f' Set {TOKEN_VARIABLE}.' if response.status_code == 401 else ''}")
