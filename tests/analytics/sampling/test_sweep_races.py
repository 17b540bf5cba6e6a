"""The sweep loses no span, whatever another process does between two of its statements."""

import pytest

from fleetlens_analytics.sampling.decision import FINAL_RANK
from fleetlens_analytics.sampling.sweep import Sweep
from fleetlens_core.clock import MINUTE
from fleetlens_core.store.errors import StoreError
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker", "sampler")


@pytest.fixture
def fleet(open_fleet):
    return open_fleet(sampling={"baseline_rate": 1, "hot_window": "10m"})


def sweep_when_due(fleet):
    """Let the hot window pass with only the tracker running, and return a sweep for the test to advance."""
    fleet.simulation.jobs = [fleet.job("tracker")]
    fleet.advance(21 * 60)
    return Sweep(fleet.settings, fleet.store)


def finish(fleet, sweep):
    while sweep.advance(fleet.clock.now()):
        pass
    assert (
        fleet.store.scalar("SELECT count() FROM hot_spans WHERE inserted_at < {t:Int64}", a_minute_ago(fleet))
        == 0
    )
    return fleet.store.scalar("SELECT uniqExact(SpanId) FROM otel_traces")


def a_minute_ago(fleet):
    return {"t": fleet.clock.now() - MINUTE}


def test_a_span_that_lands_in_a_page_already_swept_is_not_dropped_with_the_partition(fleet):
    fleet.send(Trace().llm().root())
    fleet.advance(60)
    sweep = sweep_when_due(fleet)
    assert sweep.advance(fleet.clock.now())

    fleet.store.command("INSERT INTO hot_spans SELECT * REPLACE ('late' AS span_id) FROM hot_spans LIMIT 1")
    assert finish(fleet, sweep) == 3


def test_a_verdict_made_final_between_the_two_copies_loses_no_span(fleet, monkeypatch):
    trace = Trace().llm().root()
    fleet.send(trace)
    fleet.advance(60)
    verdict = fleet.verdict(trace)
    fleet.send(trace.llm(parent="ab" * 8).request(trace.spans[-1:]))  # this reopens the trace
    sweep = sweep_when_due(fleet)
    verdict.final, verdict.version = True, verdict.version + FINAL_RANK
    command = fleet.store.command

    def then_the_other_sweep(sql, *arguments, **options):
        command(sql, *arguments, **options)
        if sql.startswith("INSERT"):
            fleet.store.insert("verdicts", [verdict])

    monkeypatch.setattr(fleet.store, "command", then_the_other_sweep)
    assert finish(fleet, sweep) == 3


def test_a_page_that_keeps_failing_is_carried_once(fleet):
    fleet.send(Trace().llm().root(), Trace().llm())
    fleet.advance(60)
    sweep = sweep_when_due(fleet)
    fleet.store.command("ALTER TABLE spans ADD CONSTRAINT broken CHECK inserted_at < 0")
    for _ in range(3):
        with pytest.raises(StoreError):
            sweep.advance(fleet.clock.now())
    assert (
        fleet.store.scalar("SELECT count() FROM hot_spans WHERE inserted_at > {t:Int64}", a_minute_ago(fleet))
        == 1
    )
