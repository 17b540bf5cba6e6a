import itertools
import os

import pytest
from prometheus_client import REGISTRY

from fleetlens_core.clock import SimulatedClock
from fleetlens_core.migrations import migrate
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from tests.support.clickhouse import given_server
from tests.support.traces import START

_DATABASES = itertools.count()


@pytest.fixture(scope="session")
def engine_dir(tmp_path_factory):
    """A process can host one embedded engine, so the tests share it and take a database each."""
    directory = tmp_path_factory.mktemp("engine")
    anchor = Store(Settings(data_dir=directory), SimulatedClock(START))
    anchor.scalar("SELECT 1")
    yield directory
    anchor.close()


@pytest.fixture
def open_store(engine_dir):
    """`open_store(**settings)` gives `(settings, store)` on a new, migrated database."""
    opened = []

    def open_(clock=None, **values):
        database = f"test_{os.getpid()}_{next(_DATABASES)}"
        clickhouse = {**given_server(), "database": database}
        settings = Settings.model_validate({"data_dir": engine_dir, "clickhouse": clickhouse, **values})
        store = Store(settings, clock or SimulatedClock(START))
        opened.append((database, store))
        migrate(store, settings)
        return settings, store

    yield open_
    for database, store in opened:
        store.command(f"DROP DATABASE IF EXISTS {database}{store.on_cluster} SYNC")
        store.close()


@pytest.fixture
def store(open_store):
    return open_store()[1]


@pytest.fixture
def open_fleet(open_store):
    """`open_fleet(**settings)` gives the whole pipeline on a simulated clock."""
    from tests.support.fleet import Fleet

    # The tracker survives a detector's bug, but a test must not.
    faults = REGISTRY.get_sample_value("fleetlens_analysis_faults_total")
    yield lambda **values: Fleet(*open_store(**values))
    assert REGISTRY.get_sample_value("fleetlens_analysis_faults_total") == faults


@pytest.fixture
def fleet(open_fleet):
    return open_fleet()
