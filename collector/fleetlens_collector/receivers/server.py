"""Runs the gRPC and HTTP receivers on one event loop, in a separate thread."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import ExitStack

import uvloop

from fleetlens_collector.receivers.grpc import GrpcReceiver
from fleetlens_collector.receivers.http import HttpReceiver
from fleetlens_collector.receivers.http_server import GRACE_SECONDS, HttpServer
from fleetlens_collector.receivers.intake import Intake
from fleetlens_collector.receivers.sockets import listen, start_serving, tls_context
from fleetlens_core.settings import Settings


class Receivers:
    """Both ports are listening when the constructor returns."""

    def __init__(self, settings: Settings, intake: Intake) -> None:
        self._intake = intake
        self._grpc_tls = tls_context(settings.access.tls, "h2")
        self._http_tls = tls_context(settings.access.tls, "http/1.1")
        self._started: Future[None] = Future()
        self._stop: Future[None] = Future()
        with ExitStack() as on_failure:
            grpc = listen(settings.host, settings.otlp_grpc_port, "OTLP/gRPC", "--otlp-grpc-port")
            on_failure.enter_context(grpc)
            http = listen(settings.host, settings.otlp_http_port, "OTLP/HTTP", "--otlp-http-port")
            on_failure.enter_context(http)
            self.grpc_port: int = grpc.getsockname()[1]
            self.http_port: int = http.getsockname()[1]
            self._thread = threading.Thread(target=self._run, args=(grpc, http), name="otlp", daemon=True)
            self._thread.start()
            self._started.result()
            on_failure.pop_all()

    @property
    def receiving(self) -> bool:
        return self._thread.is_alive() and not self._stop.done()

    def stop(self) -> None:
        """Stop listening, give open requests a short time to finish, and wait for the thread to end."""
        if not self._stop.done():
            self._stop.set_result(None)
        self._thread.join()

    def _run(self, grpc: socket.socket, http: socket.socket) -> None:
        try:
            uvloop.run(self._serve(grpc, http))
        except BaseException as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _serve(self, grpc_socket: socket.socket, http_socket: socket.socket) -> None:
        grpc = GrpcReceiver(self._intake)
        limits = self._intake.limits
        grpc_server = await start_serving(grpc.connect, grpc_socket, self._grpc_tls, limits)
        http = HttpServer(HttpReceiver(self._intake), limits, proxy_headers=False)
        serving_http = asyncio.create_task(http.serve(http_socket, self._http_tls))
        self._started.set_result(None)
        stop = asyncio.wrap_future(self._stop)
        await asyncio.wait([stop, serving_http], return_when=asyncio.FIRST_COMPLETED)
        self._intake.stopping = True
        http.stop()
        grpc_server.close()
        await asyncio.gather(serving_http, grpc.close(GRACE_SECONDS))
        await self._intake.close()
