"""Sends requests on a schedule or at full speed, and retries refusals as an exporter does."""

import gzip
import http.client
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

import grpc

_CONNECTIONS = 8
_RETRY_SECONDS = 1
_MOST_TRIES = 120
_EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"


@dataclass(frozen=True)
class Wire:
    grpc: bool = False
    gzip: bool = False

    def __str__(self):
        return ("gRPC" if self.grpc else "HTTP") + (", gzip" if self.gzip else "")


@dataclass
class Sent:
    spans: int = 0
    bytes: int = 0
    """Bytes acknowledged, before compression."""
    refusals: int = 0
    waits: list[float] = field(default_factory=list)
    """Seconds from when each request was due until its acknowledgement."""
    planted: dict[tuple[str, int], int] = field(default_factory=dict)
    """When each span in `Request.planted` was due to be sent, in nanoseconds."""


class _Http:
    def __init__(self, address, compress):
        self._connection = http.client.HTTPConnection(address, timeout=120)
        self._compress = compress
        self._headers = {"Content-Type": "application/x-protobuf"}
        self._headers |= {"Content-Encoding": "gzip"} if compress else {}
        self.close = self._connection.close

    def export(self, body):
        body = gzip.compress(body, 1) if self._compress else body
        self._connection.request("POST", "/v1/traces", body, self._headers)
        with self._connection.getresponse() as reply:
            answer = reply.read()
        assert reply.status in (200, 503), (reply.status, answer)
        return reply.status == 200


class _Grpc:
    def __init__(self, address, compress):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        channel = grpc.insecure_channel(address, options, grpc.Compression.Gzip if compress else None)
        self._export, self.close = channel.unary_unary(_EXPORT), channel.close

    def export(self, body):
        try:
            self._export(body, timeout=120)
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.UNAVAILABLE:
                raise
            return False
        return True


def send(receiver, requests, wire, spans_per_second=None):
    """`receiver` has `grpc_url` and `http_url`. Without a rate, requests are sent at full speed."""
    address = (receiver.grpc_url if wire.grpc else receiver.http_url).removeprefix("http://")
    sent, lock, requests = Sent(), threading.Lock(), iter(requests)
    began, taken = time.time(), 0

    def connection():
        nonlocal taken
        with closing((_Grpc if wire.grpc else _Http)(address, wire.gzip)) as client:
            while True:
                with lock:
                    if (request := next(requests, None)) is None:
                        return
                    due = began + taken / spans_per_second if spans_per_second else time.time()
                    taken += request.spans
                time.sleep(max(0, due - time.time()))
                refusals = _deliver(client, request.body)
                with lock:
                    sent.waits.append(time.time() - due)
                    sent.spans += request.spans
                    sent.bytes += len(request.body)
                    sent.refusals += refusals
                    sent.planted.update(dict.fromkeys(request.planted, int(due * 1e9)))

    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        for each in [pool.submit(connection) for _ in range(_CONNECTIONS)]:
            each.result()
    return sent


def _deliver(client, body):
    for refusals in range(_MOST_TRIES):
        if client.export(body):
            return refusals
        time.sleep(_RETRY_SECONDS)
    raise TimeoutError(f"A request was refused {_MOST_TRIES} times.")
