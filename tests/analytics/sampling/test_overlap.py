"""Two samplers run at once during a rollout, and each may write without having seen the other's row."""

import pytest
from msgspec.structs import replace

from fleetlens_analytics.sampling.decision import Decider
from fleetlens_analytics.sampling.reasons import SeenValues
from fleetlens_analytics.sampling.sweep import Sweep
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.verdict import Reason
from fleetlens_core.queries.verdicts import publish_verdicts
from testkit.api import api_client
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker", "sampler")

# The bits of `version` in the rows that release 377c917 stores.
RELEASED_FINAL, RELEASED_KEPT = 1 << 62, 1 << 61


@pytest.fixture
def fleet(open_fleet):
    return open_fleet(sampling={"baseline_rate": 0, "first_runs": 0, "hot_window": "10m"})


def dropped(fleet):
    trace = Trace().llm().root()
    fleet.send(trace)
    fleet.advance(60)
    assert not fleet.verdict(trace).kept
    return trace


def other_samplers_keep(fleet, trace):
    decider = Decider(fleet.settings.sampling, Learned(), SeenValues())
    return decider.decide(fleet.run(trace), fleet.verdict(trace), [Reason.PINNED], {})


def sweep(fleet):
    fleet.advance(25 * 60)


def assert_kept(fleet, trace):
    """Check both before and after ClickHouse merges the competing rows."""
    for _ in range(2):
        assert fleet.verdict(trace).kept
        assert api_client(fleet).get(f"/api/v1/runs/{trace.id}").json()["kept"]
        fleet.store.command("OPTIMIZE TABLE verdicts FINAL")


@pytest.mark.parametrize("released", [False, True])
def test_a_keep_outranks_a_drop_that_the_other_sampler_made_final(fleet, released):
    trace = dropped(fleet)
    keep = replace(other_samplers_keep(fleet, trace), **({"version": RELEASED_KEPT + 2} if released else {}))
    sweep(fleet)
    assert (fleet.verdict(trace).final, fleet.verdict(trace).kept) == (True, False)
    publish_verdicts(fleet.store, [keep])
    assert_kept(fleet, trace)


def test_a_keep_outranks_a_final_drop_from_an_earlier_release_and_its_spans_are_stored(fleet):
    trace = dropped(fleet)
    drop = replace(fleet.verdict(trace), final=True, version=RELEASED_FINAL + 1)
    publish_verdicts(fleet.store, [other_samplers_keep(fleet, trace)])
    publish_verdicts(fleet.store, [drop])
    assert_kept(fleet, trace)
    sweep(fleet)
    assert fleet.verdict(trace).final
    assert fleet.store.rows("SELECT (SELECT count() FROM hot_spans), count() FROM spans") == [(0, 2)]


@pytest.mark.parametrize("kept", [False, True])
def test_a_verdict_from_an_earlier_release_is_made_final_and_swept(fleet, kept):
    trace = dropped(fleet)
    stored = replace(fleet.verdict(trace), kept=kept, version=kept * RELEASED_KEPT + 2)
    fleet.store.insert("verdicts", [stored])
    sweep(fleet)
    assert (fleet.verdict(trace).final, fleet.verdict(trace).kept) == (True, kept)
    assert fleet.store.rows("SELECT (SELECT count() FROM hot_spans), count() FROM spans") == [(0, 2 * kept)]


def test_a_keep_that_lands_after_the_sweep_dropped_the_trace_still_gets_its_spans(fleet):
    trace = dropped(fleet)
    fleet.simulation.jobs = [fleet.job("tracker")]
    fleet.advance(21 * 60)
    sweep = Sweep(fleet.settings, fleet.store)
    assert sweep.advance(fleet.clock.now())
    verdict = fleet.verdict(trace)
    assert (verdict.final, verdict.kept) == (True, False)

    verdict.kept, verdict.final, verdict.version = True, False, verdict.version + 1
    fleet.store.insert("verdicts", [verdict])
    while sweep.advance(fleet.clock.now()):
        pass

    assert [fleet.store.scalar(f"SELECT count() FROM {table}") for table in ("hot_spans", "spans")] == [0, 2]
