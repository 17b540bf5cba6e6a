"""Runs a job on the wall clock, in a thread of its own."""

import logging
import sys
import threading
import time
import traceback

from prometheus_client import Counter, Gauge

from fleetlens_core.errors import FleetlensError
from fleetlens_core.jobs import Job

_LOG = logging.getLogger(__name__)
_FAILURES = Counter("fleetlens_job_failures", "Ticks that raised an error.", ["stage"])
_SUCCEEDED = Gauge("fleetlens_job_success_timestamp_seconds", "When a tick last went well.", ["stage"])
_CPU = Counter("fleetlens_job_cpu_seconds", "CPU time in each job's own thread.", ["stage"])
_LONGEST_PAUSE = 10.0
_SWAMPED_AFTER = 10.0
_REST_PER_WORK, _LONGEST_REST = 20, 4.0
_SECONDS_BETWEEN_LOGS = 60.0


class Runner:
    """A job that fails is tried again for ever, more and more slowly.

    A `prompt` job keeps its interval under load, because findings or alerts wait for it.

    `reader` runs the job that takes this one's output. While that works and yet cannot keep up, this one
    slows down, so that the backlog gathers in the spool, where it is bounded and senders hear of it.
    """

    def __init__(self, job: Job, *, prompt: bool = False, reader: "Runner | None" = None) -> None:
        self.name = job.name
        self._job = job
        self._prompt = prompt
        self._reader = reader
        self._behind_since: float | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=job.name, daemon=True)
        self._failures = 0
        self._logged_at = 0.0
        self._tick_began: float | None = None
        self._logged_tick: float | None = None
        self._tick_ended = time.monotonic()
        self._failing_since: float | None = None
        self.has_ticked = False
        """Whether a tick has ever gone well."""

    @property
    def died(self) -> bool:
        return not self._thread.is_alive() and not self._stopping.is_set()

    @property
    def in_tick_for(self) -> float:
        """Seconds since the current tick began, or 0."""
        return _seconds_since(self._tick_began)

    @property
    def failing_for(self) -> float:
        """Seconds since the first of the ticks that have failed in a row, or 0.

        The tick that is under way does not count, because it may be a long one that goes well.
        """
        return max(0, _seconds_since(self._failing_since) - self.in_tick_for)

    @property
    def idle_for(self) -> float:
        return _seconds_since(self._tick_ended)

    def log_where_stuck(self) -> None:
        """Once for each tick."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        if frame and self._logged_tick != self._tick_began:
            self._logged_tick = self._tick_began
            _LOG.error("%s is stuck here:\n%s", self.name, "".join(traceback.format_stack(frame)))

    def start(self) -> None:
        _FAILURES.labels(self._job.name)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def join(self, deadline: float) -> bool:
        """Whether the last tick ended by `deadline`, a `time.monotonic` value."""
        self._thread.join(max(0.0, deadline - time.monotonic()))
        return not self._thread.is_alive()

    def drain(self, deadline: float) -> bool:
        """Once the thread has ended, work off the backlog here. Whether that was done in time."""
        while time.monotonic() < deadline:
            more = self._tick()
            if self._failures:
                time.sleep(min(1.0, max(0.0, deadline - time.monotonic())))
            elif not more:
                return True
        return False

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._give_way()
            began = time.monotonic()
            more = self._tick()
            self._behind_since = (self._behind_since or began) if more else None
            if self._failures:
                self._stopping.wait(min(_LONGEST_PAUSE, 0.5 * self._failures))
            elif not more:
                self._stopping.wait(self._rest(time.monotonic() - began))

    def _rest(self, worked: float) -> float:
        """Every statement has a fixed cost, so a busy job does better with fewer and larger ticks."""
        rest = self._job.interval - worked
        return rest if self._prompt else max(rest, min(worked * _REST_PER_WORK, _LONGEST_REST))

    @property
    def swamped(self) -> bool:
        since = self._behind_since
        return since is not None and time.monotonic() - since > _SWAMPED_AFTER

    def _give_way(self) -> None:
        until = time.monotonic() + _LONGEST_PAUSE
        while self._reader and self._reader.swamped and time.monotonic() < until:
            if self._stopping.wait(0.05):
                return

    def _tick(self) -> bool:
        name, cpu = self._job.name, time.thread_time()
        self._tick_began = time.monotonic()
        try:
            more = self._job.tick()
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in a Rust library, such as Polars, is not an Exception
            self._failing_since = self._failing_since or time.monotonic()
            self._failures += 1
            _FAILURES.labels(name).inc()
            if self._failures == 1 or time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LOGS:
                self._logged_at = time.monotonic()
                expected = isinstance(error, FleetlensError)
                _LOG.warning("%s will try again: %s", name, error, exc_info=not expected)
            return False
        finally:
            self._tick_began, self._tick_ended = None, time.monotonic()
            _CPU.labels(name).inc(time.thread_time() - cpu)
        if self._failures:
            _LOG.info("%s has recovered", name)
        self._failures, self._failing_since, self.has_ticked = 0, None, True
        _SUCCEEDED.labels(name).set_to_current_time()
        return more


def _seconds_since(moment: float | None) -> float:
    return 0 if moment is None else time.monotonic() - moment
