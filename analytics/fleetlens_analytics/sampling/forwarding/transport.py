"""Makes one OTLP export request, over gRPC or HTTP.

Error messages never quote the server's reply, because a server may echo secret headers.
"""

import asyncio
import gzip
from collections.abc import Iterable
from typing import Any, Protocol
from urllib.parse import urlsplit

import grpc
import httpx
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from fleetlens_core.settings.sampling import ForwardingDestination

_EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_MAX_REPLY_BYTES = 2**20
_UNREACHABLE = ("failed to connect", "DNS resolution failed", "errors resolving")  # from the gRPC client


class ExportError(Exception):
    """The request failed, but may succeed later or after the settings are fixed."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class TooLargeError(ExportError):
    """A smaller request may succeed."""


class InvalidError(ExportError):
    """The server says that the data is bad."""


class Transport(Protocol):
    def export(self, request: bytes) -> int:
        """Send a request. Return how many spans the server rejected in a partial success."""

    def close(self) -> None: ...


def connect(destination: ForwardingDestination, headers: dict[str, str]) -> Transport:
    try:
        return _Grpc(destination, headers) if destination.protocol == "grpc" else _Http(destination, headers)
    except OSError as error:
        raise ExportError(f"cannot load the certificates: {error}") from None


class _Grpc:
    def __init__(self, destination: ForwardingDestination, headers: dict[str, str]) -> None:
        url = urlsplit(destination.endpoint)
        secure = url.scheme == "https"
        target = url.netloc if url.port else f"{url.netloc}:{443 if secure else 4317}"
        compression = grpc.Compression.Gzip if destination.compression == "gzip" else None
        # With the shared pool, a new channel would inherit a reconnection back-off of up to two minutes.
        options = [("grpc.use_local_subchannel_pool", 1)]
        if secure:
            files = destination.ca_file, destination.key_file, destination.cert_file
            credentials = grpc.ssl_channel_credentials(
                *(file.read_bytes() if file else None for file in files)
            )
            self._channel = grpc.secure_channel(target, credentials, options, compression)
        else:
            self._channel = grpc.insecure_channel(target, options, compression)
        self._metadata = tuple(headers.items())
        self._timeout = destination.timeout.total_seconds()

    def export(self, request: bytes) -> int:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(_EXPORT)
        try:
            return _rejected_spans(call(request, timeout=self._timeout, metadata=self._metadata))
        except grpc.RpcError as error:
            code, details = error.code(), error.details() or ""
            cause = f"gRPC {code.name}"
            # This code also means "slow down", and not always with a retry delay, so check the message.
            if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "large" in details:
                raise TooLargeError(cause) from None
            if code is grpc.StatusCode.INVALID_ARGUMENT:
                raise InvalidError(cause) from None
            if details.startswith(_UNREACHABLE):
                cause += f": {details[:300]}"
            raise ExportError(cause, _retry_delay(error.trailing_metadata() or ())) from None

    def close(self) -> None:
        self._channel.close()


def _retry_delay(trailers: Iterable[Any]) -> float:
    retry = error_details_pb2.RetryInfo()
    if isinstance(status := dict(trailers).get("grpc-status-details-bin"), bytes):
        try:
            for detail in status_pb2.Status.FromString(status).details:
                detail.Unpack(retry)
        except DecodeError:
            return 0
    return float(retry.retry_delay.seconds + retry.retry_delay.nanos / 1e9)


class _Http:
    def __init__(self, destination: ForwardingDestination, headers: dict[str, str]) -> None:
        url = urlsplit(destination.endpoint)
        self._url = url._replace(path=url.path if url.path.strip("/") else "/v1/traces").geturl()
        self._gzip = destination.compression == "gzip"
        encoding = {"content-encoding": "gzip"} if self._gzip else {}
        # httpx's own timeouts apply to each read. Only its asynchronous client can be given a deadline.
        self._client = httpx.AsyncClient(
            headers={**headers, **encoding, "content-type": "application/x-protobuf"},
            verify=destination.tls_context(),
            timeout=None,
        )
        self._timeout = destination.timeout.total_seconds()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def export(self, request: bytes) -> int:
        body = gzip.compress(request, compresslevel=1) if self._gzip else request
        try:
            response, reply = self._runner.run(self._post(body))
        except TimeoutError:
            raise ExportError(f"no reply within {self._timeout:g} s") from None
        except httpx.ConnectError as error:
            raise ExportError(f"cannot connect: {error}") from None
        except httpx.HTTPError as error:
            raise ExportError(type(error).__name__) from None
        cause = f"HTTP {response.status_code}"
        if response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            raise TooLargeError(cause)
        if response.status_code == httpx.codes.BAD_REQUEST:
            raise InvalidError(cause)
        if not response.is_success:
            hint = response.headers.get("retry-after", "")
            raise ExportError(cause, float(hint) if hint.isdecimal() else 0)
        if reply and response.headers.get("content-type", "").startswith("text/html"):
            raise ExportError(f"{cause} with a web page, so this is not an OTLP endpoint")
        return _rejected_spans(reply)

    def close(self) -> None:
        self._runner.run(self._client.aclose())
        self._runner.close()

    async def _post(self, body: bytes) -> tuple[httpx.Response, bytes]:
        response = None
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._client.stream("POST", self._url, content=body) as response,
            ):
                reply = bytearray()
                async for piece in response.aiter_bytes():
                    reply += piece
                    if len(reply) >= _MAX_REPLY_BYTES:
                        break
                return response, bytes(reply)
        except TimeoutError:
            if response is None:
                raise
            return response, b""  # trust the status, as sending again would store the spans twice


def _rejected_spans(reply: bytes) -> int:
    try:
        return max(ExportTraceServiceResponse.FromString(reply).partial_success.rejected_spans, 0)
    except DecodeError:
        return 0  # some back ends answer in JSON; the status already reported success
