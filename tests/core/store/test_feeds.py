from contextlib import closing

from fleetlens_core.clock import HOUR, MINUTE, SECOND
from fleetlens_core.model.slots import ALL_SLOTS, Slots
from fleetlens_core.model.verdict import Pin
from fleetlens_core.queries import batches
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


def test_a_slot_continues_from_its_own_position_whoever_takes_it(store):
    low, high = Slots.share(0, 2), Slots.share(1, 2)
    for name, slots in (("for all", ALL_SLOTS), ("for the low", low)):
        publish(store, name, {Stream.SPANS: 1})
        wait(store, 10 * MINUTE)
        take(Feed(store, Stream.SPANS, "reader", slots))

    assert progress(store, "reader") == progress(store, "reader", high) < progress(store, "reader", low)
    assert Feed(store, Stream.SPANS, "reader", Slots([3, 100])).poll().ids == []
    assert Feed(store, Stream.SPANS, "reader", Slots([3, 200])).poll().ids == ["for the low"]


def test_the_cursors_of_an_earlier_release_are_honoured(store):
    columns = "INSERT INTO cursors (reader, replicas, replica, position) VALUES"
    store.command(f"{columns} ('even', 2, 0, 50), ('even', 2, 1, 70), ('even', 3, 0, 90)")
    store.command(f"{columns} ('odd', 3, 0, 50), ('odd', 3, 1, 70), ('odd', 3, 2, 60)")

    assert [progress(store, "even", Slots([slot])) for slot in (10, 11)] == [50, 70]
    assert [progress(store, "odd", Slots([slot])) for slot in (10, 11)] == [50, 50]


def read_one_every_20_seconds(store, feed, names, **commit):
    for name in names:
        publish(store, name, {Stream.SPANS: 1})
        wait(store, 20 * SECOND)
        feed.poll()
        feed.commit(**commit)


def test_a_takeover_repeats_only_the_last_poll_unless_a_batch_has_landed_late(store):
    began, share = store.clock.now(), Slots.share(0, 2)
    read_one_every_20_seconds(store, Feed(store, Stream.SPANS, "reader", share), "abcd")
    assert Feed(store, Stream.SPANS, "reader", Slots([7])).poll().ids == ["d"]

    store.command(f"INSERT INTO batches SELECT {began + 1}, 'spans', 'slow', 1")
    assert "slow" in Feed(store, Stream.SPANS, "reader", Slots([7])).poll().ids


def test_a_takeover_repeats_the_batches_whose_work_was_only_in_memory(store):
    feed = Feed(store, Stream.SPANS, "reader", Slots([7]))
    read_one_every_20_seconds(store, feed, "a")
    late = store.clock.now() - SECOND
    wait(store, SECOND)
    in_memory = store.clock.now()
    read_one_every_20_seconds(store, feed, "b", durable_until=in_memory)
    store.command(f"INSERT INTO batches SELECT {late}, 'spans', 'slow', 1")
    read_one_every_20_seconds(store, feed, "c", durable_until=in_memory)

    assert Feed(store, Stream.SPANS, "reader", Slots([7])).poll().ids[-3:] == ["slow", "b", "c"]


def test_a_takeover_repeats_a_batch_that_is_held(store):
    feed = Feed(store, Stream.SPANS, "reader", Slots([7]))
    read_one_every_20_seconds(store, feed, "a")
    feed.hold(store.clock.now())
    read_one_every_20_seconds(store, feed, "bcd")

    assert Feed(store, Stream.SPANS, "reader", Slots([7])).poll().ids == ["b", "c", "d"]


def test_a_new_reader_starts_at_one_time_in_every_slot(store):
    Feed(store, Stream.VERDICTS, "reader", Slots([0])).start_now_if_new()
    publish(store, "waiting", {Stream.VERDICTS: 1})
    wait(store, HOUR)
    feed = Feed(store, Stream.VERDICTS, "reader", Slots([0, 1]))
    feed.start_now_if_new()

    assert take(feed) == ["waiting"]


def test_a_busy_stream_is_not_read_again_at_each_poll_and_a_late_batch_still_arrives(store, monkeypatch):
    began, feed = store.clock.now(), Feed(store, Stream.SPANS, "reader")
    store.command(f"INSERT INTO batches SELECT {began} + number, 'spans', hex(number), 1 FROM numbers(900)")
    wait(store, 30 * SECOND)
    assert len(take(feed)) + len(take(feed)) == 900
    read, manifests_after = [], batches.manifests_after
    monkeypatch.setattr(batches, "manifests_after", lambda *a: read.append(manifests_after(*a)) or read[-1])

    publish(store, "next", {Stream.SPANS: 1})
    assert (take(feed), [len(each) for each in read]) == (["next"], [1])
    store.command(f"INSERT INTO batches SELECT {began}, 'spans', 'slow', 1")
    publish(store, "last", {Stream.SPANS: 1})
    assert take(feed) == ["slow", "last"]
