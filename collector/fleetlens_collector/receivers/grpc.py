"""OTLP/gRPC on the h2 library.

grpcio's server cannot read the snappy and zstd that Collectors send, and buffers a whole message
before anything can count its bytes. Unary gRPC is a thin layer on HTTP/2, so it is served here.
"""

import asyncio
from contextlib import suppress
from typing import cast

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import FlowControlError, ProtocolError
from h2.settings import SettingCodes

from fleetlens_collector.receivers.grpc_call import OK_TRAILERS, REPLY_HEADERS, Call, refusal_headers
from fleetlens_collector.receivers.intake import BODY_SECONDS, Intake
from fleetlens_collector.receivers.replies import Reason, RefusalError

# Nothing is passed on, and `Call` checks the few headers that it reads. Checking all of them costs
# about as much as the rest of a small request.
_CONFIGURATION = H2Configuration(
    client_side=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
)
# Memory is bounded by the bytes in flight, so the window need only keep a distant sender busy.
_WINDOW = 2**23
_LARGEST_FRAME = 2**20
_MOST_CALLS = 100  # on one connection; h2 announces the same number
_WRONG_PROTOCOL = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"This is the OTLP/gRPC port. Send OTLP/HTTP to the other one, by default 4318.\n"
)


class GrpcReceiver:
    def __init__(self, intake: Intake) -> None:
        self.intake = intake
        self.connections: set[_Connection] = set()
        self.answering: set[asyncio.Task[None]] = set()

    def connect(self) -> asyncio.Protocol:
        return _Connection(self)

    async def close(self, grace: float) -> None:
        """Answer the calls that have arrived whole. Senders retry the others."""
        if self.answering:
            await asyncio.wait(self.answering, timeout=grace)
        for connection in list(self.connections):
            connection.close()


class _Connection(asyncio.Protocol):
    def __init__(self, receiver: GrpcReceiver) -> None:
        self._receiver = receiver
        self._intake = receiver.intake
        self._loop = asyncio.get_running_loop()
        self._h2 = H2Connection(_CONFIGURATION)
        self._transport: asyncio.Transport
        self._greeted = False
        self._arriving: dict[int, tuple[Call, asyncio.TimerHandle]] = {}
        self._answering = 0
        self._unsent: dict[int, bytes] = {}  # replies that wait for the sender's window

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._receiver.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._receiver.connections.discard(self)
        for stream in list(self._arriving):
            self._forget(stream)

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        if not self._greeted and not self._greet(data):
            return
        try:
            for event in self._h2.receive_data(data):
                self._handle(event)
        except ProtocolError:
            self._flush()  # h2 has queued a GOAWAY that says why
            self._transport.close()
        self._flush()

    def close(self) -> None:
        with suppress(ProtocolError):
            self._h2.close_connection()
        self._flush()
        self._transport.close()

    def _greet(self, data: bytes) -> bool:
        if not b"PRI".startswith(data[:3]):
            self._transport.write(_WRONG_PROTOCOL)
            self._transport.close()
            return False
        self._greeted = True
        self._h2.initiate_connection()
        self._h2.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW, SettingCodes.MAX_FRAME_SIZE: _LARGEST_FRAME}
        )
        self._h2.max_inbound_frame_size = _LARGEST_FRAME  # a large frame may follow the ack in one read
        self._h2.increment_flow_control_window(_WINDOW)
        return True

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            self._receive(event.stream_id, event.data)
        elif isinstance(event, events.RequestReceived):
            self._begin(event)
        elif isinstance(event, events.StreamEnded):
            self._end(event.stream_id)
        elif isinstance(event, events.StreamReset):
            self._forget(event.stream_id)
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            for stream in list(self._unsent):
                self._send_message(stream, self._unsent.pop(stream))
        elif isinstance(event, events.ConnectionTerminated):
            self._transport.close()

    def _begin(self, event: events.RequestReceived) -> None:
        stream = event.stream_id
        try:
            # A call that its sender has reset is still being spooled, but h2 no longer counts it.
            if self._answering >= _MOST_CALLS:
                raise RefusalError(Reason.UNAVAILABLE, "Too many calls on this connection.")
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in event.headers}
            call = Call(self._intake, headers)
        except Exception as error:
            self._refuse(stream, error)
        else:
            self._arriving[stream] = (call, self._loop.call_later(BODY_SECONDS, self._expire, stream))

    def _receive(self, stream: int, data: bytes) -> None:
        if stream in self._arriving:
            try:
                self._arriving[stream][0].add(data)
            except Exception as error:
                self._refuse(stream, error)

    def _end(self, stream: int) -> None:
        if stream in self._arriving:
            call, deadline = self._arriving.pop(stream)
            deadline.cancel()
            self._answering += 1
            task = self._loop.create_task(self._answer(stream, call))
            self._receiver.answering.add(task)
            task.add_done_callback(self._receiver.answering.discard)

    async def _answer(self, stream: int, call: Call) -> None:
        try:
            reply = await call.finish()
        except Exception as error:
            self._refuse(stream, error)
        else:
            with suppress(ProtocolError):  # the sender has given up
                self._h2.send_headers(stream, REPLY_HEADERS)
                self._send_message(stream, reply)
        finally:
            call.upload.release()
            self._answering -= 1
        self._flush()

    def _send_message(self, stream: int, reply: bytes) -> None:
        with suppress(ProtocolError):
            try:
                self._h2.send_data(stream, reply)
            except FlowControlError:
                self._unsent[stream] = reply
            else:
                self._h2.send_headers(stream, OK_TRAILERS, end_stream=True)

    def _expire(self, stream: int) -> None:
        message = f"The message did not arrive within {BODY_SECONDS} s."
        self._refuse(stream, RefusalError(Reason.UNAVAILABLE, message))
        self._flush()

    def _refuse(self, stream: int, error: Exception) -> None:
        self._forget(stream)
        headers = refusal_headers(self._intake.refuse(error))
        with suppress(ProtocolError):
            self._h2.send_headers(stream, headers, end_stream=True)
            if not self._h2.streams[stream].closed:
                self._h2.reset_stream(stream, ErrorCodes.NO_ERROR)  # the rest need not be sent

    def _forget(self, stream: int) -> None:
        self._unsent.pop(stream, None)
        if stream in self._arriving:
            call, deadline = self._arriving.pop(stream)
            deadline.cancel()
            call.upload.release()

    def _flush(self) -> None:
        if (data := self._h2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)
