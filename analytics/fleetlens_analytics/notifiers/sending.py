"""One HTTP request, and what came of it in words that hold no secret."""

import logging
import ssl
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from importlib.metadata import version

import httpx

from fleetlens_analytics.notifiers.destination import Destination, Request
from fleetlens_core.clock import SECOND, from_datetime


@dataclass(frozen=True)
class Reply:
    status_code: int | None = None
    error: str = ""
    retry_after: int | None = None
    """Nanoseconds."""


def open_client() -> httpx.Client:
    # httpx logs each URL at INFO, and a webhook's URL is often its secret.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    headers = {"content-type": "application/json", "user-agent": f"fleetlens/{version('fleetlens')}"}
    return httpx.Client(headers=headers, follow_redirects=False)


def send(client: httpx.Client, destination: Destination, request: Request, now: int) -> Reply:
    """The reply's body is never read: it may be endless, or echo a secret."""
    timeout = destination.settings.timeout.total_seconds()
    try:
        with client.stream(
            "POST", destination.url, content=request.body, headers=request.headers, timeout=timeout
        ) as response:
            status, retry_after = response.status_code, response.headers.get("retry-after", "")
    except httpx.TimeoutException:
        return Reply(error=f"no reply within {timeout:g} s")
    except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
        return Reply(error=_explain(error))
    if httpx.codes.is_success(status):
        return Reply(status)
    text = f"HTTP {status} {httpx.codes.get_reason_phrase(status)}".strip()
    if httpx.codes.is_redirect(status):
        text += "; redirects are not followed, so set the final URL"
    return Reply(status, text, _retry_after(retry_after, now))


def _explain(error: Exception) -> str:
    """Only the operating system's words: the library's may quote the URL."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"its certificate is not trusted: {cause.verify_message}"
        if isinstance(cause, OSError) and cause.strerror:
            return f"the connection failed: {cause.strerror}"
        cause = cause.__cause__ or cause.__context__
    return f"the connection failed: {type(error).__name__}"


def _retry_after(value: str, now: int) -> int | None:
    try:
        wait = int(float(value) * SECOND) if value[:1].isdigit() else None
        return max(0, from_datetime(parsedate_to_datetime(value)) - now) if wait is None else wait
    except (ValueError, OverflowError):
        return None
