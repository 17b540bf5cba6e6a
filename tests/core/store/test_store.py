from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from fleetlens_core.clock import WallClock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.digest import Digest
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.run import Run
from fleetlens_core.model.step import Content, Step
from fleetlens_core.queries.summaries import read_summaries
from fleetlens_core.store import Store
from fleetlens_core.store.errors import OverLimitError, RefusedError, StoreError
from fleetlens_core.store.migrations import migrate, migrations, tables
from testkit.server import eventually
from testkit.traces import START

HOSTILE = "'); DROP TABLE runs; -- \\ \" {x:String} %s }\n <b>é\u2028\0"


def test_rows_come_back_as_they_were_written(store):
    content = Content(result=Digest(fingerprint=2**64 - 1, chars=3, sketch=b"\xff", marks=(HOSTILE,)))
    steps = [
        Step(trace_id="a", span_id="1", name=HOSTILE, labels={HOSTILE: HOSTILE}, content=content),
        Step(trace_id="a", span_id="2", input_tokens=2**60, compacted=False),
    ]
    finding = Finding(
        id="f", kind=Kind.LOOP, summary=HOSTILE, detected_at=START, evidence={HOSTILE: [1.5, None]}
    )
    store.insert("steps", steps)
    store.insert("findings", [finding])

    assert store.select(Step, "FROM steps ORDER BY span_id") == steps
    assert store.select(Finding, "FROM findings WHERE summary = {s:String}", {"s": HOSTILE}) == [finding]
    assert store.scalar("SELECT DISTINCT inserted_at FROM steps") == START


def test_the_highest_version_of_a_run_is_the_one_read(store):
    run = Run(trace_id="a", first_seen=START, is_run=True, spans=2, version=4, scores={"q": 0.1 + 0.2})
    store.insert("summaries", [run])
    store.insert("summaries", [Run(trace_id="a", first_seen=START, is_run=True, spans=1, version=2)])

    assert store.select(Run, "FROM runs") == [run]
    assert read_summaries(store, {"a": START}) == {"a": run}


def test_a_repeated_insert_with_the_same_token_is_skipped(store):
    for _ in range(2):
        store.insert("steps", [Step(trace_id="a", span_id="1")], token="batch")
    assert store.scalar("SELECT count() FROM steps") == 1


def test_failures_say_whether_to_try_again(store):
    with pytest.raises(RefusedError):
        store.insert("steps", [Step(trace_id="a", span_id="1", input_tokens="many")])
    with pytest.raises(OverLimitError):
        store.rows("SELECT groupArray(number) FROM numbers(1e8)", limits={"max_memory_usage": 10_000_000})


def test_a_store_from_a_newer_release_is_refused(open_store):
    settings, store = open_store()
    store.command(f"INSERT INTO schema_migrations (version) SELECT {max(migrations()) + 1}")
    with pytest.raises(FleetlensError, match="newer Fleetlens"):
        migrate(store, settings)


def test_retention_follows_the_settings_and_inserts_are_synced(open_store):
    settings, store = open_store(clock=WallClock())
    retention = settings.retention.model_copy(update={"steps": timedelta(days=2)})
    migrate(store, settings.model_copy(update={"retention": retention}))

    engines = dict(
        store.rows("SELECT name, engine_full FROM system.tables WHERE database = currentDatabase()")
    )
    assert "toIntervalSecond(172800)" in engines["steps"]
    assert all("fsync_after_insert = 1" in engines[table.name] for table in tables())
    assert all(("TTL" in engines[table.name]) == bool(table.retention) for table in tables())


def test_closing_lets_another_threads_statement_finish_and_refuses_the_next(open_store):
    settings, watcher = open_store()
    store = Store(settings, watcher.clock)
    with ThreadPoolExecutor(1) as background:
        slow = background.submit(store.scalar, "SELECT 7 + sleep(0.5)")
        running = "SELECT count() FROM system.processes WHERE query LIKE 'SELECT 7%'"
        eventually(lambda: slow.done() or watcher.scalar(running))
        store.close()
        assert slow.result() == 7
    with pytest.raises(StoreError, match="closed"):
        store.ping()
