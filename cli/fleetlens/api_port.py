"""Serves the pages and the API on their port, in a thread of their own."""

import socket
import threading

import uvicorn
from fastapi import FastAPI

from fleetlens_core.settings import Settings


class ApiPort:
    """Serving once it is made."""

    def __init__(self, settings: Settings, app: FastAPI, listener: socket.socket) -> None:
        self._server = uvicorn.Server(
            uvicorn.Config(
                app,
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_graceful_shutdown=3,
            )
        )
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="api", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._server.should_exit = True
        self._thread.join()
