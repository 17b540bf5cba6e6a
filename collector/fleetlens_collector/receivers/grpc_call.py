"""One unary gRPC call: its headers, its single length-prefixed message, and the status of the reply."""

import base64
from collections.abc import Mapping
from urllib.parse import quote

from google.protobuf.duration_pb2 import Duration
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from fleetlens_collector.otlp.compression import ENCODINGS, check_encoding
from fleetlens_collector.otlp.errors import MalformedError, UnsupportedError
from fleetlens_collector.receivers.intake import Intake
from fleetlens_collector.receivers.replies import (
    METRICS_DISCARDED,
    RETRY_SECONDS,
    Reason,
    RefusalError,
    partial_success,
)
from fleetlens_collector.record import Signal

Headers = list[tuple[bytes, bytes]]

REPLY_HEADERS: Headers = [(b":status", b"200"), (b"content-type", b"application/grpc")]
OK_TRAILERS: Headers = [(b"grpc-status", b"0")]

_METHOD = "/opentelemetry.proto.collector.{}Service/Export"
_SIGNALS = {_METHOD.format("trace.v1.Trace"): Signal.TRACES, _METHOD.format("logs.v1.Logs"): Signal.LOGS}
_METRICS = _METHOD.format("metrics.v1.Metrics")
_PREFIX_BYTES = 5  # one byte says whether the message is compressed, and four give its length
_UNESCAPED = "".join(chr(code) for code in range(32, 127) if chr(code) != "%")


class Call:
    """One export call. The constructor checks the headers, `add` takes the data, and `finish` stores it."""

    def __init__(self, intake: Intake, headers: Mapping[str, str]) -> None:
        path = headers.get(":path", "")
        if path not in _SIGNALS and path != _METRICS:
            unknown = f"This is the OTLP/gRPC port, and it has no method {path[:100]!r}."
            raise RefusalError(Reason.UNKNOWN_PATH, unknown)
        if headers.get("content-type", "") not in ("application/grpc", "application/grpc+proto"):
            raise UnsupportedError("The content type must be application/grpc.")
        self._encoding = headers.get("grpc-encoding", "")
        check_encoding(self._encoding)
        self._intake = intake
        self._prefix = b""
        self._is_metrics = path == _METRICS
        self.upload = intake.admit(_SIGNALS.get(path, Signal.TRACES), headers)

    def add(self, data: bytes) -> None:
        if missing := _PREFIX_BYTES - len(self._prefix):
            self._prefix += data[:missing]
            data = data[missing:]
            if len(self._prefix) == _PREFIX_BYTES:
                self.upload.declare_size(int.from_bytes(self._prefix[1:]))
        self.upload.add(data)

    async def finish(self) -> bytes:
        """Store the request, and return the reply message with its length prefix."""
        if len(self._prefix) < _PREFIX_BYTES or self.upload.size != self.upload.declared_size:
            raise MalformedError("A call must hold exactly one whole gRPC message.")
        if self._is_metrics:
            METRICS_DISCARDED.inc()
            return bytes(_PREFIX_BYTES)  # an empty message
        encoding = self._encoding if self._prefix[0] else ""
        parsed = await self._intake.accept(self.upload, encoding, json=False)
        reply = partial_success(self.upload.signal, parsed).SerializeToString() if parsed.message else b""
        return len(reply).to_bytes(_PREFIX_BYTES) + reply


def refusal_headers(refusal: RefusalError) -> Headers:
    """Build a gRPC "trailers-only" reply, which has a status and no message."""
    code = refusal.reason.grpc_code
    headers = [
        *REPLY_HEADERS,
        (b"grpc-status", b"%d" % code),
        (b"grpc-message", quote(str(refusal), safe=_UNESCAPED, errors="replace").encode()),
    ]
    if refusal.reason is Reason.UNSUPPORTED:
        headers.append((b"grpc-accept-encoding", ",".join(("identity", *ENCODINGS)).encode()))
    if refusal.reason is Reason.UNAVAILABLE:
        # Go exporters read the retry delay from the status details. Python's read a separate trailer.
        hint = RetryInfo(retry_delay=Duration(seconds=RETRY_SECONDS))
        status = Status(code=code, message=str(refusal))
        status.details.add().Pack(hint)
        for name, value in ((b"grpc-status-details-bin", status), (b"google.rpc.retryinfo-bin", hint)):
            headers.append((name, base64.b64encode(value.SerializeToString()).rstrip(b"=")))
    return headers
