"""Clients that write raw HTTP/1.1 and HTTP/2, for requests that no library would send."""

import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPResponse

from hpack import Decoder, Encoder
from hyperframe.frame import DataFrame, Frame, GoAwayFrame, HeadersFrame, PingFrame, SettingsFrame

TIMEOUT_SECONDS = 20  # generous, because it only has to stop a test that hangs
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=TIMEOUT_SECONDS)


def head(size, more="", path="/v1/traces", kind="application/x-protobuf"):
    """Return the headers of a POST. If `size` is None, they announce a chunked body."""
    length = "Transfer-Encoding: chunked" if size is None else f"Content-Length: {size}"
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\n{length}\r\n{more}\r\n".encode()
    )


def chunked(body):
    return b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)


def read_reply(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    reply.body = reply.read()
    return reply


def read_to_end(connection, trickle=b""):
    """Return all that arrives until the server closes. Meanwhile send `trickle` twenty times a second."""
    received, deadline = b"", time.monotonic() + TIMEOUT_SECONDS
    with suppress(ConnectionError):
        while True:
            assert time.monotonic() < deadline, "the server left the connection open"
            if not select.select([connection], [], [], 0.05)[0]:
                connection.send(trickle)
            elif data := connection.recv(65536):
                received += data
            else:
                break
    return received


def stall_until_closed(port, stalls):
    """Open one connection for each `(start, trickle)`, all at once. Return what the server sent on each."""

    def stall(start, trickle):
        with connect(port) as connection:
            connection.sendall(start)
            return read_to_end(connection, trickle)

    with ThreadPoolExecutor(len(stalls)) as threads:
        return list(threads.map(stall, *zip(*stalls, strict=True)))


class Http2:
    """A gRPC client that works with raw frames, because h2's client cannot continue after a GOAWAY."""

    def __init__(self, port):
        self.socket = connect(port)
        self.statuses = {}  # the gRPC status by stream
        self.goaways = []
        self._file = self.socket.makefile("rb")
        self._encoder, self._decoder = Encoder(), Decoder()
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + SettingsFrame().serialize())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()

    def send(self, *frames):
        self.socket.sendall(b"".join(frame.serialize() for frame in frames))

    def begin(self, stream, message, declared_size=None):
        """Return the frames of a call, without the frame that ends it."""
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":authority": "localhost",
            ":path": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
            "content-type": "application/grpc",
        }
        return [
            HeadersFrame(stream, self._encoder.encode(headers), flags=["END_HEADERS"]),
            DataFrame(stream, (declared_size or len(message)).to_bytes(5) + message),
        ]

    def end(self, stream, rest=b""):
        return DataFrame(stream, rest, flags=["END_STREAM"])

    def read(self, until=lambda: False, *, answer_pings=True):
        """Read until the condition holds, or the server closes."""
        while not until() and (start := self._file.read(9)):
            frame, length = Frame.parse_frame_header(memoryview(start))
            frame.parse_body(memoryview(self._file.read(length)))
            if isinstance(frame, HeadersFrame):
                if status := dict(self._decoder.decode(frame.data)).get("grpc-status"):
                    self.statuses[frame.stream_id] = int(status)
            elif isinstance(frame, GoAwayFrame):
                self.goaways.append((frame.last_stream_id, frame.error_code))
            elif isinstance(frame, PingFrame) and answer_pings:
                self.send(PingFrame(opaque_data=frame.opaque_data, flags=["ACK"]))

    def status(self, stream):
        self.read(lambda: stream in self.statuses)
        return self.statuses.get(stream)
