"""Posts OTLP over HTTP for `fleetlens send`, and counts what the server accepts."""

import ssl
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from fleetlens.commands.client import TOKEN_VARIABLE, authorization
from fleetlens.replay.outgoing import Request
from fleetlens_collector.record import Signal
from fleetlens_core.errors import FleetlensError

_PROTOBUF = "application/x-protobuf"
_TIMEOUT_SECONDS = 60
_MAX_WAIT_SECONDS = 120  # for one request, over all its retries
_MAX_BACKOFF_SECONDS = 16
_MAX_MESSAGES = 10
_TLS_ADVICE = " A private CA needs SSL_CERT_FILE, and the server may ask for --client-cert."
_RETRIED = (429, 502, 503, 504)
_REFUSES_ONLY_THIS_REQUEST = (400, 413)


class OtlpClient:
    def __init__(
        self, url: str, client_cert: Path | None = None, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self.url = url.rstrip("/").removesuffix("/v1/traces")
        self.accepted: Counter[Signal] = Counter()
        self.refused = 0
        self.messages: list[str] = []
        """The server's first few different warnings and reasons."""
        self._sleep = sleep
        try:
            tls = httpx.create_ssl_context()
            if client_cert:
                tls.load_cert_chain(client_cert)
        except OSError as error:
            raise FleetlensError(f"Cannot load --client-cert or SSL_CERT_FILE: {error}") from error
        headers = {"Content-Type": _PROTOBUF, **authorization()}
        self._http = httpx.Client(headers=headers, verify=tls, timeout=_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._http.close()

    def post(self, request: Request) -> None:
        """Raise `FleetlensError` if later requests would fail too."""
        response = self._post_with_retries(request)
        is_otlp = response.headers.get("content-type", "").startswith(_PROTOBUF)
        refused, message = request.items, _reason(response)
        if response.is_success and is_otlp:
            # The replies for traces and for logs have the same fields, under other names.
            try:
                partial = ExportTraceServiceResponse.FromString(response.content).partial_success
            except DecodeError:
                raise FleetlensError(f"{self.url} sent a reply that is not OTLP.") from None
            refused, message = partial.rejected_spans, partial.error_message
        elif response.status_code in (401, 403):
            raise FleetlensError(f"{message} {TOKEN_VARIABLE} must hold a token with the ingest scope.")
        elif response.status_code not in _REFUSES_ONLY_THIS_REQUEST:
            raise FleetlensError(
                f"{self.url} did not take OTLP: {message} Set --url to the OTLP/HTTP port, by default 4318."
            )
        self.accepted[request.signal] += request.items - refused
        self.refused += refused
        if message and message not in self.messages and len(self.messages) < _MAX_MESSAGES:
            self.messages.append(message)

    def _post_with_retries(self, request: Request) -> httpx.Response:
        waited, backoff = 0, 1
        while True:
            wait = backoff
            try:
                response = self._http.post(f"{self.url}/v1/{request.signal}", content=request.body)
            except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError, UnicodeError) as error:
                if not self.accepted:  # until a server has answered, the address is probably wrong
                    tls = _TLS_ADVICE if self.url.startswith("https") else ""
                    raise FleetlensError(
                        f"Cannot reach a server at {self.url}. Start `fleetlens serve`, or set --url to its"
                        f" OTLP/HTTP port.{tls} Cause: {error}"
                    ) from error
                reason = str(error)
            else:
                if response.status_code not in _RETRIED:
                    return response
                reason = _reason(response)
                with suppress(ValueError):
                    wait = max(wait, int(response.headers.get("retry-after", "")))
            if waited + wait > _MAX_WAIT_SECONDS:
                raise FleetlensError(f"Gave up on {self.url} after waiting {waited} s. Cause: {reason}")
            self._sleep(wait)
            waited, backoff = waited + wait, min(2 * backoff, _MAX_BACKOFF_SECONDS)


def _reason(response: httpx.Response) -> str:
    message = ""
    if response.is_error and response.headers.get("content-type", "").startswith(_PROTOBUF):
        with suppress(DecodeError):
            message = Status.FromString(response.content).message
    return message or f"HTTP {response.status_code} {response.reason_phrase}."
