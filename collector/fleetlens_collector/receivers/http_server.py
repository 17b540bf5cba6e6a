"""The HTTP/1.1 server for the OTLP and API ports: uvicorn, with two problems fixed.

- uvicorn has no timeouts for reading the headers, reading the body or writing the reply.
- Its httptools protocol drops the body of a request that offers an upgrade, such as to HTTP/2. Its h11
  protocol keeps the body, but is much slower.

The fixes extend the httptools protocol. That class is not a public interface, so pyproject.toml pins uvicorn
to one minor version.
"""

import asyncio
import math
import socket
import ssl
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fleetlens_collector.receivers.sockets import Timer, start_serving, stop_writing
from fleetlens_core.settings.intake import LimitSettings

GRACE_SECONDS = 3  # how long a stop waits for open requests; senders retry the unfinished ones
_MAX_HEADER_BYTES = 2**17
_MAX_PIPELINED_REQUESTS = 1000
# Extra time after the body timeout, for the application to reply before the connection closes.
_TIME_TO_REFUSE = timedelta(seconds=1)


class HttpServer:
    def __init__(self, app: Callable[..., Any], limits: LimitSettings, *, proxy_headers: bool) -> None:
        self._limits = limits
        self._server = uvicorn.Server(
            uvicorn.Config(
                app,
                interface="asgi3",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=proxy_headers,
                server_header=False,
                timeout_keep_alive=math.ceil(limits.idle_timeout.total_seconds()),
                limit_connection_max_age=math.ceil(limits.connection_age.total_seconds()),
                timeout_graceful_shutdown=GRACE_SECONDS,
            )
        )

    async def serve(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        """Serve requests until `stop` is called."""
        server, limits = self._server, self._limits
        # uvicorn has no timeout for the TLS handshake, so we accept the connections ourselves.
        listening = await start_serving(lambda: _Connection(server, limits), listener, tls, limits)
        serving = asyncio.create_task(server.serve(sockets=[]))
        while not (server.should_exit or serving.done()):
            await asyncio.wait([serving], timeout=0.1)
        listening.close()
        await serving

    def stop(self) -> None:
        """Ask `serve` to return. This may be called from any thread."""
        self._server.should_exit = True


class _Transport:
    """Wraps the transport for uvicorn, so that its calls to `close` go to `_Connection._close`."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self.real = transport
        self.write = transport.write
        self.close = close
        self.closing = False

    def is_closing(self) -> bool:
        return self.closing or self.real.is_closing()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


class _Connection(HttpToolsProtocol):
    def __init__(self, server: uvicorn.Server, limits: LimitSettings) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self._limits = limits
        self._read_timer, self._write_timer = Timer(), Timer()
        self._in_request = False
        # Bytes received since the last complete headers or piece of body, so trailers count too.
        self._header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._socket = _Transport(transport, self._close)
        super().connection_made(cast(asyncio.Transport, self._socket))
        # Use the longer idle timeout here: pools and load balancers open connections in advance.
        self._read_timer.set(self._limits.idle_timeout, self._close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._socket.closing = True
        super().connection_lost(exc)
        self._read_timer.clear()
        self._write_timer.clear()

    def data_received(self, data: bytes) -> None:
        if self._socket.closing:
            return
        self._unset_keepalive_if_required()
        if len(self.pipeline) > _MAX_PIPELINED_REQUESTS:
            self._socket.real.abort()
            return
        self._header_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("This is not a valid HTTP/1.1 request.")
        else:
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.send_400_response("The headers are too large.")

    def _parse(self, data: bytes) -> None:
        """Parse the data. To decline an upgrade, parse the request again without its Upgrade header.

        RFC 9110 allows a server to ignore the offer.
        """
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                method, version = self.parser.get_method(), self.parser.get_http_version().encode()
                headers = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                if len(headers) == len(self.headers):
                    raise httptools.HttpParserError("CONNECT is not served") from None
                start = b"%s %s HTTP/%s" % (method, self.url, version)
                data = b"\r\n".join([start, *headers, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_request = True
        self._read_timer.set(self._limits.header_timeout, self._close)

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._header_bytes = 0
            self._read_timer.set(self._limits.body_timeout + _TIME_TO_REFUSE, self._close)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self._in_request = False
            self._read_timer.clear()
            self._start_idle_timer_if_idle()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # Use our idle timer, because any byte would cancel uvicorn's timer permanently.
        self._unset_keepalive_if_required()
        self._start_idle_timer_if_idle()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer.set(self._limits.body_timeout, self._socket.real.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_timer.clear()

    def shutdown(self) -> None:
        super().shutdown()
        if self._socket.closing:
            self._socket.real.close()

    def _start_idle_timer_if_idle(self) -> None:
        if not (self._in_request or self._socket.closing) and self.cycle.response_complete:
            self._read_timer.set(self._limits.idle_timeout, self._close)

    def _close(self) -> None:
        """Close the connection without losing the reply, and abort it if the peer takes too long."""
        if self._socket.closing:
            return
        self._socket.closing = True
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        if self._in_request:
            stop_writing(self._socket.real)
            self._read_timer.set(self._limits.header_timeout, self._socket.real.abort)
        else:
            self._socket.real.close()  # this waits until the peer has read the reply
            self._read_timer.set(self._limits.body_timeout, self._socket.real.abort)
        self._socket.write = lambda data: None
