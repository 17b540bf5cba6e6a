from contextlib import closing

from fleetlens_core.clock import HOUR, MINUTE, SECOND
from fleetlens_core.model.slots import Slots
from fleetlens_core.model.verdict import Pin
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream, new_batch_id, progress, publish, publish_after_crash


def take(feed, **limits):
    ids = [manifest.batch_id for manifest in feed.poll(**limits)]
    feed.commit()
    return ids


def wait(store, duration):
    store.clock.move_to(store.clock.now() + duration)


def test_a_batch_is_delivered_until_it_is_committed(store):
    feed = Feed(store, Stream.RUNS, "reader")
    publish(store, "a", {Stream.RUNS: 1, Stream.FINDINGS: 0})

    assert len(feed.poll()) == 1
    assert take(feed) == ["a"]
    assert take(feed) == []
    assert take(Feed(store, Stream.FINDINGS, "other")) == []


def test_a_slow_insert_that_lands_behind_the_reader_is_still_delivered(store):
    feed = Feed(store, Stream.RUNS, "reader")
    began = store.clock.now()
    wait(store, 50 * SECOND)
    publish(store, "quick", {Stream.RUNS: 1})
    assert take(feed) == ["quick"]

    store.command(f"INSERT INTO batches SELECT {began}, 'runs', 'slow', 1")
    publish(store, "next", {Stream.RUNS: 1})
    assert take(feed) == ["slow", "next"]


def test_a_backlog_is_read_in_limited_polls_and_the_position_does_not_pass_it(store):
    began = store.clock.now()
    for name in "abc":
        publish(store, name, {Stream.RUNS: 10})
        wait(store, HOUR)
    feed = Feed(store, Stream.RUNS, "reader")

    assert (take(feed, max_rows=5), feed.behind, feed.reached) == (["a"], True, began)
    assert (take(feed, max_rows=20), feed.behind, feed.reached) == (["b", "c"], False, store.clock.now())


def test_new_replicas_resume_from_the_slowest_of_the_old_ones(store):
    fast, slow = (Feed(store, Stream.SPANS, "reader", Slots.share(replica, 2)) for replica in range(2))
    publish(store, "done", {Stream.SPANS: 1})
    wait(store, 10 * MINUTE)
    take(fast)
    assert progress(store, "reader") == 0
    take(slow)
    publish(store, "half done", {Stream.SPANS: 1})
    wait(store, 10 * MINUTE)
    take(fast)

    assert take(Feed(store, Stream.SPANS, "reader", Slots.share(2, 3))) == ["half done"]


def test_rows_that_a_crash_left_unpublished_are_published_once(store):
    batch_id = new_batch_id(store.clock.now())
    store.insert("pins", [Pin(trace_id="a", batch_id=batch_id)])
    for _ in range(2):
        publish_after_crash(store, Stream.FINDINGS, "pins", store.clock.now())
        wait(store, SECOND)

    assert take(Feed(store, Stream.FINDINGS, "reader")) == [batch_id]


def test_a_renamed_reader_continues_from_its_old_position(store):
    publish(store, "done", {Stream.RUNS: 1})
    wait(store, HOUR)
    take(Feed(store, Stream.RUNS, "old"))
    publish(store, "waiting", {Stream.RUNS: 1})
    wait(store, HOUR)

    assert take(Feed(store, Stream.RUNS, "new", renamed_from="old")) == ["waiting"]
    assert take(Feed(store, Stream.RUNS, "new", renamed_from="old")) == []


def test_a_temporary_store_keeps_positions_in_memory(open_store):
    settings, store = open_store()
    with closing(Store(settings, store.clock, temporary=True)) as temporary:
        publish(temporary, "done", {Stream.RUNS: 1})
        wait(store, HOUR)
        take(Feed(temporary, Stream.RUNS, "reader"))

        assert progress(temporary, "reader") == store.clock.now()
    assert progress(store, "reader") == 0
