"""OTLP/gRPC on the h2 library.

grpcio's server cannot read the snappy and zstd that Collectors send, and buffers a whole message
before anything can count its bytes. Unary gRPC is a thin layer on HTTP/2, so it is served here.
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

from fleetlens_collector.receivers.closing import Timer, stop_writing
from fleetlens_collector.receivers.grpc_call import OK_TRAILERS, REPLY_HEADERS, Call, refusal_headers
from fleetlens_collector.receivers.intake import Intake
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
_ANY_STREAM = 2**31 - 1
_AFTER_GOAWAY = b"goodbye!"  # a ping's eight bytes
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
        """Ask senders to leave, and answer the calls that end in time. Senders retry the others."""
        for connection in list(self.connections):
            connection.retire()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self.answering or any(connection.busy for connection in self.connections):
                    await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.close()


class _Http2(H2Connection):
    """h2 takes any GOAWAY for the end of the connection, though streams that are open may still finish."""

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        return [], [events.ConnectionTerminated()]


class _Connection(asyncio.Protocol):
    """Ends in the steps of RFC 9113, section 6.8: `retire`, `_refuse_new_calls`, `_close_if_done`."""

    def __init__(self, receiver: GrpcReceiver) -> None:
        self._receiver = receiver
        self._intake = receiver.intake
        self._limits = receiver.intake.limits
        self._loop = asyncio.get_running_loop()
        self._h2 = _Http2(_CONFIGURATION)
        self._transport: asyncio.Transport
        self._greeted = False
        self._arriving: dict[int, tuple[Call, asyncio.TimerHandle]] = {}
        self._answering = 0
        self._unsent: dict[int, bytes] = {}  # replies that wait for the sender's window
        self._idle_timer = Timer()
        self._end_timer = Timer()  # takes the next step towards the end, if the sender does not
        self._settled = False  # the sender's settings have arrived
        self._retiring = False
        self._last_stream: int | None = None
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._arriving or self._answering or self._unsent)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._receiver.connections.add(self)
        self._end_timer.set(self._limits.header_timeout, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = self._retiring = True
        self._receiver.connections.discard(self)
        self._idle_timer.clear()
        self._end_timer.clear()
        for stream in list(self._arriving):
            self._forget(stream)

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._closed or not (self._greeted or self._greet(data)):
            return
        try:
            for event in self._h2.receive_data(data):
                self._handle(event)
        except ProtocolError:
            self._write()  # h2 has queued a GOAWAY that says why
            self._stop_writing()
        self._flush()

    def retire(self) -> None:
        """Ask the sender to use a new connection. Calls that it has already begun are still answered."""
        if self._retiring or not self._settled:
            return
        self._retiring = True
        self._idle_timer.clear()
        self._send_goaway(_ANY_STREAM)
        # When the ping is answered, every call that was sent before the GOAWAY was seen has reached us.
        with suppress(ProtocolError):
            self._h2.ping(_AFTER_GOAWAY)
        self._write()
        self._end_timer.set(self._limits.header_timeout, self._refuse_new_calls)

    def close(self) -> None:
        if self._settled:
            self._refuse_new_calls()
        self._closed = True
        self._transport.close()

    def _refuse_new_calls(self) -> None:
        if self._last_stream is None and not self._closed:
            self._retiring = True
            self._idle_timer.clear()
            self._last_stream = self._h2.highest_inbound_stream_id
            self._send_goaway(self._last_stream)
            limit = self._limits.body_timeout + self._limits.header_timeout
            self._end_timer.set(limit, self._transport.abort)
            self._loop.call_soon(self._flush)  # not now: this read may hold more calls

    def _close_if_done(self) -> None:
        if self._last_stream is not None and not (self.busy or self._closed):
            self._stop_writing()

    def _stop_writing(self) -> None:
        self._closed = self._retiring = True
        for stream in list(self._arriving):
            self._forget(stream)
        stop_writing(self._transport)
        self._end_timer.set(self._limits.header_timeout, self._transport.abort)

    def _send_goaway(self, last_stream: int) -> None:
        self._write(GoAwayFrame(last_stream_id=last_stream, error_code=ErrorCodes.NO_ERROR).serialize())

    def _greet(self, data: bytes) -> bool:
        if not b"PRI".startswith(data[:3]):
            self._transport.write(_WRONG_PROTOCOL)
            self._stop_writing()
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
            self._settle()
            for stream in list(self._unsent):
                self._send_message(stream, self._unsent.pop(stream))
        elif isinstance(event, events.ConnectionTerminated) or (
            isinstance(event, events.PingAckReceived) and self._retiring
        ):
            self._refuse_new_calls()

    def _settle(self) -> None:
        if not (self._settled or self._retiring):
            self._settled = True
            # Spread out, so that senders that connected together do not all reconnect together.
            self._end_timer.set(self._limits.connection_age * random.uniform(0.9, 1), self.retire)
            self._restart_idle_timer()

    def _restart_idle_timer(self) -> None:
        if not self._retiring:
            self._idle_timer.set(self._limits.idle_timeout, self.retire)

    def _begin(self, event: events.RequestReceived) -> None:
        stream = event.stream_id
        if self._last_stream is not None and stream > self._last_stream:
            with suppress(ProtocolError):
                self._h2.reset_stream(stream, ErrorCodes.REFUSED_STREAM)
            return
        self._restart_idle_timer()
        try:
            # A call that its sender has reset is still being spooled, but h2 no longer counts it.
            if self._answering >= _MOST_CALLS:
                raise RefusalError(Reason.UNAVAILABLE, "Too many calls on this connection.")
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in event.headers}
            call = Call(self._intake, headers)
        except Exception as error:
            self._refuse(stream, error)
        else:
            call.upload.on_interrupt = partial(self._interrupt, stream)
            deadline = self._loop.call_later(self._limits.body_timeout.total_seconds(), call.upload.expire)
            self._arriving[stream] = (call, deadline)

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

    def _interrupt(self, stream: int, refusal: RefusalError) -> None:
        self._refuse(stream, refusal)
        self._loop.call_soon(self._flush)

    def _refuse(self, stream: int, error: Exception) -> None:
        self._forget(stream)
        refusal = self._intake.refuse(error)
        with suppress(ProtocolError):
            self._h2.send_headers(stream, refusal_headers(refusal), end_stream=True)
            if not self._h2.streams[stream].closed:
                self._h2.reset_stream(stream, ErrorCodes.NO_ERROR)  # the rest need not be sent
        if refusal.reason is Reason.UNAVAILABLE:
            self.retire()  # on a new connection the retry may reach a collector that has room

    def _forget(self, stream: int) -> None:
        self._unsent.pop(stream, None)
        if stream in self._arriving:
            call, deadline = self._arriving.pop(stream)
            deadline.cancel()
            call.upload.release()

    def _flush(self) -> None:
        self._write()
        self._close_if_done()

    def _write(self, frame: bytes = b"") -> None:
        """Send what h2 has queued, and then `frame`."""
        if (data := self._h2.data_to_send() + frame) and not (self._closed or self._transport.is_closing()):
            self._transport.write(data)
