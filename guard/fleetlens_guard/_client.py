"""The one request that the guard makes."""

import json
import ssl
from functools import cached_property
from urllib import request
from urllib.error import HTTPError
from urllib.parse import urlsplit

from opentelemetry.trace import format_trace_id

MAX_RUNS_PER_REQUEST = 1000

_TIMEOUT_SECONDS = 5
_MAX_REPLY_BYTES = 1 << 20
_ADVICE = {
    401: "The token is missing or wrong.",
    403: "The token lacks the verdict scope, or the host name is not in access.allowed_hosts.",
    404: "The URL must be that of the Fleetlens API (port 8420 by default), not of OTLP.",
}


class Client:
    def __init__(self, url: str, token: str | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise ValueError("url must look like http://HOST:8420 or https://HOST, with no user or password.")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise ValueError("token must be one line of ASCII text.")
        self.url = url.rstrip("/")
        self._headers = {"Content-Type": "application/json", "User-Agent": "fleetlens-guard"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    @cached_property
    def _opener(self) -> request.OpenerDirector:
        """It follows no redirect, which would take the token to another host."""
        opener = request.OpenerDirector()
        opener.add_handler(request.ProxyHandler())
        opener.add_handler(request.HTTPHandler())
        opener.add_handler(request.HTTPSHandler(context=ssl.create_default_context()))
        opener.add_handler(request.HTTPErrorProcessor())
        opener.add_handler(request.HTTPDefaultErrorHandler())
        return opener

    def reasons_to_stop(self, trace_ids: list[int]) -> list[tuple[int, str]]:
        """Return those of the runs that should stop, each with the reason."""
        asked = {format_trace_id(each): each for each in trace_ids}
        body = json.dumps({"trace_ids": list(asked)}).encode()
        post = request.Request(f"{self.url}/api/v1/verdicts", body, self._headers)
        with self._opener.open(post, timeout=_TIMEOUT_SECONDS) as reply:
            verdicts = json.loads(reply.read(_MAX_REPLY_BYTES))["items"]
        return [(asked[each["trace_id"]], str(each["reason"])) for each in verdicts if each["stop"] is True]


def describe(error: Exception) -> str:
    if isinstance(error, HTTPError):
        return f"It said HTTP {error.code}. {_ADVICE.get(error.code, '')}".strip()
    if isinstance(error, ValueError | LookupError | TypeError):
        return "Its answer was not a list of verdicts."
    return f"The request failed: {error}"
