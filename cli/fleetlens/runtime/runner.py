"""Runs each job in its own thread on the wall clock, and detects the jobs that have stalled."""

import contextvars
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from prometheus_client import Counter, Gauge

from fleetlens_analytics.health.stalls import process_name
from fleetlens_analytics.leases.keeper import LeaseKeeper
from fleetlens_core.errors import FleetlensError
from fleetlens_core.jobs import Finishes, Job
from fleetlens_core.model.health import Stall
from fleetlens_core.settings import Settings
from fleetlens_core.store.errors import HandedOverError

_LOG = logging.getLogger(__name__)
_FAILURES = Counter("fleetlens_job_failures", "Ticks that raised an error.", ["stage"])
_SUCCEEDED = Gauge("fleetlens_job_success_timestamp_seconds", "When a tick last succeeded.", ["stage"])
_CPU = Counter("fleetlens_job_cpu_seconds", "CPU time in each job's own thread.", ["stage"])
_STALLED = Gauge("fleetlens_job_stalled", "1 while a job has failed or hung for too long.", ["stage"])

MAX_PAUSE_SECONDS = 10.0  # after a failed tick, or while waiting for an overloaded reader
OVERLOADED_AFTER_SECONDS = 10.0  # how long a job must have had a backlog
_REST_PER_SECOND_OF_WORK, _MAX_REST_SECONDS = 20, 4.0
_SECONDS_BETWEEN_LOGS = 60.0

# If one of these jobs stops, a problem in the fleet may not be reported.
_JOBS_NEEDED_FOR_ALERTS = {
    "spool",
    "tracker",
    "cohorts",
    "incidents",
    "notifier",
    "watchdog",
    "lease",
    "handover",
}
# If one of these is dead or stuck, another replica should take over. Their ticks are short by design. A job
# that only fails does not count, because it would most likely fail on the other replica too.
_JOBS_WORTH_A_TAKEOVER = {"tracker", "incidents", "notifier", "handover"}
# These jobs keep to their interval when they are busy, because findings or alerts wait for them. The others
# rest longer, to work in larger batches.
_URGENT_JOBS = {
    "spool",
    "tracker",
    "notifier",
    "watchdog",
    "own_alerts",
    "reporter",
    "heartbeat",
    "lease",
    "handover",
}
# These jobs copy, check or delete whole tables, so one tick may take this long.
_LONG_TICK_SECONDS = {"sampler": 1800, "erasure": 3600, "part_check": 1800, "repair": 1800}
_MAX_FIRST_TICK_SECONDS = 600  # a job's first tick may read a lot of history
_HUNG_AFTER_TIMES_LIMIT = 10  # a tick that takes this many times its limit asks for a restart


class Runner:
    """Ticks one job in a thread. A failed tick is retried forever, with growing pauses.

    `reader_is_overloaded` returns True while the job that reads this job's output works but cannot keep up.
    This job then slows down. The backlog stays in the spool, which has a size limit and tells senders when it
    is full.
    """

    def __init__(self, job: Job, *, reader_is_overloaded: Callable[[], bool] = lambda: False) -> None:
        self.name = job.name
        self._job = job
        self._urgent = job.name in _URGENT_JOBS
        self._reader_is_overloaded = reader_is_overloaded
        self._behind_since: float | None = None
        self._stopping = threading.Event()
        context = contextvars.copy_context()  # it says whose gauges the job sets
        self._thread = threading.Thread(target=context.run, args=(self._run,), name=job.name, daemon=True)
        self._failures = 0
        self._logged_at = 0.0
        self._tick_began: float | None = None
        self._logged_tick: float | None = None
        self._tick_ended = time.monotonic()
        self._failing_since: float | None = None
        self.has_ticked = False
        """True once a tick has succeeded."""

    @property
    def died(self) -> bool:
        return not self._thread.is_alive() and not self._stopping.is_set()

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    @property
    def stopped(self) -> bool:
        return self._stopping.is_set() and not self._thread.is_alive()

    @property
    def in_tick_for(self) -> float:
        """Seconds since the current tick began, or 0 between ticks."""
        return _seconds_since(self._tick_began)

    @property
    def failing_for(self) -> float:
        """Seconds since the current series of failed ticks began, or 0.

        The time in the current tick does not count, because it may be a long tick that succeeds.
        """
        return max(0, _seconds_since(self._failing_since) - self.in_tick_for)

    @property
    def idle_for(self) -> float:
        return _seconds_since(self._tick_ended)

    def log_where_stuck(self) -> None:
        """Log the stack of the job's thread, at most once for each tick."""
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
        """Wait for the thread until `deadline`, a `time.monotonic` value. Return True if it has ended."""
        if self._thread.is_alive():
            self._thread.join(max(0.0, deadline - time.monotonic()))
        return not self._thread.is_alive()

    def drain(self, deadline: float) -> bool:
        """After `join`, tick the job in the caller's thread. Return True if its backlog is done in time."""
        while time.monotonic() < deadline:
            more = self._tick()
            if self._failures:
                time.sleep(min(1.0, max(0.0, deadline - time.monotonic())))
            elif not more:
                return True
        return False

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._wait_for_reader()
            began = time.monotonic()
            more = self._tick()
            self._behind_since = (self._behind_since or began) if more else None
            if self._failures:
                # After an outage, a replica that is slow to renew its lease would be taken for dead.
                longest = self._job.interval if self.name == LeaseKeeper.name else MAX_PAUSE_SECONDS
                self._stopping.wait(min(longest, 0.5 * self._failures))
            elif not more:
                self._stopping.wait(self._rest_seconds(time.monotonic() - began))
        if isinstance(self._job, Finishes):
            try:
                self._job.finish()
            except FleetlensError as error:
                _LOG.info("%s could not finish its work: %s", self.name, error)

    def _rest_seconds(self, worked: float) -> float:
        """Every SQL statement has a fixed cost, so a busy job is cheaper with fewer, larger ticks."""
        rest = self._job.interval - worked
        return rest if self._urgent else max(rest, min(worked * _REST_PER_SECOND_OF_WORK, _MAX_REST_SECONDS))

    @property
    def overloaded(self) -> bool:
        """True if the job's ticks succeed, but it has had a backlog for some time."""
        since = self._behind_since
        return since is not None and time.monotonic() - since > OVERLOADED_AFTER_SECONDS

    def _wait_for_reader(self) -> None:
        until = time.monotonic() + MAX_PAUSE_SECONDS
        while self._reader_is_overloaded() and time.monotonic() < until:
            if self._stopping.wait(0.05):
                return

    def _tick(self) -> bool:
        """Tick the job once, and record the outcome. Return True if more work is waiting."""
        name, cpu = self._job.name, time.thread_time()
        self._tick_began = time.monotonic()
        try:
            more = self._job.tick()
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in a Rust library, such as Polars, is not an Exception
            if isinstance(error, HandedOverError):  # no fault, and every later tick would raise it too
                self.stop()
                return False
            self._failing_since = self._failing_since or time.monotonic()
            self._failures += 1
            _FAILURES.labels(name).inc()
            if self._failures == 1 or time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LOGS:
                self._logged_at = time.monotonic()
                expected = isinstance(error, FleetlensError)
                reason = " ".join([str(error), *getattr(error, "__notes__", ())])
                _LOG.warning("%s will try again: %s", name, reason, exc_info=not expected)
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


class Supervisor:
    """Reports this process's stalled jobs, for the health probes, the front page and the watchdog."""

    def __init__(self, settings: Settings) -> None:
        self.runners: list[Runner] = []
        """It is replaced as a whole, so any thread can read it."""
        self._lock = threading.Lock()
        self._process = process_name(settings)
        self._limit = settings.health.stalled_after.total_seconds()
        analytics = settings.analytics
        self._takeover_seconds = analytics.takeover_after.total_seconds() if analytics.replicas > 1 else 0

    def start(self, runners: list[Runner]) -> None:
        with self._lock:
            for runner in runners:
                runner.start()
                _STALLED.labels(runner.name).set_function(partial(self._is_stalled, runner.name))
            self.runners = [*self.runners, *runners]

    def forget_stopped(self) -> None:
        """Forget the jobs that were handed over. One that is stuck in its last tick is still reported."""
        with self._lock:
            running = [runner for runner in self.runners if not runner.stopped]
            for name in {each.name for each in self.runners} - {each.name for each in running}:
                _STALLED.remove(name)
                with suppress(KeyError):
                    _SUCCEEDED.remove(name)
            self.runners = running

    def is_overloaded(self, job: str) -> bool:
        return any(runner.overloaded for runner in self.runners if runner.name == job and not runner.stopping)

    def needs_takeover(self) -> bool:
        return any(
            runner.died or runner.in_tick_for > self._max_tick_seconds(runner)
            for runner in self.runners
            if runner.name in _JOBS_WORTH_A_TAKEOVER
        )

    def stalls(self) -> list[Stall]:
        return [stall for runner in self.runners if (stall := self._stall(runner))]

    def why_restart(self) -> str | None:
        """Describe a job that only a restart can fix, or return None. Failing jobs are simply retried."""
        for runner in self.runners:
            if runner.died:
                return f"The thread of the {runner.name} job has died."
            if runner.in_tick_for > _HUNG_AFTER_TIMES_LIMIT * self._max_tick_seconds(runner):
                return f"The {runner.name} job has hung."
        return None

    def _is_stalled(self, job: str) -> bool:
        return any(self._stall(runner) for runner in self.runners if runner.name == job)

    def _max_tick_seconds(self, runner: Runner) -> float:
        return max(
            self._limit,
            _LONG_TICK_SECONDS.get(runner.name, 0),
            0 if runner.has_ticked else _MAX_FIRST_TICK_SECONDS,
        )

    def _awaits_takeover(self, runner: Runner) -> bool:
        """Return True if the job got stuck so recently that another replica may yet take its work."""
        overdue = runner.in_tick_for - self._max_tick_seconds(runner)
        return runner.name in _JOBS_WORTH_A_TAKEOVER and 0 < overdue < self._takeover_seconds

    def _stall(self, runner: Runner) -> Stall | None:
        if runner.died:
            problem, seconds = "has been dead", runner.idle_for
        elif (seconds := runner.failing_for) > self._limit:
            problem = "has been failing"
        elif (seconds := runner.in_tick_for) > self._max_tick_seconds(runner):
            problem = "has been stuck"
            runner.log_where_stuck()
        else:
            return None
        is_covered = runner.stopping or self._awaits_takeover(runner)
        return Stall(
            process=self._process,
            job=runner.name,
            problem=problem,
            seconds=seconds,
            stops_alerts=runner.name in _JOBS_NEEDED_FOR_ALERTS and not is_covered,
        )
