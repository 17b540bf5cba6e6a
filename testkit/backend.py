"""A real OTLP server on loopback, in both protocols, that records what it gets and fails on demand."""

import gzip
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

Request = trace_service_pb2.ExportTraceServiceRequest
Response = trace_service_pb2.ExportTraceServiceResponse

_GRPC_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}


def spans_of(*requests):
    scopes = (scope for request in requests for each in request.resource_spans for scope in each.scope_spans)
    return [span for scope in scopes for span in scope.spans]


class Backend:
    """`status` maps a request to an HTTP status, which gRPC translates. Errors echo the headers."""

    def __init__(self, protocol, *, tls=None):
        """`tls` is a trustme authority, whose certificate clients must show too."""
        self.protocol = protocol
        self.requests, self.headers = [], {}
        self.attempts = self.rejects = 0
        self.retry_after = None
        self.status = lambda request: 200
        port = self._start_grpc(tls) if protocol == "grpc" else self._start_http(tls)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    @property
    def spans(self):
        return spans_of(*self.requests)

    def _receive(self, request, headers):
        self.attempts += 1
        self.headers = {name.lower(): value for name, value in headers}
        if (status := self.status(request)) == 200:
            self.requests.append(request)
        return status, Response(partial_success={"rejected_spans": self.rejects} if self.rejects else None)

    def _start_grpc(self, tls):
        backend = self

        class Servicer(trace_service_pb2_grpc.TraceServiceServicer):
            def Export(self, request, context):  # noqa: N802
                status, reply = backend._receive(request, context.invocation_metadata())
                if status != 200:
                    too_large = "received message larger than max; " if status == 413 else ""
                    context.abort(_GRPC_CODES[status], f"{too_large}{backend.headers}")
                return reply

        server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Servicer(), server)
        if tls:
            leaf = tls.issue_cert("127.0.0.1")
            pair = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
            credentials = grpc.ssl_server_credentials([pair], tls.cert_pem.bytes(), require_client_auth=True)
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stop = lambda: server.stop(None).wait()
        return port

    def _start_http(self, tls):
        backend = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.headers["content-encoding"] == "gzip":
                    body = gzip.decompress(body)
                if self.path == "/v1/traces":
                    status, reply = backend._receive(Request.FromString(body), self.headers.items())
                else:
                    status, reply = 404, None
                body = reply.SerializeToString() if status == 200 else str(backend.headers).encode()
                self.send_response(status)
                self.send_header("content-length", str(len(body)))
                if backend.retry_after:
                    self.send_header("retry-after", str(backend.retry_after))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.verify_mode = ssl.CERT_REQUIRED
            tls.issue_cert("127.0.0.1").configure_cert(context)
            tls.configure_trust(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port
