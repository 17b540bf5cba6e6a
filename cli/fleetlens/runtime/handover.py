"""Starts and stops jobs as this process gains and loses work."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fleetlens.runtime.runner import Runner, Supervisor
from fleetlens_analytics.leases.keeper import Holding, Part
from fleetlens_core.job_gauges import GaugeValues, JobGauge
from fleetlens_core.jobs import Job
from fleetlens_core.store.fence import ALWAYS_OPEN

_LOG = logging.getLogger(__name__)
_SLOTS = JobGauge("fleetlens_slots", "Slots whose jobs this replica is running, out of 256.")
_LEADER = JobGauge("fleetlens_leader", "1 while this replica is running the leader's jobs.")

J = TypeVar("J")


@dataclass
class _Group:
    """The jobs of one holding."""

    gauges: GaugeValues = field(default_factory=GaugeValues)
    jobs: Sequence[Job] = ()
    runners: list[Runner] = field(default_factory=list)


class Handover:
    """Reads the list of holdings from memory, and keeps a group of jobs running for each.

    This is not part of the `lease` job, because building and stopping jobs must not delay a renewal.
    """

    name = "handover"
    interval = 0.1

    def __init__(
        self,
        holdings: Callable[[], Sequence[Holding]],
        build: Callable[[Holding], Sequence[Job]],
        supervisor: Supervisor,
    ) -> None:
        self.cannot_build = False
        """True if the last attempt to build jobs failed, as when a secret's file has gone."""
        self._holdings, self._build, self._supervisor = holdings, build, supervisor
        self._groups: dict[Holding, _Group] = {}
        """It is replaced as a whole, so any thread can read it."""
        self._stopped = False
        self._lock = threading.Lock()

    def running(self, kind: type[J]) -> list[J]:
        """Return the jobs of this class that the process runs now, and has not asked to stop."""
        groups = (group for holding, group in self._groups.items() if holding.is_wanted)
        return [job for group in groups for job in group.jobs if isinstance(job, kind)]

    def tick(self) -> bool:
        self._stop_unwanted()
        self._supervisor.forget_stopped()
        new = [each for each in self._holdings() if each not in self._groups and not each.fence.closed]
        for holding in new:
            if holding.give_up_by is not None:
                holding.fence.close()
        # Build all before starting any: the leader's check for damage needs the feeds' earlier positions.
        groups = {}
        try:
            for holding in (each for each in new if not each.fence.closed):
                groups[holding] = self._new_group(holding)
        except Exception:
            self.cannot_build = True
            raise
        finally:
            self._start(groups)
        self.cannot_build = False
        return False

    def stop(self) -> list[Runner]:
        """Ask every job to stop, and start no more. Return their runners."""
        with self._lock:
            self._stopped = True
            runners = [runner for group in self._groups.values() for runner in group.runners]
        for runner in runners:
            runner.stop()
        return runners

    def _new_group(self, holding: Holding) -> _Group:
        group, claim, fence = _Group(), holding.claim, holding.fence
        with group.gauges.in_use():
            group.jobs = self._build(holding)
            group.runners = [Runner(job) for job in group.jobs]
            _SLOTS.labels().set_function(lambda: len(claim.slots) * fence.is_open)
            _LEADER.labels().set_function(lambda: claim.part is Part.LEAD and fence.is_open)
        return group

    def _start(self, groups: dict[Holding, _Group]) -> None:
        with self._lock:
            if self._stopped:
                return
            self._groups = self._groups | groups
            for holding, group in groups.items():
                group.gauges.show()
                self._supervisor.start(group.runners)
                if holding.fence is not ALWAYS_OPEN:
                    _LOG.info("This replica now has %s", holding.claim)

    def _stop_unwanted(self) -> None:
        for holding, group in self._groups.items():
            if holding.is_wanted:
                continue
            for runner in group.runners:
                runner.stop()
            if holding.fence.closed or all(runner.stopped for runner in group.runners):
                holding.fence.close()
                group.gauges.hide()
                self._groups = {each: rest for each, rest in self._groups.items() if each is not holding}
                _LOG.info("This replica no longer has %s", holding.claim)
