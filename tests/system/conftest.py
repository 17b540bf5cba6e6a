from contextlib import closing

import pytest

from fleetlens_core.clock import SimulatedClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate
from testkit.traces import START
from tests.support.demo import play_demo
from tests.support.fleet import Fleet


@pytest.fixture(scope="session")
def played_demo(engine_dir):
    """The demo's history, with its last runs still open. It takes a minute, so tests share it and only read.

    It is a fleet, and the trace ids that each planted cause harmed.
    """
    settings = Settings.model_validate({"data_dir": engine_dir, "clickhouse": {"database": "demo"}})
    with closing(Store(settings, SimulatedClock(START))) as store:
        migrate(store, settings)
        fleet = Fleet(settings, store)
        yield fleet, play_demo(fleet, seed=1)
        store.command("DROP DATABASE demo SYNC")
