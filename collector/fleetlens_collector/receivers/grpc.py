"""OTLP/gRPC connections, served with the h2 library. `grpc_call.py` handles each call.

grpcio's server is not used. It cannot read the snappy and zstd that Collectors send, and it buffers a whole
message before its bytes can be counted. Unary gRPC is only a thin layer on HTTP/2.
"""

import asyncio
import random
from contextlib import suppress
from functools import partial
from typing import cast

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import FlowControlError, ProtocolError
from h2.settings import SettingCodes
from hyperframe.frame import Frame, GoAwayFrame

from fleetlens_collector.receivers.grpc_call import OK_TRAILERS, REPLY_HEADERS, Call, refusal_headers
from fleetlens_collector.receivers.intake import Intake
from fleetlens_collector.receivers.replies import Reason, RefusalError
from fleetlens_collector.receivers.sockets import Timer, stop_writing

# Header validation is off, because it costs about as much as the rest of a small request. That is safe: no
# header is forwarded, and `Call` checks the few that it reads.
_CONFIGURATION = H2Configuration(
    client_side=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
)
# `limits.in_flight_bytes` bounds the memory, so the flow-control window only has to be large enough for a
# sender with high latency.
_WINDOW_BYTES = 2**23
_MAX_FRAME_BYTES = 2**20
_MAX_CALLS = 100  # per connection; h2 announces the same limit to the sender
_ANY_STREAM = 2**31 - 1
_GOAWAY_PING = b"goodbye!"  # the payload of a ping must be eight bytes
_WRONG_PROTOCOL = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"This is the OTLP/gRPC port. Send OTLP/HTTP to the HTTP port, by default 4318.\n"
)


class GrpcReceiver:
    """Tracks the open connections and the calls being answered, so that a stop can wait for them."""

    def __init__(self, intake: Intake) -> None:
        self.intake = intake
        self.connections: set[_Connection] = set()
        self.answering: set[asyncio.Task[None]] = set()

    def connect(self) -> asyncio.Protocol:
        return _Connection(self)

    async def close(self, grace: float) -> None:
        """Drain every connection, waiting up to `grace` seconds. Senders retry the unanswered calls."""
        for connection in list(self.connections):
            connection.start_draining()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self.answering or any(connection.busy for connection in self.connections):
                    await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.close()


class _Http2(H2Connection):
    """Lets open streams finish after the sender's GOAWAY. Plain h2 would end the connection at once."""

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        return [], [events.ConnectionTerminated()]


class _Connection(asyncio.Protocol):
    """One HTTP/2 connection.

    A graceful shutdown follows RFC 9113, section 6.8, in three steps: `start_draining`, `_refuse_new_calls`
    and `_close_if_done`.
    """

    def __init__(self, receiver: GrpcReceiver) -> None:
        self._receiver = receiver
        self._intake = receiver.intake
        self._limits = receiver.intake.limits
        self._loop = asyncio.get_running_loop()
        self._h2 = _Http2(_CONFIGURATION)
        self._transport: asyncio.Transport
        self._handshake_started = False
        self._arriving_calls: dict[int, tuple[Call, asyncio.TimerHandle]] = {}
        self._answering = 0
        self._unsent_replies: dict[int, bytes] = {}  # replies waiting for the sender's flow-control window
        self._idle_timer = Timer()
        self._shutdown_timer = Timer()  # forces the next shutdown step if the sender does not react
        self._handshake_done = False  # True once the sender's SETTINGS frame has arrived
        self._draining = False
        self._last_stream: int | None = None
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._arriving_calls or self._answering or self._unsent_replies)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._receiver.connections.add(self)
        self._shutdown_timer.set(self._limits.header_timeout, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = self._draining = True
        self._receiver.connections.discard(self)
        self._idle_timer.clear()
        self._shutdown_timer.clear()
        for stream in list(self._arriving_calls):
            self._drop_call(stream)

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._closed or not (self._handshake_started or self._start_handshake(data)):
            return
        try:
            for event in self._h2.receive_data(data):
                self._handle(event)
        except ProtocolError:
            self._write()  # h2 has queued a GOAWAY frame with the reason
            self._stop_writing()
        self._flush()

    def start_draining(self) -> None:
        """Ask the sender to use a new connection. Calls that have already begun are still answered."""
        if self._draining or not self._handshake_done:
            return
        self._draining = True
        self._idle_timer.clear()
        self._send_goaway(_ANY_STREAM)
        # Once the sender answers this ping, we have every call that it sent before it saw the GOAWAY.
        with suppress(ProtocolError):
            self._h2.ping(_GOAWAY_PING)
        self._write()
        self._shutdown_timer.set(self._limits.header_timeout, self._refuse_new_calls)

    def close(self) -> None:
        if self._handshake_done:
            self._refuse_new_calls()
        self._closed = True
        self._transport.close()

    def _refuse_new_calls(self) -> None:
        if self._last_stream is None and not self._closed:
            self._draining = True
            self._idle_timer.clear()
            self._last_stream = self._h2.highest_inbound_stream_id
            self._send_goaway(self._last_stream)
            limit = self._limits.body_timeout + self._limits.header_timeout
            self._shutdown_timer.set(limit, self._transport.abort)
            self._loop.call_soon(self._flush)  # flush later, because the data being read may hold more calls

    def _close_if_done(self) -> None:
        if self._last_stream is not None and not (self.busy or self._closed):
            self._stop_writing()

    def _stop_writing(self) -> None:
        self._closed = self._draining = True
        for stream in list(self._arriving_calls):
            self._drop_call(stream)
        stop_writing(self._transport)
        self._shutdown_timer.set(self._limits.header_timeout, self._transport.abort)

    def _send_goaway(self, last_stream: int) -> None:
        self._write(GoAwayFrame(last_stream_id=last_stream, error_code=ErrorCodes.NO_ERROR).serialize())

    def _start_handshake(self, data: bytes) -> bool:
        """Send our HTTP/2 settings. Return False if the first bytes are not HTTP/2."""
        if not b"PRI".startswith(data[:3]):
            self._transport.write(_WRONG_PROTOCOL)
            self._stop_writing()
            return False
        self._handshake_started = True
        self._h2.initiate_connection()
        self._h2.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES, SettingCodes.MAX_FRAME_SIZE: _MAX_FRAME_BYTES}
        )
        # Set this at once, because a large frame may arrive in the same read as the sender's acknowledgement.
        self._h2.max_inbound_frame_size = _MAX_FRAME_BYTES
        self._h2.increment_flow_control_window(_WINDOW_BYTES)
        return True

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            self._receive(event.stream_id, event.data)
        elif isinstance(event, events.RequestReceived):
            self._begin_call(event)
        elif isinstance(event, events.StreamEnded):
            self._end_call(event.stream_id)
        elif isinstance(event, events.StreamReset):
            self._drop_call(event.stream_id)
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self._finish_handshake()
            for stream in list(self._unsent_replies):
                self._send_message(stream, self._unsent_replies.pop(stream))
        elif isinstance(event, events.ConnectionTerminated) or (
            isinstance(event, events.PingAckReceived) and self._draining
        ):
            self._refuse_new_calls()

    def _finish_handshake(self) -> None:
        if not (self._handshake_done or self._draining):
            self._handshake_done = True
            # Add jitter, so that senders that connected together do not all reconnect together.
            self._shutdown_timer.set(
                self._limits.connection_age * random.uniform(0.9, 1), self.start_draining
            )
            self._restart_idle_timer()

    def _restart_idle_timer(self) -> None:
        if not self._draining:
            self._idle_timer.set(self._limits.idle_timeout, self.start_draining)

    def _begin_call(self, event: events.RequestReceived) -> None:
        stream = event.stream_id
        if self._last_stream is not None and stream > self._last_stream:
            with suppress(ProtocolError):
                self._h2.reset_stream(stream, ErrorCodes.REFUSED_STREAM)
            return
        self._restart_idle_timer()
        try:
            # h2's own limit is not enough: it does not count a call that the sender has reset, although that
            # call is still being written to the spool.
            if self._answering >= _MAX_CALLS:
                raise RefusalError(Reason.UNAVAILABLE, "Too many calls on this connection.")
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in event.headers}
            call = Call(self._intake, headers)
        except Exception as error:
            self._refuse(stream, error)
        else:
            call.upload.on_interrupt = partial(self._interrupt, stream)
            deadline = self._loop.call_later(self._limits.body_timeout.total_seconds(), call.upload.expire)
            self._arriving_calls[stream] = (call, deadline)

    def _receive(self, stream: int, data: bytes) -> None:
        if stream in self._arriving_calls:
            try:
                self._arriving_calls[stream][0].add(data)
            except Exception as error:
                self._refuse(stream, error)

    def _end_call(self, stream: int) -> None:
        if stream in self._arriving_calls:
            call, deadline = self._arriving_calls.pop(stream)
            deadline.cancel()
            call.upload.complete()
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
            with suppress(ProtocolError):  # the sender has cancelled the call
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
                self._unsent_replies[stream] = reply
            else:
                self._h2.send_headers(stream, OK_TRAILERS, end_stream=True)

    def _interrupt(self, stream: int, refusal: RefusalError) -> None:
        self._refuse(stream, refusal)
        self._loop.call_soon(self._flush)

    def _refuse(self, stream: int, error: Exception) -> None:
        self._drop_call(stream)
        refusal = self._intake.refuse(error)
        with suppress(ProtocolError):
            self._h2.send_headers(stream, refusal_headers(refusal), end_stream=True)
            if not self._h2.streams[stream].closed:
                # Tells the sender to stop sending the body.
                self._h2.reset_stream(stream, ErrorCodes.NO_ERROR)
        if refusal.reason is Reason.UNAVAILABLE:
            self.start_draining()  # On a new connection, the retry may reach a collector that has room

    def _drop_call(self, stream: int) -> None:
        self._unsent_replies.pop(stream, None)
        if stream in self._arriving_calls:
            call, deadline = self._arriving_calls.pop(stream)
            deadline.cancel()
            call.upload.release()

    def _flush(self) -> None:
        self._write()
        self._close_if_done()

    def _write(self, frame: bytes = b"") -> None:
        """Send what h2 has queued, and then `frame`."""
        if (data := self._h2.data_to_send() + frame) and not (self._closed or self._transport.is_closing()):
            self._transport.write(data)
