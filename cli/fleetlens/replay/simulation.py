"""The pipeline on a simulated clock: the jobs of `serve`, taken in turn, with nothing sent out."""

from collections.abc import Sequence

from fleetlens_analytics import pipeline
from fleetlens_collector.loader import Loader
from fleetlens_collector.record import Record
from fleetlens_core.clock import MINUTE, SECOND, SimulatedClock, nanoseconds
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import new_batch_id

# A fleet-wide job's note revises a run, which the other jobs then read: this many rounds let
# such a chain end.
_SETTLING_ROUNDS = 3


class Simulation:
    def __init__(self, settings: Settings, store: Store) -> None:
        if not isinstance(store.clock, SimulatedClock):
            raise TypeError("A simulation needs a store on a simulated clock.")
        self._clock = store.clock
        self._sampling = settings.sampling
        self._loader = Loader(settings, store)
        self.jobs = pipeline.data_jobs(settings, store, leader=True, send=False)
        self._due: dict[int, int] = {}

    def load(self, records: Sequence[Record]) -> str:
        """Store the records as one batch, arriving now, and give its id."""
        prepared = self._loader.prepare(list(records)) if self._loader.strips_content else list(records)
        batch_id = new_batch_id(self._clock.now())
        self._loader.load(batch_id, prepared)
        return batch_id

    def run_at(self, instant: int) -> None:
        """Move the clock, and run each job that is due until it has no backlog."""
        self._clock.move_to(instant)
        now = self._clock.now()
        for job in self.jobs:
            if now >= self._due.get(id(job), 0):
                self._due[id(job)] = now + int(job.interval * SECOND)
                while job.tick():
                    pass

    def finish(self) -> None:
        """Run on until every trace has closed and every job has seen that."""
        self.run_at(self._clock.now())
        for wait in (self._sampling.settle, self._sampling.idle_timeout):
            self.run_at(self._clock.now() + nanoseconds(wait))
            for _ in range(_SETTLING_ROUNDS):
                self.run_at(self._clock.now() + MINUTE)
