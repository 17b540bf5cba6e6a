import itertools
import os

import pytest
from prometheus_client import REGISTRY

from fleetlens_core.clock import SimulatedClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate, tables
from testkit.clickhouse import given_server
from testkit.traces import START

_NUMBERS = itertools.count()


class Spares:
    """Emptied databases, since migrating a new one costs as much as a short test.

    One is passed on only if its definitions and its ledger are still as the migrations left them.
    """

    def __init__(self):
        self.names = []
        self._migrated = {}

    def note(self, database, store):
        self._migrated[database] = self._schema(store)

    def take_back(self, database, store):
        if self._schema(store) != self._migrated.get(database):
            return False
        store.command("SYSTEM START MERGES")
        written = store.rows(
            "SELECT DISTINCT table FROM system.parts WHERE database = currentDatabase() AND active"
        )
        for table in {table.name for table in tables()} & {name for (name,) in written}:
            store.command(f"TRUNCATE TABLE {table}")
        self.names.append(database)
        return True

    @staticmethod
    def _schema(store):
        return store.rows(
            "SELECT create_table_query, if(name = 'schema_migrations', total_rows, 0) FROM system.tables"
            " WHERE database = currentDatabase() ORDER BY name"
        )


@pytest.fixture(scope="session")
def engine_dir(tmp_path_factory):
    """A process can host one embedded engine, so the tests share it and take a database each."""
    directory = tmp_path_factory.mktemp("engine")
    anchor = Store(Settings(data_dir=directory), SimulatedClock(START))
    anchor.scalar("SELECT 1")
    yield directory
    anchor.close()


@pytest.fixture(scope="session")
def spares():
    return Spares()


@pytest.fixture
def open_store(engine_dir, spares):
    """`open_store(**settings)` gives `(settings, store)` on an empty, migrated database of its own."""
    opened = []

    def open_(clock=None, *, unshared=False, **values):
        clock = clock or SimulatedClock(START)
        # On the wall clock the tables follow the settings, and a server is left as it was found.
        reusable = clock.simulated and not given_server() and "clickhouse" not in values and not unshared
        spare = spares.names.pop() if reusable and spares.names else None
        database = spare or f"test_{os.getpid()}_{next(_NUMBERS)}"
        clickhouse = {**given_server(), "database": database}
        settings = Settings.model_validate({"data_dir": engine_dir, "clickhouse": clickhouse, **values})
        store = Store(settings, clock)
        opened.append((database, store, reusable))
        if not spare:
            migrate(store, settings)
            if reusable:
                spares.note(database, store)
        return settings, store

    yield open_
    for database, store, reusable in opened:
        if not (reusable and spares.take_back(database, store)):
            store.command(f"DROP DATABASE IF EXISTS {database}{store.on_cluster} SYNC")
        store.close()


@pytest.fixture
def store(open_store):
    return open_store()[1]


@pytest.fixture
def open_fleet(open_store, request):
    """`open_fleet(**settings)` gives the pipeline on a simulated clock.

    It runs every job, unless the test or its module names some with `pytest.mark.jobs("tracker", ...)`.
    """
    from tests.support.fleet import Fleet

    # The tracker survives a detector's bug, but a test must not.
    faults = REGISTRY.get_sample_value("fleetlens_analysis_faults_total")
    marker = request.node.get_closest_marker("jobs")
    yield lambda **values: Fleet(*open_store(**values), jobs=marker.args if marker else None)
    assert REGISTRY.get_sample_value("fleetlens_analysis_faults_total") == faults


@pytest.fixture
def fleet(open_fleet):
    return open_fleet()
