import socket
import time
from contextlib import ExitStack
from threading import Thread

import grpc
import pytest
import trustme
from hyperframe.frame import GoAwayFrame, PingFrame

from testkit.server import eventually
from tests.support.requests import rich_request
from tests.support.sockets import (
    H2C,
    Http2,
    chunked,
    connect,
    head,
    read_reply,
    read_to_end,
    stall_until_closed,
)

BODY = rich_request().SerializeToString()
QUICK = {"header_timeout": "300ms", "body_timeout": "300ms", "idle_timeout": "300ms"}
SMALL = {"request_bytes": 10_000, "in_flight_bytes": 40_000}
ANY_STREAM = 2**31 - 1


@pytest.mark.parametrize(
    "offer", [H2C, "Connection: upgrade\r\nUpgrade: websocket\r\n"], ids=["h2c", "other"]
)
def test_a_request_that_offers_an_upgrade_is_stored_however_it_is_cut_up(receivers, offer):
    with connect(receivers.collector.http_port) as connection:
        for start, body in [(head(len(BODY), offer), BODY), (head(None, offer), chunked(BODY))]:
            for cut in (0, 30, len(start), len(start) + 10):
                connection.sendall((start + body)[:cut])
                time.sleep(0.02)
                connection.sendall((start + body)[cut:])
                assert read_reply(connection).status == 200
    assert [record.payload for record in receivers.spooled()] == [BODY] * 8


@pytest.mark.parametrize(
    "request_",
    [
        head(len(BODY) + 1) + BODY,
        head(len(BODY) + 1, H2C) + BODY,
        head(None) + chunked(BODY)[:-5],
        head(None, H2C) + chunked(BODY)[:-5],
        head(None) + b"5\r\n" + BODY + b"\r\n0\r\n\r\n",
        head(None, "Content-Length: 0\r\n") + chunked(BODY),
        head(0).replace(b"Content-Length: 0\r\n", b""),
    ],
    ids=["short", "short-h2c", "unended", "unended-h2c", "long-chunk", "two-lengths", "no-length"],
)
def test_a_body_that_differs_from_its_declared_size_is_never_acknowledged(receivers, request_):
    with connect(receivers.collector.http_port) as connection:
        connection.sendall(request_)
        time.sleep(0.05)
        connection.shutdown(socket.SHUT_WR)
        assert b" 200 " not in read_to_end(connection)
    assert receivers.spooled() == []


def test_endless_headers_are_refused(receivers):
    with connect(receivers.collector.http_port) as connection:
        connection.sendall(b"POST /v1/traces HTTP/1.1\r\nlong: " + b"x" * 1_000_000)
        assert read_reply(connection).status == 400


def test_an_http_connection_that_stalls_or_trickles_is_closed(open_receivers):
    stalls = [
        (b"", b""),
        (b"", b"\r\n"),
        (b"POST /v1/traces HTTP/1.1\r\nslow: ", b"x"),
        (head(10_000), b"x"),
        (head(10_000, path="/refused"), b"x"),
        (head(3, path="/refused"), b"\n"),
        (head(len(BODY)) + BODY, b"\r\n"),
    ]
    stall_until_closed(open_receivers(limits=QUICK).collector.http_port, stalls)


def test_a_grpc_connection_that_is_silent_or_only_pings_is_closed(open_receivers):
    port = open_receivers(limits=QUICK).collector.grpc_port
    stall_until_closed(port, [(b"", b""), (b"PRI * HT", b"")])
    with Http2(port) as client:
        read_to_end(client.socket, PingFrame().serialize())


def test_a_tls_handshake_that_stalls_is_closed_on_both_ports(open_receivers, tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    collector = open_receivers(limits=QUICK, access={"tls": {"cert_file": pem, "key_file": pem}}).collector
    for port in (collector.http_port, collector.grpc_port):
        with connect(port) as connection:
            connection.sendall(b"\x16\x03\x01\x20\x00")
            read_to_end(connection, b"\x01" if port == collector.http_port else b"")


def test_a_call_that_stalls_is_told_to_retry(open_receivers):
    with Http2(open_receivers(limits=QUICK).collector.grpc_port) as client:
        client.send(*client.begin(1, BODY[:20], len(BODY)))
        assert client.status(1) == 14


@pytest.fixture
def slow_after_100_ms(monkeypatch):
    monkeypatch.setattr("fleetlens_collector.receivers.uploads.SLOW_AFTER_SECONDS", 0.1)


@pytest.mark.usefixtures("slow_after_100_ms")
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_uploads_that_stall_near_their_end_are_interrupted_for_other_senders(open_receivers, protocol):
    receivers = open_receivers(limits=SMALL)
    with ExitStack() as stack:
        for _ in range(4):
            if protocol == "http":
                connection = stack.enter_context(connect(receivers.collector.http_port))
                connection.sendall(head(10_000) + bytes(9_990))
            else:
                client = stack.enter_context(Http2(receivers.collector.grpc_port))
                client.send(*client.begin(1, bytes(9_990), 10_000))
        time.sleep(0.2)
        eventually(lambda: receivers.post(BODY).status_code == 200, seconds=5)
        assert receivers.method()(BODY) == b""


@pytest.mark.usefixtures("slow_after_100_ms")
def test_large_uploads_that_trickle_are_interrupted_but_a_small_slow_upload_is_not(open_receivers):
    receivers = open_receivers(limits=SMALL)
    with ExitStack() as stack:
        honest, *tricklers = (stack.enter_context(connect(receivers.collector.http_port)) for _ in range(5))
        honest.sendall(head(len(BODY)) + BODY[:100])
        for connection in tricklers:
            connection.sendall(head(10_000) + bytes(9_900))
        for at in range(100, 115):
            time.sleep(0.02)
            for connection in tricklers:
                connection.sendall(b"\0")
            honest.sendall(BODY[at : at + 1])
        assert receivers.post(BODY).status_code == 200
        honest.sendall(BODY[115:])
        assert read_reply(honest).status == 200
    assert [record.payload for record in receivers.spooled()] == [BODY, BODY]


def test_bytes_that_are_only_declared_take_no_room(open_receivers):
    receivers = open_receivers(limits=SMALL)
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(connect(receivers.collector.http_port)).sendall(head(10_000) + b"x")
        assert receivers.post(BODY).status_code == 200


def test_a_full_collector_answers_and_then_closes_the_connection(open_receivers):
    receivers = open_receivers(spool={"max_bytes": len(BODY) + 100})
    assert receivers.post(BODY).status_code == 200
    with connect(receivers.collector.http_port) as connection:
        connection.sendall(head(len(BODY)) + BODY)
        assert read_to_end(connection).startswith(b"HTTP/1.1 503")
    with Http2(receivers.collector.grpc_port) as client:
        client.send(*client.begin(1, BODY), client.end(1))
        client.read()
        assert (client.statuses, client.goaways) == ({1: 14}, [(ANY_STREAM, 0), (1, 0)])


def test_a_sender_that_is_refused_in_mid_upload_still_gets_the_reply(open_receivers):
    receivers = open_receivers(limits={"request_bytes": 20_000_000, "in_flight_bytes": 20_000_000})
    with connect(receivers.collector.http_port) as connection:
        connection.sendall(head(30_000_000, "Connection: close\r\n") + bytes(30_000_000))
        assert read_reply(connection).status == 413


def test_an_old_http_connection_is_closed_after_a_reply(open_receivers):
    receivers = open_receivers(limits={"connection_age": "1s"})
    reply = eventually(
        lambda: (reply := receivers.post(BODY)).headers.get("connection") and reply, seconds=20, every=0.05
    )
    assert (reply.status_code, reply.headers["connection"]) == (200, "close")


def test_an_old_grpc_connection_answers_the_calls_that_crossed_its_goaway(open_receivers):
    receivers = open_receivers(limits={"connection_age": "300ms"})
    with Http2(receivers.collector.grpc_port) as client:
        client.send(*client.begin(1, BODY[:20], len(BODY)))
        client.read(lambda: client.goaways)
        client.send(*client.begin(3, BODY), client.end(3))
        client.read(lambda: len(client.goaways) == 2)
        client.send(*client.begin(5, BODY), client.end(5), client.end(1, BODY[20:]))
        client.read()
        assert (client.statuses, client.goaways) == ({1: 0, 3: 0}, [(ANY_STREAM, 0), (3, 0)])
    assert len(receivers.spooled()) == 2


def test_a_real_client_loses_no_call_while_its_connections_are_drained(open_receivers):
    receivers = open_receivers(limits={"connection_age": "50ms"})
    export = receivers.method()
    for _ in range(15):
        calls = [export.future(BODY, timeout=30) for _ in range(10)]
        assert {call.code() for call in calls} == {grpc.StatusCode.OK}
        time.sleep(0.01)
    assert len(receivers.spooled()) == 150


@pytest.mark.parametrize("ended_first", [True, False])
def test_a_call_in_flight_is_answered_after_the_senders_goaway(receivers, ended_first):
    with Http2(receivers.collector.grpc_port) as client:
        last = [client.end(1), GoAwayFrame()]
        client.send(*client.begin(1, BODY), *(last if ended_first else reversed(last)))
        client.read()
        assert client.statuses == {1: 0}
    assert len(receivers.spooled()) == 1


def test_a_stop_lets_a_call_that_is_arriving_finish(receivers):
    with Http2(receivers.collector.grpc_port) as client:
        client.send(*client.begin(1, BODY[:20], len(BODY)), *client.begin(3, BODY), client.end(3))
        assert client.status(3) == 0
        (stopping := Thread(target=receivers.collector.stop)).start()
        client.read(lambda: client.goaways)
        client.send(client.end(1, BODY[20:]))
        assert client.status(1) == 0
    stopping.join()


def test_a_connection_that_is_opened_in_advance_is_served(open_receivers):
    with connect(open_receivers(limits={"header_timeout": "300ms"}).collector.http_port) as connection:
        time.sleep(0.5)
        connection.sendall(head(len(BODY)) + BODY)
        assert read_reply(connection).status == 200
