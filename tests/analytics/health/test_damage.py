import itertools
import os
import time

import pytest
from msgspec.structs import replace
from prometheus_client import REGISTRY

from fleetlens_analytics.health.part_check import PartCheck
from fleetlens_analytics.health.repair import Repair, describe_damage
from fleetlens_analytics.health.reporter import Reporter
from fleetlens_analytics.incidents.reads import list_incidents
from fleetlens_core.clock import SECOND
from fleetlens_core.queries.damage import by_place
from fleetlens_core.queries.incidents import IncidentFilter
from fleetlens_core.store.errors import StoreError
from testkit.api import api_client
from testkit.server import eventually
from testkit.traces import Trace
from tests.support.damage import damage, empty, flip_bits, parts_of
from tests.support.incidents import UNSENT, looping, outbox

pytestmark = pytest.mark.jobs("tracker", "incidents")

_NUMBERS = itertools.count()
DAMAGED_TABLES = (
    "summaries",
    "findings",
    "batches",
    "trace_index",
    "steps",
    "hot_spans",
    "damage",
    "cursors",
)
BOTH_KINDS_OF_DAMAGE = [empty, pytest.param(flip_bits, marks=pytest.mark.system)]


@pytest.fixture
def fleet(open_fleet):
    """A fleet with a database that no other test reuses, in which each insert stays in a separate part."""
    database = f"damaged_{os.getpid()}_{next(_NUMBERS)}"
    fleet = open_fleet(clickhouse={"database": database}, alerts={"destinations": [UNSENT]})
    for table in DAMAGED_TABLES:
        fleet.store.command(f"ALTER TABLE {table} MODIFY SETTING max_bytes_to_merge_at_max_space_in_pool = 1")
    yield fleet
    fleet.store.command(f"DROP DATABASE {database} SYNC")


def restart_and_repair(fleet):
    """Restart as `serve` does: a job that fails is tried again, and the other jobs continue."""
    fleet.restart()
    check = PartCheck(fleet.settings, fleet.store)
    jobs = [check, Repair(fleet.settings, fleet.store), *fleet.simulation.jobs]
    for first in [check.look_for_detached, *(job.tick for job in jobs[2:])]:
        try:
            first()
        except StoreError:
            continue
    while check.tick():
        pass
    fleet.simulation.jobs = jobs
    fleet.advance(10, every=5)


def summaries(fleet):
    return [replace(run, version=0, batch_id="", first_closed=0) for run in fleet.runs()]


def test_a_fleet_with_sound_parts_reports_no_damage(fleet):
    fleet.send(Trace().llm().root())
    check = PartCheck(fleet.settings, fleet.store, a_job_is_stalled=lambda: True)
    while check.tick():
        pass
    assert by_place(fleet.store, 0) == []
    assert len(fleet.runs()) == 1


@pytest.mark.parametrize("how", BOTH_KINDS_OF_DAMAGE)
def test_lost_summaries_are_rebuilt_as_they_were_and_nobody_is_alerted_again(fleet, how, caplog):
    traces = [Trace().llm().tool("search").root(scores={"good": 1}) for _ in range(19)]
    fleet.send(*traces, looping(fleet.clock.now()).root())
    fleet.advance(10)
    fleet.advance(600, every=200)
    before, told = summaries(fleet), outbox(fleet.store)
    assert len(before) == 20
    assert told

    damage(fleet.store, "summaries", how)
    restart_and_repair(fleet)

    assert summaries(fleet) == before
    assert all(run.first_closed - run.last_seen < 60 * SECOND for run in fleet.runs())
    assert outbox(fleet.store) == told
    (place,) = by_place(fleet.store, 0)
    assert (place.place, place.repaired, place.rebuilt_traces, place.lost_traces) == (
        "summaries",
        True,
        20,
        0,
    )
    assert ("unknown number of rows" in describe_damage(place)) == (how is empty)
    assert "Stored data was damaged" in caplog.text
    assert "Rebuilt from steps: 20 traces" in api_client(fleet).get("/").text
    Reporter(fleet.settings, fleet.store, list).tick()
    assert REGISTRY.get_sample_value("fleetlens_damaged_files", {"place": "summaries"}) == place.files


@pytest.mark.system
def test_an_earlier_version_of_a_summary_does_not_pass_for_the_lost_one(fleet):
    whole, cut = Trace().llm().root(), Trace().llm().llm().root()
    fleet.send(whole, cut.request(cut.spans[:1]))
    fleet.advance(60, every=30)
    fleet.send(cut.request(cut.spans[1:]))
    fleet.advance(600, every=200)  # past what the tracker reads again after a restart
    before = summaries(fleet)

    damage(fleet.store, "summaries", empty, slice(-2, None))
    assert fleet.run(cut).spans == 1
    restart_and_repair(fleet)

    assert summaries(fleet) == before
    assert by_place(fleet.store, 0)[0].rebuilt_traces == 1


def test_runs_whose_steps_have_expired_are_counted_as_lost(fleet):
    fleet.send(Trace().llm().root(), Trace().llm().root())
    fleet.advance(60, every=30)
    fleet.store.command("TRUNCATE TABLE steps")
    damage(fleet.store, "summaries", empty)
    restart_and_repair(fleet)

    (place,) = by_place(fleet.store, 0)
    assert (place.rebuilt_traces, place.lost_traces) == (0, 2)
    assert "Lost, because the steps have expired: 2 traces" in api_client(fleet).get("/").text


@pytest.mark.parametrize("how", BOTH_KINDS_OF_DAMAGE)
def test_work_whose_manifests_were_lost_is_done_and_alerts(fleet, how):
    fleet.send(Trace().llm().root())
    fleet.simulation.load([fleet.record(looping(fleet.clock.now()))])
    damage(fleet.store, "batches", how)
    restart_and_repair(fleet)
    fleet.advance(10, every=5)

    assert len(fleet.runs()) == 2
    assert [each.event for each in outbox(fleet.store)] == ["opened"]


def test_a_late_span_finds_its_run_after_the_index_was_lost(fleet):
    trace = Trace().llm().llm().root()
    fleet.send(trace.request(trace.spans[1:]))
    fleet.advance(4000, every=2000)
    damage(fleet.store, "trace_index", empty)
    restart_and_repair(fleet)
    fleet.send(trace.request(trace.spans[:1]))

    assert [run.spans for run in fleet.runs()] == [3]


def test_lost_findings_are_found_again_in_the_same_incident(fleet):
    fleet.send(looping(fleet.clock.now()), looping(fleet.clock.now()).root())
    fleet.advance(60, every=30)
    before = sorted(each.id for each in fleet.findings())
    damage(fleet.store, "findings", empty)
    restart_and_repair(fleet)

    assert sorted(each.id for each in fleet.findings()) == before
    assert [
        view.incident.impact.findings for view in list_incidents(fleet.store, IncidentFilter(), limit=9)
    ] == [2]


@pytest.mark.jobs("tracker", "sampler")
def test_spans_whose_steps_were_lost_before_analysis_are_kept(fleet):
    fleet.simulation.load([fleet.record(Trace().llm().root())])
    damage(fleet.store, "steps", empty)
    restart_and_repair(fleet)
    fleet.advance(8 * 3600, every=2 * 3600)

    assert [fleet.store.scalar(f"SELECT count() FROM {table}") for table in ("hot_spans", "spans")] == [0, 2]
    assert "cannot rebuild" in describe_damage(by_place(fleet.store, 0)[0])


@pytest.mark.system
def test_damage_to_the_tables_that_the_check_itself_reads_is_set_aside_too(fleet):
    fleet.send(Trace().llm().root())
    damage(fleet.store, "hot_spans", empty)
    restart_and_repair(fleet)
    for table in ("damage", "cursors"):
        damage(fleet.store, table, flip_bits)
    restart_and_repair(fleet)

    assert [each.place for each in by_place(fleet.store, 0)] == ["cursors", "damage", "hot_spans"]


@pytest.mark.system
def test_a_bit_that_flips_while_fleetlens_runs_is_found_once_a_query_has_met_it(fleet):
    check = PartCheck(fleet.settings, fleet.store)
    check.tick()
    fleet.send(Trace().llm().root())
    flip_bits(parts_of(fleet.store, "hot_spans")[0])
    with pytest.raises(StoreError):
        fleet.store.rows("SELECT * FROM otel_traces")
    eventually(lambda: check.tick() or by_place(fleet.store, 0), every=0.05)
    while check.tick():
        pass

    assert fleet.store.rows("SELECT * FROM otel_traces") == []
    assert "hot_spans had 1 damaged part, with 2 rows" in describe_damage(by_place(fleet.store, 0)[0])


def test_a_table_that_is_not_ours_is_neither_detached_nor_reported(fleet):
    for table, how in (("theirs", flip_bits), ("also_theirs", empty)):
        fleet.store.command(f"CREATE TABLE {table} (n UInt64) ENGINE = MergeTree ORDER BY n")
        fleet.store.command(f"INSERT INTO {table} SELECT number FROM numbers(100)")
        damage(fleet.store, table, how)
    restart_and_repair(fleet)

    assert parts_of(fleet.store, "theirs")
    assert by_place(fleet.store, 0) == []


@pytest.mark.system
def test_a_trace_that_two_repairs_met_is_counted_once(fleet):
    fleet.send(Trace().llm().root(), Trace().llm().root())
    fleet.advance(60, every=30)
    for how in (empty, flip_bits):
        damage(fleet.store, "summaries", how)
        restart_and_repair(fleet)

    assert len(fleet.runs()) == 2
    assert by_place(fleet.store, 0)[0].rebuilt_traces == 2


@pytest.mark.system
def test_damage_to_a_part_with_the_name_of_an_earlier_one_is_reported_too(fleet):
    for _ in range(2):
        time.sleep(1)  # ClickHouse dates parts in whole seconds
        fleet.send(Trace().llm().root())
        damage(fleet.store, "hot_spans", empty)
        restart_and_repair(fleet)
        name = fleet.store.scalar("SELECT name FROM system.detached_parts WHERE database = currentDatabase()")
        fleet.store.command(
            f"ALTER TABLE hot_spans DROP DETACHED PART '{name}' SETTINGS allow_drop_detached = 1"
        )

    assert by_place(fleet.store, 0)[0].files == 2


def test_a_read_error_triggers_a_check_even_just_after_the_routine_one(fleet):
    fleet.send(Trace().llm().root())
    check = PartCheck(fleet.settings, fleet.store)
    while check.tick():
        pass
    flip_bits(parts_of(fleet.store, "hot_spans")[0])
    with pytest.raises(StoreError):
        fleet.store.rows("SELECT * FROM otel_traces")
    while check.tick():
        pass

    assert [each.place for each in by_place(fleet.store, 0)] == ["hot_spans"]
