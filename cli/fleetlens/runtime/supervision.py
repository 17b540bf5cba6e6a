"""Tells which of a process's jobs are stalled, for the probes, the front page and the watchdog."""

from prometheus_client import Gauge

from fleetlens.runtime.runner import Runner
from fleetlens_analytics.health.stalls import process_name
from fleetlens_core.model.health import Stall
from fleetlens_core.settings import Settings

_STALLED = Gauge("fleetlens_job_stalled", "1 while a job has failed or hung for too long.", ["stage"])

# If one of these stops, a problem in the fleet can go unreported.
_ALERT_PATH = {"spool", "tracker", "cohorts", "incidents", "notifier", "watchdog"}
# One tick of these may rightly take this many seconds: it copies, checks or deletes whole tables.
_LONG_TICKS = {"sampler": 1800, "erasure": 3600, "part_check": 1800, "repair": 1800}
_LONGEST_FIRST_TICK = 600  # it may read the history
_HUNG_AFTER_LIMITS = 10


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self.runners: list[Runner] = []
        self._process = process_name(settings)
        self._limit = settings.health.stalled_after.total_seconds()

    def start(self, runners: list[Runner]) -> None:
        for runner in runners:
            runner.start()
            _STALLED.labels(runner.name).set_function(lambda each=runner: self._stall(each) is not None)  # type: ignore[misc]
        self.runners = runners

    def stalls(self) -> list[Stall]:
        return [stall for runner in self.runners if (stall := self._stall(runner))]

    def why_restart(self) -> str | None:
        """Name a job that only a restart can help. One that fails is tried again anyway."""
        for runner in self.runners:
            if runner.died:
                return f"The thread of the {runner.name} job has died."
            if runner.in_tick_for > _HUNG_AFTER_LIMITS * self._longest_tick(runner):
                return f"The {runner.name} job has hung."
        return None

    def _longest_tick(self, runner: Runner) -> float:
        return max(
            self._limit, _LONG_TICKS.get(runner.name, 0), 0 if runner.has_ticked else _LONGEST_FIRST_TICK
        )

    def _stall(self, runner: Runner) -> Stall | None:
        if runner.died:
            problem, seconds = "has been dead", runner.idle_for
        elif (seconds := runner.failing_for) > self._limit:
            problem = "has been failing"
        elif (seconds := runner.in_tick_for) > self._longest_tick(runner):
            problem = "has been stuck"
            runner.log_where_stuck()
        else:
            return None
        return Stall(
            process=self._process,
            job=runner.name,
            problem=problem,
            seconds=seconds,
            stops_alerts=runner.name in _ALERT_PATH,
        )
