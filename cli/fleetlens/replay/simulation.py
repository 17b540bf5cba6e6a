"""The pipeline on a simulated clock: it runs the jobs of `serve` one after another, and sends nothing."""

from collections.abc import Sequence

from fleetlens_analytics import pipeline
from fleetlens_collector.loader import Loader
from fleetlens_collector.record import Record
from fleetlens_core.clock import MINUTE, SECOND, SimulatedClock, nanoseconds
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import new_batch_id

# One job can write a note that makes the tracker revise a run, which the other jobs then read. This many
# rounds of all the jobs are enough for such a chain to finish.
_SETTLING_ROUNDS = 3


class Simulation:
    def __init__(self, settings: Settings, store: Store) -> None:
        if not isinstance(store.clock, SimulatedClock):
            raise TypeError("A simulation needs a store on a simulated clock.")
        self._clock = store.clock
        self._sampling = settings.sampling
        self._loader = Loader(settings, store)
        self.jobs = pipeline.all_jobs(settings, store, send=False)
        self._due: dict[int, int] = {}

    def load(self, records: Sequence[Record]) -> str:
        """Store the records as one batch that arrives now. Return the batch id."""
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
        """Move the clock on until every trace has closed and every job has handled the closed runs."""
        self.run_at(self._clock.now())
        for wait in (self._sampling.settle, self._sampling.idle_timeout):
            self.run_at(self._clock.now() + nanoseconds(wait))
            for _ in range(_SETTLING_ROUNDS):
                self.run_at(self._clock.now() + MINUTE)
