import socket
import threading
import time
from contextlib import closing, contextmanager, suppress

import pytest

from fleetlens_analytics.sampling.forwarding.transport import ExportError, connect
from fleetlens_core.settings.sampling import ForwardingDestination


@contextmanager
def trickling(start):
    """Yield a transport whose server sends `start`, and then a byte at a time for five seconds.

    Also yield an event that is set if the transport waited for the last byte.
    """
    finished = threading.Event()

    def answer():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(start)
            for _ in range(100):
                time.sleep(0.05)
                connection.sendall(b"x")
            finished.set()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=answer, daemon=True)).start()
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        destination = ForwardingDestination(name="slow", endpoint=endpoint, protocol="http", timeout="1s")
        with closing(connect(destination, {})) as transport:
            yield transport, finished
        thread.join()


def test_headers_that_trickle_in_do_not_escape_the_timeout():
    with trickling(b"HTTP/1.1 200 OK\r\nslow: ") as (transport, finished):
        with pytest.raises(ExportError):
            transport.export(b"")
        assert not finished.is_set()


def test_a_success_whose_body_trickles_in_counts_as_a_success():
    with trickling(b"HTTP/1.1 200 OK\r\ncontent-length: 1000\r\n\r\n") as (transport, finished):
        assert transport.export(b"") == 0
        assert not finished.is_set()
