import json
import socket
import threading
from contextlib import ExitStack

import pytest
from fastapi.responses import StreamingResponse

from fleetlens.runtime.api_port import ApiPort
from testkit.api import api_client
from tests.support.sockets import (
    H2C,
    TIMEOUT_SECONDS,
    chunked,
    connect,
    head,
    read_reply,
    read_to_end,
    stall_until_closed,
)

SCORES = {"path": "/api/v1/scores", "kind": "application/json"}
QUICK = {"header_timeout": "300ms", "body_timeout": "300ms", "idle_timeout": "300ms"}


@pytest.fixture
def open_port(open_store):
    with ExitStack() as stack:

        def open_port(**values):
            settings, store = open_store(**values)
            app = api_client(settings, store).app
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            port = listener.getsockname()[1]
            stack.callback(ApiPort(settings, app, listener).stop)
            return port, app, store

        yield open_port


def test_scores_are_stored_when_the_request_offers_an_upgrade(open_port):
    port, _, store = open_port()
    first, second = (
        json.dumps([{"trace_id": id * 16, "name": "q", "value": 1}]).encode() for id in ("ab", "cd")
    )
    with connect(port) as connection:
        for request in (head(len(first), H2C, **SCORES) + first, head(None, H2C, **SCORES) + chunked(second)):
            connection.sendall(request)
            reply = read_reply(connection)
            assert reply.status < 300, reply.body
    assert store.scalar("SELECT count() FROM scores") == 2


def test_a_connection_that_stalls_or_trickles_is_closed(open_port, caplog):
    port, *_ = open_port(limits=QUICK)
    stalls = [(b"", b""), (b"GET / HTTP/1.1\r\nslow: ", b"x"), (head(9999, **SCORES), b" ")]
    assert stall_until_closed(port, stalls) == [b""] * 3
    assert [record.getMessage() for record in caplog.records if record.exc_info] == []


def test_a_reply_that_is_never_read_is_dropped(open_port):
    port, app, _ = open_port(limits=QUICK)
    ended = threading.Event()

    async def download(scope, receive, send):
        await StreamingResponse(bytes(2**20) for _ in range(200))(scope, receive, send)
        ended.set()

    app.mount("/download", download)
    with connect(port) as connection:
        connection.sendall(b"GET /download/ HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert ended.wait(TIMEOUT_SECONDS)
        assert len(read_to_end(connection)) < 100 * 2**20
