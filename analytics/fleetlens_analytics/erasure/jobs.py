"""The job that finishes erasures, and repeats them."""

from fleetlens_analytics.erasure.request import Erasure, run_round
from fleetlens_core.jobs import JobFactory
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store


class Eraser:
    name = "erasure"
    interval = 30.0  # each tick is a statement, and the request itself has run the first round

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store

    def tick(self) -> bool:
        due = self._store.select(
            Erasure,
            "FROM erasures FINAL WHERE due_at <= {now:Int64} ORDER BY due_at LIMIT 1",
            {"now": self._store.now()},
        )
        for erasure in due:
            run_round(self._store, self._settings, erasure)
        return bool(due)


JOBS: list[JobFactory] = [Eraser]
