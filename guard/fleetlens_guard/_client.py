"""The one request that the guard makes."""

import json
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPSConnection
from ssl import SSLEOFError
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.trace import format_trace_id

MAX_RUNS_PER_REQUEST = 1000

_TIMEOUT_SECONDS = 5
_MAX_REPLY_BYTES = 4 << 20
_ADVICE = {
    401: "The token is missing or wrong.",
    403: "The token lacks the verdict scope, or the host name is not in access.allowed_hosts.",
    404: "The URL must be that of the Fleetlens API (port 8420 by default), not of OTLP.",
}


class AnswerError(Exception):
    """The server answered, but not with verdicts."""


@dataclass(frozen=True)
class Stop:
    reason: str
    span_ids: frozenset[int]
    """Only the work beneath these spans should stop. If there are none, the whole trace should."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str = field(repr=False)

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if (
            parts.scheme not in ("http", "https")
            or not parts.hostname
            or parts.port == 0
            or "@" in parts.netloc
        ):
            raise ValueError("url must look like http://HOST:8420 or https://HOST, with no user or password.")
        if not (self.token.isascii() and self.token.isprintable()):
            raise ValueError("token must be one line of ASCII text.")


class Client:
    """Keeps its connection open, which halves the server's work. It belongs to one thread."""

    def __init__(self, endpoint: Endpoint) -> None:
        parts = urlsplit(endpoint.url)
        connection = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._connection = connection(parts.netloc, timeout=_TIMEOUT_SECONDS)
        self._path = f"{parts.path.rstrip('/')}/api/v1/verdicts"
        self._headers = {"Content-Type": "application/json", "User-Agent": "fleetlens-guard"}
        if endpoint.token:
            self._headers["Authorization"] = f"Bearer {endpoint.token}"

    def close(self) -> None:
        """The next request connects again."""
        self._connection.close()

    def stops(self, trace_ids: list[int]) -> dict[int, Stop]:
        """Return the stops of those runs that have one. After an error, call `close`."""
        asked = {format_trace_id(each): each for each in trace_ids}
        body = json.dumps({"trace_ids": list(asked)}).encode()
        try:
            answer = self._post(body)
        except (ConnectionError, SSLEOFError):  # servers and proxies close idle connections
            self.close()
            answer = self._post(body)
        try:
            stops = [each for each in json.loads(answer)["items"] if each["stop"] is True]
            return {asked[each["trace_id"]]: _stop_from(each) for each in stops}
        except (ValueError, LookupError, TypeError):
            raise AnswerError("Its answer was not a list of verdicts.") from None

    def _post(self, body: bytes) -> bytes:
        self._connection.request("POST", self._path, body, self._headers)
        with self._connection.getresponse() as reply:
            if reply.status != 200:
                raise AnswerError(f"It said HTTP {reply.status}. {_ADVICE.get(reply.status, '')}".strip())
            return reply.read(_MAX_REPLY_BYTES)


def _stop_from(verdict: dict[str, Any]) -> Stop:
    return Stop(str(verdict["reason"]), frozenset(int(each, 16) for each in verdict.get("span_ids") or ()))
