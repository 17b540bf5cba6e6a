from prometheus_client import REGISTRY

from fleetlens_core.clock import SECOND
from fleetlens_core.store.feeds import Feed, Stream, new_batch_id, publish


def test_lag_grows_while_a_reader_is_stuck_and_is_zero_once_it_has_caught_up(store):
    def lag_after(seconds):
        store.clock.move_to(store.clock.now() + seconds * SECOND)
        return REGISTRY.get_sample_value("fleetlens_lag_seconds", {"stage": "stuck"})

    feed = Feed(store, Stream.SPANS, "stuck")
    publish(store, new_batch_id(store.clock.now()), {Stream.SPANS: 1})
    lag_after(1)
    assert feed.poll()
    assert lag_after(240) == 241
    feed.commit()
    assert lag_after(240) == 0

    assert not feed.poll()
    feed.commit()
    publish(store, new_batch_id(store.clock.now()), {Stream.SPANS: 1})
    assert lag_after(240) == 240
