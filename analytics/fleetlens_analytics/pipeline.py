"""Every job of the analytics role, in the order in which data passes through them.

`serve`, `analyze` and the tests all build their jobs here. The only other job that touches the data is the
collector's, which loads the spool into the tables.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from fleetlens_analytics.alerts.notifier import Notifier
from fleetlens_analytics.baselines.job import Baselines
from fleetlens_analytics.cohorts.drift.job import Drift
from fleetlens_analytics.cohorts.scan.job import CohortScan
from fleetlens_analytics.detectors.context.session_linker import SessionLinker
from fleetlens_analytics.detectors.environment.job import EnvironmentFaults
from fleetlens_analytics.detectors.loops.session_job import SessionLoops
from fleetlens_analytics.detectors.repeated.job import RepeatedWork
from fleetlens_analytics.erasure.job import Eraser
from fleetlens_analytics.incidents.job import Incidents
from fleetlens_analytics.judges.job import Judges
from fleetlens_analytics.new_runs.reader import RunReader
from fleetlens_analytics.runs.links import Linker
from fleetlens_analytics.sampling.bad_run_keeper import BadRunKeeper
from fleetlens_analytics.sampling.forwarding.job import Forwarder
from fleetlens_analytics.sampling.job import Sampler
from fleetlens_analytics.symptoms.session_job import RepeatedRequests
from fleetlens_analytics.tracker.job import Tracker
from fleetlens_analytics.variants.job import PromptVariants
from fleetlens_core.jobs import Job, JobFactory
from fleetlens_core.model.slots import ALL_SLOTS, Slots
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store


class _RunJobFactory(Protocol):
    def __call__(self, settings: Settings, store: Store, *, reader: RunReader) -> Job: ...


@dataclass(frozen=True)
class PerSlot:
    """Each analytics replica runs the job on the traces of its slots.

    A job's slots never change: the replica builds a new job. Two replicas may briefly hold the same slot.
    """

    make_job: Callable[[Settings, Store, Slots], Job]
    sends: bool = False
    """True if the job contacts other services. `analyze` leaves these jobs out."""


@dataclass(frozen=True)
class OnLeader:
    """The job needs to see every trace, so only the leader runs it."""

    make_job: JobFactory
    sends: bool = False


@dataclass(frozen=True)
class ReadsRuns:
    """A job of the leader that follows the new summaries. All these jobs share one reader."""

    make_job: _RunJobFactory
    sends: bool = False


Stage = PerSlot | OnLeader | ReadsRuns

STAGES: list[Stage] = [
    # Steps in; run summaries and findings out.
    PerSlot(Tracker),
    # Facts that need more than one trace. The tracker reads them back and revises its runs.
    PerSlot(Linker),
    ReadsRuns(PromptVariants),
    ReadsRuns(Baselines),
    ReadsRuns(SessionLinker),
    ReadsRuns(SessionLoops),
    ReadsRuns(RepeatedRequests),
    # Scores from the models that the user names. `analyze` and `compare` call them through `judges/files.py`.
    ReadsRuns(Judges, sends=True),
    # Detectors that compare many runs.
    ReadsRuns(EnvironmentFaults),
    ReadsRuns(RepeatedWork),
    ReadsRuns(CohortScan),
    OnLeader(Drift),
    # Findings in; incidents and alerts out.
    OnLeader(Incidents),
    OnLeader(Notifier, sends=True),
    # Which traces are erased, kept and sent on. The sampler also runs the sweep that expires the rest.
    OnLeader(Eraser),
    OnLeader(BadRunKeeper),
    PerSlot(Sampler),
    PerSlot(Forwarder, sends=True),
]


def slot_jobs(settings: Settings, store: Store, slots: Slots, *, send: bool) -> list[Job]:
    """Build the jobs that a replica runs on the traces of its slots."""
    return [stage.make_job(settings, store, slots) for stage in _stages(send) if isinstance(stage, PerSlot)]


def leader_jobs(settings: Settings, store: Store, *, send: bool) -> list[Job]:
    """Build the jobs that only the leader runs."""
    reader = RunReader(store)
    return [
        stage.make_job(settings, store, reader=reader)
        if isinstance(stage, ReadsRuns)
        else stage.make_job(settings, store)
        for stage in _stages(send)
        if not isinstance(stage, PerSlot)
    ]


def all_jobs(settings: Settings, store: Store, *, send: bool) -> list[Job]:
    """Build every job of a lone replica, in the order of `STAGES`."""
    per_slot = iter(slot_jobs(settings, store, ALL_SLOTS, send=send))
    on_leader = iter(leader_jobs(settings, store, send=send))
    return [next(per_slot if isinstance(stage, PerSlot) else on_leader) for stage in _stages(send)]


def _stages(send: bool) -> list[Stage]:
    return [stage for stage in STAGES if send or not stage.sends]
