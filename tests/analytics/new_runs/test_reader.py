import polars as pl
import pytest
from msgspec.structs import replace

from fleetlens_analytics.new_runs import reader as reader_module
from fleetlens_analytics.new_runs.reader import RunReader, latest_revisions
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import progress
from testkit.traces import START
from tests.support.summaries import summary, write


def ids_and_versions(rows):
    return rows.select("batch_id", "trace_id", "version")


def add(store, count=2):
    runs = [summary(store.clock.now(), seconds=0) for _ in range(count)]
    write(store, runs)
    return {run.trace_id for run in runs}


def take(feed, **limits):
    ids = feed.rows(feed.poll(**limits))["trace_id"].to_list()
    feed.commit()
    assert len(ids) == len(set(ids))
    return set(ids)


def wait(store, seconds):
    store.clock.move_to(store.clock.now() + seconds * SECOND)


@pytest.fixture(autouse=True, params=["kept whole", "selected at once"])
def how_rows_are_kept(request, monkeypatch):
    if request.param == "selected at once":
        monkeypatch.setattr(reader_module, "_FEW_ROWS", 0)


@pytest.fixture
def feeds(store):
    reader = RunReader(store)
    return [reader.feed(name, ids_and_versions) for name in ("fast", "slow")]


@pytest.fixture
def reads(store, monkeypatch):
    """The statements that have read summaries or manifests."""
    statements = []
    for method in ("rows", "arrow"):

        def recording(sql, *rest, run=getattr(store, method)):  # noqa: B008
            statements.extend(table for table in ("summaries", "batches") if f"FROM {table}" in sql)
            return run(sql, *rest)

        monkeypatch.setattr(store, method, recording)
    return statements


def test_a_batch_is_listed_and_read_once_for_all_jobs(store, feeds, reads):
    fast, slow = feeds
    everything = take(fast) | take(slow)
    reads.clear()
    for _ in range(3):
        wait(store, 2)
        everything |= (new := add(store))
        assert take(fast) == new
    assert take(slow) == everything
    assert reads == ["batches", "summaries"] * 3


def test_a_job_that_used_an_older_listing_gets_the_later_batch_at_its_next_poll(store, feeds):
    fast, slow = feeds
    first = add(store)
    take(fast)
    wait(store, 1)
    second = add(store)
    assert take(slow) == first
    assert progress(store, "slow") == START
    assert take(slow) == second
    assert (take(fast), take(slow)) == (second, set())


def test_a_job_gets_its_batches_again_until_it_commits_and_delays_no_other(store, feeds):
    fast, failing = feeds
    everything = set()
    for _ in range(3):
        wait(store, 300)
        everything |= (new := add(store))
        assert set(failing.rows(failing.poll())["trace_id"]) == everything
        assert take(fast) == new
    assert (take(failing), take(failing)) == (everything, set())


def test_a_selection_that_raises_fails_only_its_own_job(store):
    reader = RunReader(store)
    healthy, broken = reader.feed("a", ids_and_versions), reader.feed("b", lambda rows: rows.select("typo"))
    new = add(store)
    assert take(healthy) == new
    with pytest.raises(pl.exceptions.ColumnNotFoundError):
        take(broken)


def test_a_failed_statement_loses_nothing(store, feeds, monkeypatch):
    def refuse(*_):
        raise StoreError("down")

    new = add(store)
    with monkeypatch.context() as patched:
        patched.setattr(store, "arrow", refuse)
        with pytest.raises(StoreError):
            take(feeds[0])
    assert [take(feed) for feed in feeds] == [new, new]


def test_a_job_that_falls_far_behind_reads_for_itself_what_was_not_kept(store, feeds, reads, monkeypatch):
    monkeypatch.setattr(reader_module, "MAX_KEPT_ROWS", 10)
    fast, slow = feeds
    everything = set()
    for _ in range(5):
        everything |= add(store)
        take(fast)
    reads.clear()
    assert take(slow) == everything
    assert reads.count("summaries") == 1


def test_a_job_can_take_part_of_what_another_has_read(store, feeds):
    fast, slow = feeds
    first = add(store)
    wait(store, 1)
    second = add(store)
    take(fast)
    assert [take(slow, max_rows=2) for _ in range(3)] == [first, second, set()]


def test_a_backlog_too_long_for_one_listing_is_still_read(store, feeds, monkeypatch):
    monkeypatch.setattr(reader_module, "_MAX_LISTED", 2)
    everything = add(store) | add(store) | add(store)
    assert [take(feed) for feed in feeds] == [everything, everything]


def test_after_a_restart_each_job_continues_from_its_own_position(store, feeds):
    old = add(store)
    store.clock.move_to(START + 10 * MINUTE)
    take(feeds[0])
    new = add(store)
    reader = RunReader(store)
    fast, slow = (reader.feed(name, ids_and_versions) for name in ("fast", "slow"))
    assert (take(fast), take(slow)) == (new, old | new)


def test_the_highest_version_is_the_latest_revision_whatever_the_order_of_batches(store):
    feed = RunReader(store).feed("job", lambda rows: rows.select("batch_id", "trace_id", "version", "name"))
    run = summary(START)
    for version, name in ((1, "first"), (3, "last"), (2, "from a slow replica")):
        write(store, [replace(run, version=version, name=name)])
    assert latest_revisions(feed.rows(feed.poll())).rows() == [(run.trace_id, "last")]
