"""Serves the API and the web pages on their port, in a separate thread."""

import socket
import threading

import uvloop
from fastapi import FastAPI

from fleetlens_collector.receivers.http_server import HttpServer
from fleetlens_core.settings import Settings


class ApiPort:
    """The constructor starts the server's thread, and `stop` waits for it to end."""

    def __init__(self, settings: Settings, app: FastAPI, listener: socket.socket) -> None:
        self._server = HttpServer(app, settings.limits, proxy_headers=True)
        self._thread = threading.Thread(target=self._run, args=(listener,), name="api", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._server.stop()
        self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        uvloop.run(self._server.serve(listener))
