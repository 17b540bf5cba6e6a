"""Runs `Receiving` in a child process, so that an acknowledgement never waits for the interpreter lock.

Reading, checking and syncing one large request takes that lock dozens of times. In the main process it would
each time wait for the loader or the tracker.

The child owns the ports and the spool. The parent reads the spool's files itself, and asks the child only
which file is next. What was acknowledged is on disk, so either may be killed at any time: the child ends with
its parent, and the parent replaces a child that has died.

This module must not import Polars, Arrow or the store, which would triple the child's memory.
"""

import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Container
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

from prometheus_client import REGISTRY, Metric

from fleetlens_collector.receiving import SPOOL_FOLDER, Ports, Receiving
from fleetlens_collector.spool.set_aside import FOLDER, SetAside
from fleetlens_core import metrics
from fleetlens_core.clock import WallClock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings

_LOG = logging.getLogger(__name__)
_RETRY_SECONDS = 1
_THREAD_SWITCH_SECONDS = 0.001  # the child parses large requests in other threads than the sockets'


class ReceivingProcess:
    """Has the methods of `Receiving`, and any thread may call them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._child: _Child | None = None
        self._is_open = self._listens = False
        self.spool = _ChildsSpool(self, settings.data_dir / SPOOL_FOLDER)

    def start(self) -> Ports:
        self._listens = True
        self._child, ports = self._start_child()
        # A replacement must listen on the same ports, even if the settings asked for any free ones.
        bound = {"otlp_grpc_port": ports.grpc, "otlp_http_port": ports.http}
        self._settings, self._is_open = self._settings.model_copy(update=bound), True
        metrics.CHILD_METRICS.append(self._metrics)
        threading.Thread(target=self._watch, name="otlp-watch", daemon=True).start()
        return cast(Ports, ports)

    def ready(self) -> bool:
        try:
            return bool(self.call("ready"))
        except FleetlensError:
            return False

    def spool_bytes(self) -> tuple[int, int]:
        return cast(tuple[int, int], self.call("spool_bytes"))

    def stop(self) -> None:
        self._listens = False
        with suppress(FleetlensError):  # without a child, nothing listens
            self.call("stop")

    def close(self) -> None:
        self.stop()
        with self._lock:
            if self._is_open:
                metrics.CHILD_METRICS.remove(self._metrics)
            self._is_open = False
            self._end_child()

    def call(self, name: str, *arguments: object) -> Any:
        """Call a method of the child's `Receiving`, or read an attribute. It must be safe to do twice."""
        with self._lock:
            if not self._is_open:
                raise FleetlensError("The receiving process is not running.")
            if self._child:
                with suppress(_ChildDiedError):
                    return self._child.call(name, *arguments)
                _LOG.error("The receiving process %s. Starting another.", self._end_child())
            self._child, _ = self._start_child()
            return self._child.call(name, *arguments)

    def _start_child(self) -> tuple["_Child", Any]:
        child = _Child(self._settings)
        try:
            return child, child.call("start" if self._listens else "spool.open")
        except BaseException:
            child.end()
            raise

    def _end_child(self) -> str:
        child, self._child = self._child, None
        return child.end() if child else ""

    def _watch(self) -> None:
        """Replace a dead child at once. The spool job would too, but it may be waiting for ClickHouse."""
        reported = ""
        while self._is_open:
            if child := self._child:
                child.log_until_it_ends()
            try:
                self.call("ready")
            except FleetlensError as error:
                if self._is_open and reported != (reported := str(error)):
                    _LOG.error("Spans cannot be received. %s", error)
                time.sleep(_RETRY_SECONDS)

    def _metrics(self) -> list[Metric]:
        try:
            return cast(list[Metric], self.call("metrics"))
        except FleetlensError:
            return []


class _ChildsSpool:
    """What the spool job needs of the child's `Spool`."""

    def __init__(self, process: ReceivingProcess, directory: Path) -> None:
        self._call = process.call
        self.set_aside = SetAside(directory / FOLDER)

    def next_segment(self, skip: Container[Path] = ()) -> Path | None:
        return cast(Path | None, self._call("spool.next_segment", skip))

    @property
    def has_sealed(self) -> bool:
        return bool(self._call("spool.has_sealed"))

    def release(self, path: Path) -> None:
        self._call("spool.release", path)

    def oldest_age(self) -> int:
        return int(self._call("spool.oldest_age"))


class _ChildDiedError(FleetlensError):
    pass


class _Child:
    """One child process, with a connection for calls and another for its log records."""

    def __init__(self, settings: Settings) -> None:
        (self._calls, its_calls), (self._logs, its_logs) = Pipe(), Pipe()
        with its_calls, its_logs:
            descriptors = its_calls.fileno(), its_logs.fileno()
            command = [sys.executable, "-P", "-m", __name__, *map(str, descriptors)]
            try:
                # In its own session, the child does not get the terminal's Ctrl-C.
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True
                )
            except OSError as error:
                raise FleetlensError(f"Cannot start the receiving process: {error.strerror}.") from error
        with suppress(OSError):  # the first call reports it
            self._calls.send(settings)

    def call(self, name: str, *arguments: object) -> Any:
        try:
            self._calls.send((name, arguments))
            result = self._calls.recv()
        except (EOFError, OSError):
            raise _ChildDiedError("The receiving process has died.") from None
        if isinstance(result, Exception):
            raise result
        return result

    def log_until_it_ends(self) -> None:
        with suppress(EOFError, OSError), self._logs:
            while True:
                record: logging.LogRecord = self._logs.recv()
                if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                    logger.handle(record)

    def end(self) -> str:
        """Kill the child if it still runs, and return how it ended."""
        self._process.kill()
        code = self._process.wait()
        self._calls.close()
        return f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"


class _ChildsReceiving(Receiving):
    def metrics(self) -> list[Metric]:
        return list(REGISTRY.collect())


class _ToParent(QueueHandler):
    def __init__(self, logs: Connection) -> None:
        super().__init__(cast(Any, None))
        self._logs = logs

    def enqueue(self, record: logging.LogRecord) -> None:
        self._logs.send(record)


def _exit_with_parent(logs: Connection) -> None:
    """The parent sends nothing here, so this wakes only when it has gone, even during a call."""
    logs.poll(None)
    os._exit(0)


def _run_child(calls: Connection, logs: Connection) -> None:
    # A service manager may signal every process. The parent then decides when to stop receiving.
    for stopping in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(stopping, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(logs,), daemon=True).start()
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_ToParent(logs)])
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    gc.freeze()
    receiving = _ChildsReceiving(calls.recv(), WallClock())
    while True:
        name, arguments = calls.recv()
        try:
            found = attrgetter(name)(receiving)
            result = found(*arguments) if callable(found) else found
        except Exception as error:
            result = error
        calls.send(result)


if __name__ == "__main__":
    with suppress(EOFError, OSError):
        _run_child(*(Connection(int(descriptor)) for descriptor in sys.argv[1:]))
    os._exit(0)
