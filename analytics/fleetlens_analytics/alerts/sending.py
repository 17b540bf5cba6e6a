"""One HTTP request, and what came of it in words that hold no secret."""

import asyncio
import logging
import os
import ssl
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from importlib.metadata import version

import httpx

from fleetlens_analytics.alerts.destination import Destination, Request
from fleetlens_core.clock import SECOND, from_datetime


@dataclass(frozen=True)
class Reply:
    status_code: int | None = None
    error: str = ""
    retry_after: int | None = None
    """Nanoseconds."""


class Client:
    """Makes a new connection for each request.

    The reply's body is never read: it may be endless, or echo a secret.
    """

    def __init__(self) -> None:
        # httpx logs each URL at INFO, and a webhook's URL is often its secret.
        logging.getLogger("httpx").setLevel(logging.WARNING)
        self._tls = httpx.create_ssl_context()
        self._user_agent = f"fleetlens/{version('fleetlens')}"

    def request(
        self, method: str, url: httpx.URL, body: bytes, headers: Mapping[str, str], timeout: float, now: int
    ) -> Reply:
        exchange = self._exchange(method, url, body, headers, timeout)
        try:
            # asyncio.run would wait, past the timeout, for a name lookup that hangs.
            with closing(asyncio.new_event_loop()) as loop:
                try:
                    status, retry_after = loop.run_until_complete(exchange)
                finally:
                    loop.run_until_complete(loop.shutdown_asyncgens())
        except TimeoutError:
            return Reply(error=f"no reply within {timeout:g} s")
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            return Reply(error=_explain(error))
        if httpx.codes.is_success(status):
            return Reply(status)
        text = f"HTTP {status} {httpx.codes.get_reason_phrase(status)}".strip()
        if httpx.codes.is_redirect(status):
            text += "; redirects are not followed, so set the final URL"
        return Reply(status, text, _retry_after(retry_after, now))

    async def _exchange(
        self, method: str, url: httpx.URL, body: bytes, headers: Mapping[str, str], timeout: float
    ) -> tuple[int, str]:
        # httpx's own timeouts apply to each read, so a reply that trickles in would escape them.
        async with (
            httpx.AsyncClient(
                headers={"user-agent": self._user_agent}, verify=self._tls, timeout=None
            ) as http,
            asyncio.timeout(timeout),
            http.stream(method, url, content=body, headers=headers) as response,
        ):
            return response.status_code, response.headers.get("retry-after", "")


def send(client: Client, destination: Destination, request: Request, now: int) -> Reply:
    headers = {"content-type": "application/json", **request.headers}
    timeout = destination.settings.timeout.total_seconds()
    return client.request("POST", destination.url, request.body, headers, timeout, now)


def _explain(error: Exception) -> str:
    """Only the operating system's words: the library's may quote the URL."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"its certificate is not trusted: {cause.verify_message}"
        if isinstance(cause, OSError) and cause.strerror:
            # asyncio puts the address in place of the reason.
            refused = isinstance(cause, ConnectionError) and cause.errno
            return f"the connection failed: {os.strerror(refused) if refused else cause.strerror}"
        cause = (
            cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
        )
    return f"the connection failed: {type(error).__name__}"


def _retry_after(value: str, now: int) -> int | None:
    try:
        wait = int(float(value) * SECOND) if value[:1].isdigit() else None
        return max(0, from_datetime(parsedate_to_datetime(value)) - now) if wait is None else wait
    except (ValueError, OverflowError):
        return None
