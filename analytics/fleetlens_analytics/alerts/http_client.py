"""Makes one HTTP request, and describes any failure without revealing a secret."""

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

from fleetlens_core.clock import SECOND, from_datetime
from fleetlens_core.store.fence import ALWAYS_OPEN, Fence


@dataclass(frozen=True)
class Reply:
    status_code: int | None = None
    error: str = ""
    """Empty on success."""
    retry_after: int | None = None
    """The wait that a Retry-After header asked for, in nanoseconds."""
    timed_out: bool = False
    body: bytes | None = b""
    """The body of a successful reply, if it was asked for. None if it was too large."""


class HttpClient:
    """Opens a new connection for each request.

    A reply's body could be endless or could echo a secret. So it is read only after a success, and only if
    `max_body_bytes` is given.

    A request raises `FencedError` if `fence` is not open when the request is about to be written.
    """

    def __init__(self, max_body_bytes: int = 0, fence: Fence = ALWAYS_OPEN) -> None:
        self._fence = fence
        self._max_body_bytes = max_body_bytes
        # httpx logs each URL at INFO level, and a webhook's URL is often its secret.
        logging.getLogger("httpx").setLevel(logging.WARNING)
        self._tls = httpx.create_ssl_context()
        self._user_agent = f"fleetlens/{version('fleetlens')}"

    def request(
        self, method: str, url: httpx.URL, body: bytes, headers: Mapping[str, str], timeout: float, now: int
    ) -> Reply:
        """Block for at most `timeout` seconds. `now` is used when Retry-After gives a date."""
        exchange = self._exchange(method, url, body, headers, timeout)
        try:
            # asyncio.run is not used, because it would wait past the timeout for a DNS lookup that hangs.
            with closing(asyncio.new_event_loop()) as loop:
                try:
                    status, retry_after, received = loop.run_until_complete(exchange)
                finally:
                    loop.run_until_complete(loop.shutdown_asyncgens())
        except TimeoutError:
            return Reply(error=f"no reply within {timeout:g} s", timed_out=True)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            return Reply(error=_describe_error(error))
        if httpx.codes.is_success(status):
            return Reply(status, body=received)
        text = f"HTTP {status} {httpx.codes.get_reason_phrase(status)}".strip()
        if httpx.codes.is_redirect(status):
            text += "; redirects are not followed, so put the final URL in the settings"
        return Reply(status, text, _parse_retry_after(retry_after, now))

    async def _exchange(
        self, method: str, url: httpx.URL, body: bytes, headers: Mapping[str, str], timeout: float
    ) -> tuple[int, str, bytes | None]:
        # httpx's own timeouts restart at each read, so they would not stop a reply that arrives byte by byte.
        async with (
            httpx.AsyncClient(
                headers={"user-agent": self._user_agent}, verify=self._tls, timeout=None
            ) as http,
            asyncio.timeout(timeout),
            http.stream(
                method, url, content=body, headers=headers, extensions={"trace": self._on_stage}
            ) as response,
        ):
            received = await self._read(response) if self._max_body_bytes and response.is_success else b""
            return response.status_code, response.headers.get("retry-after", ""), received

    async def _on_stage(self, stage: str, _details: object) -> None:
        """Check the fence as late as possible, because the process may be paused while it connects."""
        if stage.endswith(("send_request_headers.started", "send_request_body.started")):
            self._fence.check()

    async def _read(self, response: httpx.Response) -> bytes | None:
        """Return the body as it was sent. It is not decompressed, so its size stays bounded."""
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > self._max_body_bytes:
                return None
        return bytes(body)


def _describe_error(error: Exception) -> str:
    """Use only the operating system's description, because httpx's messages may quote the URL."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"the server's certificate is not trusted: {cause.verify_message}"
        if isinstance(cause, OSError) and cause.strerror:
            # For a connection error, asyncio replaces `strerror` with text that gives the address.
            code = isinstance(cause, ConnectionError) and cause.errno
            return f"the connection failed: {os.strerror(code) if code else cause.strerror}"
        cause = (
            cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
        )
    return f"the connection failed: {type(error).__name__}"


def _parse_retry_after(value: str, now: int) -> int | None:
    """The header gives either a number of seconds or a date."""
    try:
        if value[:1].isdigit():
            return int(float(value) * SECOND)
        return max(0, from_datetime(parsedate_to_datetime(value)) - now)
    except (ValueError, OverflowError):
        return None
