"""A trial: loading records in a child process, to find out whether they crash the process.

A crash of Fleetlens itself proves nothing, because anything may have killed it. Records are blamed only if a
child first loads a harmless span and then dies on the records, twice in a row, while its parent lives. The
child never uses the real store, so a ClickHouse outage cannot look like a crash.
"""

import logging
import os
import pickle
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fleetlens_collector.loader import Loader
from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import WallClock
from fleetlens_core.conventions.genai import OPERATION_NAME
from fleetlens_core.queries.batches import truncate_loaded_tables
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import new_batch_id
from fleetlens_core.store.migrations import migrate

_LOG = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.01
_STOP_EXIT_CODES = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
_CGROUP = Path("/sys/fs/cgroup")
_MAX_SHARE_OF_MEMORY_LIMIT = 0.9


class TrialProcess:
    """Runs trials in one child process, which is reused until it dies or `close` is called."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings.model_copy(update={"data_dir": settings.data_dir / "spool-trial"})
        self._child: subprocess.Popen[bytes] | None = None

    def find_crash(self, records: list[Record]) -> str | None:
        """Load the records in the child, and return how it died, such as "exited with 1".

        Return None if the child survived, or if it cannot even load a harmless span.
        """
        if self._child is None and (failure := self._start()):
            _LOG.warning("Loading a batch without a trial, because the trial process %s.", failure)
            return None
        return self._send(records)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()
            with suppress(OSError):
                child.communicate()
        shutil.rmtree(self._settings.data_dir, ignore_errors=True)

    def _start(self) -> str | None:
        """Start a child and test it with a harmless span. Return what went wrong, or None."""
        self.close()
        try:
            command = [sys.executable, "-P", "-m", __name__]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        except OSError as error:
            return f"could not start: {error.strerror}"
        return self._send(self._settings) or self._send([_harmless_record()])

    def _send(self, message: object) -> str | None:
        """Send the settings or some records to the child. Return None if it replies, or else how it died."""
        child = self._child
        if child is None or child.stdin is None or child.stdout is None:
            raise InterruptedError("The trial was stopped.")
        with suppress(BrokenPipeError):
            pickle.dump(message, child.stdin)
            child.stdin.flush()
        crash = _wait_for_reply(child.stdout.fileno())
        if crash is None and os.read(child.stdout.fileno(), 1):
            return None
        code = 0 if crash else child.wait()
        stopped = code in _STOP_EXIT_CODES or self._child is not child
        self.close()
        if stopped:
            raise InterruptedError("The trial was stopped.")
        return crash or (f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}")


def _wait_for_reply(descriptor: int) -> str | None:
    """Wait until the pipe is readable and return None, or return why the child must be killed."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    for _ in range(int(_TIMEOUT_SECONDS / _POLL_SECONDS)):
        if poller.poll(_POLL_SECONDS * 1000):
            return None
        if near_memory_limit(_CGROUP):
            return "came close to the container's memory limit"
    return f"did not finish in {_TIMEOUT_SECONDS} s"


def near_memory_limit(cgroup: Path) -> bool:
    """Return True if the container has nearly used up its memory.

    At the limit, Kubernetes kills every process in the container, so the child must be stopped before that.
    """
    try:
        limit = int((cgroup / "memory.max").read_text())
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return int(usage["anon"]) > _MAX_SHARE_OF_MEMORY_LIMIT * limit
    except (OSError, ValueError, KeyError):  # no limit, or not cgroup v2
        return False


def _harmless_record() -> Record:
    request = ExportTraceServiceRequest()
    span = request.resource_spans.add().scope_spans.add().spans.add(trace_id=b"t" * 16, span_id=b"s" * 8)
    span.attributes.add(key=OPERATION_NAME).value.string_value = "chat"
    return Record(
        signal=Signal.TRACES, payload=request.SerializeToString(), items=1, received_at=time.time_ns()
    )


def _run_child() -> None:
    """Reply with one byte to each message, until the parent closes the pipe or dies."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Disable core dumps, because the search for bad spans causes many crashes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # if memory runs out, Linux should kill the child and not its parent
        Path("/proc/self/oom_score_adj").write_text("1000")
    replies = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's output must not be taken for a reply
    settings: Settings = pickle.load(sys.stdin.buffer)
    store = Store(settings, WallClock())
    loader = Loader(settings, store)
    if store.embedded:  # the engine can also crash the process, so load into an empty one
        settings.data_dir.mkdir(mode=0o700, exist_ok=True)
        migrate(store, settings)
    for fatal in _CRASH_SIGNALS:  # the engine's own handlers would delay the exit by half a minute
        signal.signal(fatal, signal.SIG_DFL)
    while True:
        os.write(replies, b".")
        records = pickle.load(sys.stdin.buffer)
        with suppress(BaseException):  # not a crash: the parent will get the same error and handle it
            if store.embedded:
                loader.load(new_batch_id(store.clock.now()), records)
                truncate_loaded_tables(store)
            else:
                loader.prepare(records)


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        _run_child()
