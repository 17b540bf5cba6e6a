import socket
import threading
from contextlib import suppress

import httpx

from fleetlens_analytics.alerts.http_client import HttpClient
from tests.support.incidents import OnCall, deliver, outbox


def test_a_reply_that_trickles_in_does_not_escape_the_timeout(open_store):
    def trickle():
        with listener.accept()[0] as connection, suppress(OSError):
            for byte in b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nx-padding: " + b"." * 50 + b"\r\n\r\n":
                connection.sendall(bytes([byte]))
                done.wait(0.1)

    done = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        desk = OnCall(open_store, {"type": "webhook", "url": url, "timeout": "500ms"})
        desk.find()
        deliver(desk.notifier)
        done.set()

    assert [each.state for each in outbox(desk.store)] == ["pending"]
    assert desk.store.rows("SELECT error FROM delivery_attempts") == [("no reply within 0.5 s",)]


def test_a_name_lookup_that_hangs_does_not_escape_the_timeout(monkeypatch):
    def look_up(*_):
        returned.wait(20)
        looked_up.set()
        raise socket.gaierror

    returned, looked_up = threading.Event(), threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    reply = HttpClient().request("GET", httpx.URL("http://localhost:1"), b"", {}, 0.2, 0)
    waited = looked_up.is_set()
    returned.set()

    assert (reply.error, waited) == ("no reply within 0.2 s", False)
