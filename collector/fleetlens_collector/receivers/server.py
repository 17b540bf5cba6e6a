"""Both receivers, on one event loop in a thread of their own."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import ExitStack

import uvicorn
import uvloop

from fleetlens_collector.receivers.grpc import GrpcReceiver
from fleetlens_collector.receivers.http import HttpReceiver
from fleetlens_collector.receivers.intake import Intake
from fleetlens_collector.receivers.ports import BACKLOG, listen, tls_context
from fleetlens_core.settings import Settings

_GRACE_SECONDS = 3  # for requests under way at a stop; senders retry the rest
_KEEP_ALIVE_SECONDS = 120  # longer than Go's 90, so that senders close idle connections first


class Receivers:
    """Listening once it is made."""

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
        grpc_server = await asyncio.get_running_loop().create_server(
            grpc.connect, sock=grpc_socket, ssl=self._grpc_tls, backlog=BACKLOG
        )
        http_server = self._http_server()
        serving_http = asyncio.create_task(http_server.serve([http_socket]))
        self._started.set_result(None)
        stop = asyncio.wrap_future(self._stop)
        await asyncio.wait([stop, serving_http], return_when=asyncio.FIRST_COMPLETED)
        self._intake.stopping = http_server.should_exit = True
        grpc_server.close()
        await asyncio.gather(serving_http, grpc.close(_GRACE_SECONDS))
        await self._intake.close()

    def _http_server(self) -> uvicorn.Server:
        config = uvicorn.Config(
            HttpReceiver(self._intake),
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        config.load()
        config.ssl = self._http_tls
        return uvicorn.Server(config)
