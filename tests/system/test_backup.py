"""Backups taken while the pipeline runs, with the engine's own BACKUP and RESTORE."""

from contextlib import closing

import pytest

from fleetlens_core.clock import HOUR, MINUTE, SimulatedClock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.backup import Location, back_up, restore
from fleetlens_core.store.migrations import migrate, tables
from testkit.api import every_item
from testkit.clickhouse import front
from testkit.server import fleetlens
from testkit.traces import START
from tests.support.busy_fleet import BusyFleet, destinations, pages

pytestmark = pytest.mark.system
# Names that differ only in a number would be taken for a flood.
TOOLS = ["audit", "book", "count", "draft", "edit", "fetch", "grade", "hash"]


@pytest.mark.parametrize(
    ("oldest", "cluster"), [(False, None), (True, "main")], ids=["current", "25.8-distributed"]
)
def test_a_backup_taken_while_runs_arrive_and_spans_are_swept_restores_whole(tmp_path, oldest, cluster):
    location = Location(str(tmp_path / "backups" / "it's one"))
    with front(tmp_path, "--cluster", "main", oldest=oldest) as url, destinations() as (pager, _, values):
        settings = Settings.model_validate({**values, "clickhouse": {"url": url, "cluster": cluster}})
        clock = SimulatedClock(START)
        with closing(Store(settings, clock)) as store:
            migrate(store, settings)
            fleet = BusyFleet(settings, store, pager)
            waves = []

            def work():
                """Loops that page and are kept, and then enough time for older ones to be swept."""
                waves.append([trace.root() for trace in fleet.loop(TOOLS[len(waves)])])
                fleet.send(*waves[-1])
                fleet.advance(40, every=20)
                clock.move_to(clock.now() + 40 * MINUTE)
                fleet.send(fleet.trace("other").llm().root())

            work()
            work()
            for _ in back_up(store, settings.clickhouse, location):
                work()
            told = [tool for tool, event in pages(pager) if event == "incident.opened"]
            assert told == TOOLS[: len(waves)]
            with pytest.raises(FleetlensError, match="has tables"):
                list(restore(store, settings.clickhouse, location))
            store.command(f"DROP DATABASE fleetlens{store.on_cluster} SYNC")

        with closing(Store(settings, clock)) as store:
            list(restore(store, settings.clickhouse, location))
            assert migrate(store, settings) == []
            pager.requests.clear()
            fleet = BusyFleet(settings, store, pager)
            fleet.advance(120, every=40)

            # Those that were stored before the spans were copied, which is the last part but one.
            expected = {trace.id: len(trace.spans) for wave in waves[:-2] for trace in wave}
            runs = [run for run in every_item(fleet.api, "/api/v1/runs") if run["agent"] != "other"]
            assert sorted((run["trace_id"], run["spans"]) for run in runs) == sorted(expected.items())
            incidents = every_item(fleet.api, "/api/v1/incidents", kind="loop")
            counts = sorted((each["subject"], each["impact"]["findings"]) for each in incidents)
            assert counts == [(tool, 6) for tool in told[:-2]]
            assert not {tool for tool, event in pages(pager) if event == "incident.opened"} & set(told[:2])

            clock.move_to(clock.now() + 2 * HOUR)
            fleet.advance(120, every=60)
            assert store.scalar("SELECT count() FROM hot_spans") == 0
            kept = dict(store.rows("SELECT TraceId, count() FROM otel_traces GROUP BY TraceId"))
            assert expected.items() <= kept.items()


def test_a_backup_holds_every_table_including_one_that_it_was_never_told_of(tmp_path):
    location = Location(str(tmp_path / "backups" / "one"))
    names = [*(table.name for table in tables()), "added_later"]
    with front(tmp_path) as url:
        settings = Settings(clickhouse={"url": url})
        with closing(Store(settings, SimulatedClock(START))) as store:
            migrate(store, settings)
            store.command("CREATE TABLE added_later (inserted_at Int64) ORDER BY ()")
            for name in names:
                store.command(f"INSERT INTO {name} (inserted_at) VALUES (7)")
            list(back_up(store, settings.clickhouse, location))
            store.command("DROP DATABASE fleetlens SYNC")
        with closing(Store(settings, SimulatedClock(START))) as store:
            list(restore(store, settings.clickhouse, location))
            counts = {name: store.scalar(f"SELECT countIf(inserted_at = 7) FROM {name}") for name in names}
    assert counts == dict.fromkeys(names, 1)


def test_a_backup_or_a_restore_that_fails_says_why(tmp_path):
    with front(tmp_path) as url:
        server = {"FLEETLENS_CLICKHOUSE__URL": url}
        missing = fleetlens("restore", tmp_path / "backups" / "missing", env=server)
        assert (missing.returncode, "not found" in missing.stderr) == (2, True), missing.stderr
        assert "lacks Fleetlens's tables" in fleetlens("backup", tmp_path / "backups", env=server).stderr
        assert fleetlens("migrate", env=server).returncode == 0
        refused = fleetlens("backup", tmp_path / "elsewhere", env=server)
        assert (refused.returncode, refused.stdout, "not allowed" in refused.stderr) == (2, "", True)
    assert "copy the data directory" in fleetlens("backup", tmp_path).stderr
