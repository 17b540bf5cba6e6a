import random

import pytest

from fleetlens_analytics.tracker.job import Tracker
from fleetlens_analytics.tracker.revision_queue import LONGEST_WAIT
from fleetlens_api.services.pipeline import pipeline_health
from fleetlens_collector.loader import Loader
from fleetlens_core.clock import SECOND
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import new_batch_id
from testkit.traces import Trace
from tests.support.loops import calling, prose

pytestmark = pytest.mark.jobs("tracker")

WAIT = LONGEST_WAIT // SECOND


@pytest.fixture
def busy(open_fleet):
    """Open a fleet in which 150 earlier runs use up the budget for routine revisions."""

    def open_(**analytics):
        fleet = open_fleet(analytics={"routine_steps_per_second": 1, **analytics})
        fleet.advance(1)
        fleet.send(*[Trace().llm() for _ in range(150)])
        return fleet

    return open_


def test_findings_and_closings_do_not_wait_their_turn(busy):
    fleet = busy()
    plain, done, stuck = Trace().llm(), Trace().llm().root(), calling([("get", {"id": 7}, "not here")] * 4)
    fleet.send(plain, done, stuck)
    assert [finding.trace_id for finding in fleet.findings("loop")] == [stuck.id]
    assert fleet.run(done) is None

    fleet.advance(30)
    assert (fleet.run(done).state, fleet.run(plain)) == ("complete", None)


@pytest.mark.parametrize("restart", [False, True])
def test_an_unremarkable_run_is_written_within_the_longest_wait(busy, restart):
    fleet, plain = busy(), Trace().llm().llm()
    fleet.send(plain)
    fleet.advance(WAIT - 40, every=40)
    assert fleet.run(plain) is None
    if restart:
        fleet.restart()
    fleet.advance(40)
    assert (fleet.run(plain).state, fleet.run(plain).llm_calls) == ("open", 2)


def test_a_loop_is_found_at_once_in_a_run_whose_steps_were_released(open_fleet):
    fleet = open_fleet(analytics={"cache_bytes": 8000})
    trace = calling([*(("read", {"page": n}, prose(n, 5)) for n in range(20)), *[("get", {}, "no")] * 4])
    for part in (slice(0, 40), slice(40, 44), slice(44, 47)):
        fleet.send(trace.request(trace.spans[part]))
    assert (fleet.run(trace).spans, fleet.findings("loop")) in [(40, []), (47, [])]

    fleet.send(trace.request(trace.spans[47:]))
    assert (fleet.run(trace).spans, len(fleet.findings("loop"))) == (48, 1)


@pytest.mark.parametrize(
    "cache_bytes", [30_000, *(pytest.param(size, marks=pytest.mark.system) for size in (1, 80_000, 10**8))]
)
def test_counts_are_right_whatever_is_postponed_released_evicted_or_resent(open_fleet, cache_bytes):
    rng = random.Random(cache_bytes)
    fleet = open_fleet(analytics={"routine_steps_per_second": 2, "cache_bytes": cache_bytes})
    traces = [
        calling(("read", {"page": n}, f"page {n}") for n in range(size)).root() for size in range(1, 13)
    ]
    parts = [trace.request([span]) for trace in traces for span in trace.spans]
    parts += rng.sample(parts, 30)
    rng.shuffle(parts)
    for start in range(0, len(parts), 40):
        fleet.send(*parts[start : start + 40])
        fleet.advance(rng.choice([1, 20, 70]))
        if rng.random() < 0.25:
            fleet.restart()
    fleet.finish()

    counted = {run.trace_id: (run.state, run.spans, run.llm_calls) for run in fleet.runs()}
    assert counted == {t.id: ("complete", len(t.spans), len(t.spans) // 2) for t in traces}


def test_a_tick_that_fails_as_the_cache_fills_loses_nothing(open_fleet, monkeypatch):
    fleet = open_fleet(analytics={"cache_bytes": 5000})
    fleet.advance(1)
    traces = [Trace().llm().root() for _ in range(3)]
    fleet.simulation.load([fleet.record(trace) for trace in traces])

    def fail(*_):
        raise StoreError("timed out")

    with monkeypatch.context() as patch:
        patch.setattr("fleetlens_analytics.tracker.job.refresh_learned", fail)
        with pytest.raises(StoreError):
            fleet.job("tracker").tick()
    fleet.finish()
    assert [run.spans for run in fleet.runs()] == [2, 2, 2]


def test_time_in_the_spool_is_not_idle_time(open_fleet):
    fleet, trace = open_fleet(), Trace().llm().root()
    fleet.simulation.jobs = [Tracker(fleet.settings, fleet.store, spool_age=lambda: 50 * SECOND)]
    fleet.send(trace)
    fleet.advance(60)
    assert fleet.run(trace).state == "open"
    fleet.advance(21)
    assert fleet.run(trace).state == "complete"


def test_a_span_that_was_received_in_time_but_not_yet_read_keeps_its_run_open(open_fleet, monkeypatch):
    monkeypatch.setattr("fleetlens_analytics.tracker.job.MAX_ROWS_PER_TICK", 1)
    fleet, trace = open_fleet(), Trace().llm().llm().root()
    fleet.send(trace.request(trace.spans[1:]))
    received = fleet.clock.now() + SECOND
    for seconds, batch in ((60, Trace().llm()), (61, trace.request(trace.spans[:1]))):
        fleet.clock.move_to(received + seconds * SECOND)
        Loader(fleet.settings, fleet.store).load(new_batch_id(received), [fleet.record(batch)])
    assert fleet.job("tracker").tick()
    assert fleet.run(trace).state == "open"


def test_summaries_that_wait_their_turn_do_not_put_the_pipeline_behind(busy):
    fleet = busy()
    for _ in range(4):
        fleet.send(*[Trace().llm() for _ in range(40)])
        fleet.advance(37)
        assert "tracker" not in [stage.job for stage in pipeline_health(fleet.store, fleet.settings).behind]
