"""Asks a running server for a comparison."""

import os
from typing import Any

import httpx

from fleetlens_analytics.cohorts.compare.report import Comparison
from fleetlens_core.errors import FleetlensError

_TOKEN = "FLEETLENS_TOKEN"
_TIMEOUT_SECONDS = 120


def ask_comparison(url: str, query: dict[str, Any]) -> Comparison:
    """Every failure is a `FleetlensError`, since any other would exit with 1 and read as a regression."""
    token = os.environ.get(_TOKEN, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise FleetlensError(f"{_TOKEN} must hold one token and nothing else.")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        address = f"{url.rstrip('/')}/api/v1/compare"
        response = httpx.get(address, params=query, headers=headers, timeout=_TIMEOUT_SECONDS)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        remedy = "Give trace files, start `fleetlens serve`, or set --url"
        raise FleetlensError(f"Cannot reach a server at {url}. {remedy}. Cause: {error}") from error
    try:
        if response.is_success:
            return Comparison.model_validate_json(response.content)
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError) as error:
        raise FleetlensError(f"{url} answered {response.status_code}, and not as Fleetlens does.") from error
    raise FleetlensError(f"{message}{f' Set {_TOKEN}.' if response.status_code == 401 else ''}")
