"""OTLP/HTTP, as a plain ASGI application. A web framework would take more time than the request itself."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status

from fleetlens_collector.otlp.compression import check_encoding
from fleetlens_collector.otlp.errors import MalformedError, UnsupportedError
from fleetlens_collector.receivers.intake import Intake
from fleetlens_collector.receivers.replies import (
    METRICS_DISCARDED,
    RETRY_SECONDS,
    Reason,
    RefusalError,
    partial_success,
)
from fleetlens_collector.receivers.uploads import Upload
from fleetlens_collector.record import Signal

_Receive = Callable[[], Awaitable[Mapping[str, Any]]]
_Send = Callable[[Mapping[str, Any]], Awaitable[None]]

_PATHS = {"v1/traces": Signal.TRACES, "v1/logs": Signal.LOGS, "v1/metrics": None}
_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_TYPES = (_PROTOBUF, _JSON, "application/protobuf")
_REFUSAL_HEADERS = {
    # Close the connection, so that a load balancer can send the retry to a collector that has room.
    Reason.UNAVAILABLE: [(b"retry-after", b"%d" % RETRY_SECONDS), (b"connection", b"close")],
    Reason.UNAUTHENTICATED: [(b"www-authenticate", b"Bearer")],
    Reason.WRONG_METHOD: [(b"allow", b"POST")],
}


class HttpReceiver:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake

    async def __call__(self, scope: Mapping[str, Any], receive: _Receive, send: _Send) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        status, extra_headers = 200, []
        try:
            reply = await self._export(_signal(scope), headers, media_type, receive)
        except Exception as error:
            refusal = self._intake.refuse(error)
            status, extra_headers = refusal.reason.http_status, _REFUSAL_HEADERS.get(refusal.reason, [])
            reply = Status(code=refusal.reason.grpc_code, message=str(refusal))
        if media_type == _JSON:
            body = MessageToJson(reply, indent=None).encode() if reply else b"{}"
        else:
            body = reply.SerializeToString() if reply else b""
        content_headers = [
            (b"content-type", (media_type if media_type in _TYPES else _PROTOBUF).encode()),
            (b"content-length", b"%d" % len(body)),
        ]
        await send(
            {"type": "http.response.start", "status": status, "headers": content_headers + extra_headers}
        )
        await send({"type": "http.response.body", "body": body})

    async def _export(
        self, signal: Signal | None, headers: dict[str, str], media_type: str, receive: _Receive
    ) -> Message | None:
        """Read and store one request. Return None if the reply has nothing to report.

        Metrics have no signal. They need the same token as traces, and are read but not parsed.
        """
        upload = self._intake.admit(signal or Signal.TRACES, headers)
        try:
            if media_type not in _TYPES:
                raise UnsupportedError(f"Content-Type must be {_PROTOBUF} or {_JSON}.")
            encoding = headers.get("content-encoding", "").strip().lower()
            check_encoding(encoding)
            if "content-length" not in headers and "transfer-encoding" not in headers:
                # Without either header, HTTP treats the body as empty, and we would acknowledge lost data.
                raise MalformedError("Send Content-Length, or Transfer-Encoding: chunked.")
            upload.declare_size(int(headers.get("content-length", 0)))
            await _read_body(receive, upload, self._intake.limits.body_timeout.total_seconds())
            if "content-length" in headers and upload.size != upload.declared_size:
                raise RefusalError(Reason.UNAVAILABLE, "The body was not as long as its Content-Length.")
            if signal is None:
                METRICS_DISCARDED.inc()
                return None
            parsed = await self._intake.accept(upload, encoding, json=media_type == _JSON)
        finally:
            upload.release()
        return partial_success(signal, parsed) if parsed.message else None


def _signal(scope: Mapping[str, Any]) -> Signal | None:
    path = scope["path"].strip("/")
    if path not in _PATHS:
        message = f"This is the OTLP/HTTP port: post to /v1/traces or /v1/logs, not {scope['path'][:100]!r}."
        raise RefusalError(Reason.UNKNOWN_PATH, message)
    if scope["method"] != "POST":
        raise RefusalError(Reason.WRONG_METHOD, "OTLP requests are sent with POST.")
    return _PATHS[path]


async def _read_body(receive: _Receive, upload: Upload, seconds: float) -> None:
    def stop_waiting(_: RefusalError) -> None:
        if not deadline.expired():
            deadline.reschedule(0)

    try:
        async with asyncio.timeout(seconds) as deadline:
            upload.on_interrupt = stop_waiting
            while (event := await receive())["type"] == "http.request":
                upload.add(event.get("body", b""))
                if not event.get("more_body"):
                    break
            else:
                raise RefusalError(Reason.UNAVAILABLE, "The sender disconnected before the end of the body.")
    except TimeoutError:
        upload.expire()
    upload.complete()  # raises if the upload timed out or was interrupted
