import random

import pytest
from prometheus_client import REGISTRY

from fleetlens_analytics.sampling.job import Sampler
from fleetlens_analytics.sampling.sweep import Sweep
from fleetlens_core.clock import HOUR
from fleetlens_core.model.score import Score
from fleetlens_core.queries.scores import publish_scores
from fleetlens_core.store.errors import StoreError
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker", "sampler")

PAST_THE_WINDOW = 3600 + 660


@pytest.fixture
def fleet(open_fleet):
    return open_fleet(sampling={"baseline_rate": 0, "first_runs": 0, "hot_window": "1h"})


def spans_by_trace(fleet, table):
    return dict(fleet.store.rows(f"SELECT trace_id, uniqExact(span_id) FROM {table} GROUP BY trace_id"))


def send_failing_score(fleet, trace):
    publish_scores(fleet.store, [Score(trace_id=trace.id, name="q", value=0)])
    fleet.advance(5)


def test_every_trace_is_held_for_the_hot_window_and_then_only_the_kept(fleet):
    dropped, failed = Trace().llm().root(), Trace().llm().root(error="boom")
    fleet.send(dropped, failed)
    fleet.advance(3600)
    assert spans_by_trace(fleet, "hot_spans") == {dropped.id: 2, failed.id: 2}

    fleet.advance(660)
    assert (spans_by_trace(fleet, "hot_spans"), spans_by_trace(fleet, "spans")) == ({}, {failed.id: 2})
    assert len(fleet.runs()) == 2


def test_a_late_score_undoes_a_drop_only_while_the_trace_is_hot(fleet):
    in_time, too_late = Trace().llm().root(), Trace().llm().root()
    fleet.send(in_time, too_late)
    fleet.advance(3500)
    send_failing_score(fleet, in_time)
    fleet.advance(800)
    send_failing_score(fleet, too_late)
    fleet.send(too_late.llm(error="boom").request(too_late.spans[-1:]))
    fleet.advance(PAST_THE_WINDOW)

    assert fleet.run(too_late).failing_score
    assert not fleet.verdict(too_late).kept
    assert (spans_by_trace(fleet, "hot_spans"), spans_by_trace(fleet, "spans")) == ({}, {in_time.id: 2})


def test_a_span_that_arrives_after_its_trace_was_copied_joins_it(fleet):
    trace = Trace().llm().root(error="boom")
    fleet.send(trace)
    fleet.advance(PAST_THE_WINDOW)
    fleet.send(trace.tool("late").request(trace.spans[-1:]))
    fleet.advance(PAST_THE_WINDOW)
    assert (spans_by_trace(fleet, "hot_spans"), spans_by_trace(fleet, "spans")) == ({}, {trace.id: 3})


def test_a_run_that_outlasts_the_hot_window_is_carried_until_it_has_a_verdict(fleet):
    fails, succeeds = Trace(), Trace()
    for page in range(4):
        fleet.send(
            *[t.tool("read", {"page": page}, f"p{page}").request(t.spans[-1:]) for t in (fails, succeeds)]
        )
        fleet.advance(1500)
    assert spans_by_trace(fleet, "hot_spans") == {fails.id: 4, succeeds.id: 4}

    fleet.send(
        fails.root(error="boom").request(fails.spans[-1:]), succeeds.root().request(succeeds.spans[-1:])
    )
    fleet.advance(PAST_THE_WINDOW)
    assert (spans_by_trace(fleet, "hot_spans"), spans_by_trace(fleet, "spans")) == ({}, {fails.id: 5})


def test_nothing_expires_while_analytics_is_down(fleet):
    trace = Trace().llm().root()
    fleet.send(trace)
    fleet.advance(60)
    fleet.simulation.jobs = [Sampler(fleet.settings, fleet.store)]
    send_failing_score(fleet, trace)
    fleet.advance(5 * 3600)
    assert spans_by_trace(fleet, "hot_spans") == {trace.id: 2}

    fleet.restart()
    fleet.advance(60)
    assert spans_by_trace(fleet, "spans") == {trace.id: 2}


def test_hot_spans_are_still_swept_after_an_outage_in_which_the_steps_expired(fleet):
    dropped, failed, running = Trace().llm().root(), Trace().llm().root(error="boom"), Trace().llm()
    fleet.send(dropped, failed, running)
    fleet.advance(60)
    fleet.clock.move_to(fleet.clock.now() + 8 * 24 * HOUR)
    fleet.store.command("TRUNCATE TABLE steps")
    fleet.restart()
    fleet.advance(3 * 3600, every=3600)
    assert (spans_by_trace(fleet, "hot_spans"), spans_by_trace(fleet, "spans")) == (
        {},
        {failed.id: 2, running.id: 1},
    )


def test_every_stored_span_is_counted_once_as_kept_or_expired(fleet):
    def counts():
        stages = "stored", "kept", "expired"
        return [REGISTRY.get_sample_value("fleetlens_spans_total", {"stage": stage}) for stage in stages]

    before = counts()
    carried = Trace().llm()
    fleet.send(Trace().llm().llm().root(), Trace().llm().root(error="boom"), carried)
    for _ in range(3):
        fleet.advance(1500)
        fleet.send(carried.llm().request(carried.spans[-1:]))
    fleet.advance(3 * 3600, every=3600)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [9, 6, 3]


def test_the_sweep_publishes_again_a_batch_that_analytics_never_saw(fleet):
    unseen, half_seen = Trace().llm().root(error="boom"), Trace().llm().root()
    fleet.send(half_seen)
    fleet.advance(60)
    half_seen.llm(parent="ab" * 8)
    fleet.simulation.load([fleet.record(unseen), fleet.record(half_seen.request(half_seen.spans[-1:]))])
    fleet.store.command("TRUNCATE TABLE batches")
    fleet.advance(PAST_THE_WINDOW)
    assert (fleet.run(unseen), spans_by_trace(fleet, "hot_spans")) == (None, {unseen.id: 2, half_seen.id: 3})

    fleet.advance(2 * 3600, every=1800)
    assert spans_by_trace(fleet, "spans") == {unseen.id: 2, half_seen.id: 3}


@pytest.mark.parametrize("table", ["verdicts", "spans", "hot_spans"])
def test_a_sweep_that_fails_part_way_drops_nothing_and_can_be_repeated(fleet, table):
    failed, running = Trace().llm().root(error="boom"), Trace().llm()
    fleet.send(failed, running)
    for _ in range(2):
        fleet.advance(1500)
        fleet.send(running.llm().request(running.spans[-1:]))
    fleet.store.command(f"ALTER TABLE {table} ADD CONSTRAINT broken CHECK inserted_at < 0")
    with pytest.raises(StoreError):
        fleet.advance(1300)
    assert spans_by_trace(fleet, "hot_spans") == {failed.id: 2, running.id: 3}

    fleet.store.command(f"ALTER TABLE {table} DROP CONSTRAINT broken")
    fleet.restart()
    fleet.advance(60)
    assert (spans_by_trace(fleet, "hot_spans"), spans_by_trace(fleet, "spans")) == (
        {running.id: 3},
        {failed.id: 2},
    )


def test_a_partition_is_swept_in_pages(fleet):
    rng = random.Random(1)
    traces = [Trace(rng=rng).llm().root(error="boom" if n % 2 else None) for n in range(10)]
    fleet.send(*traces)
    fleet.advance(60)
    fleet.simulation.jobs = [fleet.job("tracker")]
    fleet.advance(PAST_THE_WINDOW)
    sweep = Sweep(fleet.settings, fleet.store, traces_per_page=6)
    assert sweep.advance(fleet.clock.now())
    assert 0 < len(spans_by_trace(fleet, "spans")) < 5

    while sweep.advance(fleet.clock.now()):
        pass
    assert spans_by_trace(fleet, "spans") == {trace.id: 2 for trace in traces[1::2]}


def test_senders_timestamps_have_no_effect_on_expiry(fleet):
    traces = [Trace(at=at).llm().root() for at in (0, fleet.clock.now() + 30 * 8760 * HOUR)]
    fleet.send(*traces)
    fleet.advance(3500)
    assert len(spans_by_trace(fleet, "hot_spans")) == 2
    fleet.advance(800)
    assert spans_by_trace(fleet, "hot_spans") == {}
