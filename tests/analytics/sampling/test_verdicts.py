import random

import pytest

from fleetlens_analytics.sampling.reasons import Caps
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.run import Run
from fleetlens_core.model.slots import slot_of
from fleetlens_core.model.verdict import Pin, Reason
from fleetlens_core.queries.findings import publish_findings
from fleetlens_core.queries.pins import publish_pins
from fleetlens_core.tracestate import randomness, threshold_for
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker", "sampler")


@pytest.fixture
def strict(open_fleet):
    """Open a fleet that keeps no trace without a reason."""
    return lambda **sampling: open_fleet(sampling={"baseline_rate": 0, "first_runs": 0, **sampling})


def reasons(fleet, *traces):
    verdicts = [fleet.verdict(trace) for trace in traces]
    return [verdict.rule or verdict.reason if verdict.kept else None for verdict in verdicts]


def kept(fleet):
    return dict(fleet.store.rows("SELECT trace_id, weight FROM verdicts FINAL WHERE kept"))


def test_each_default_keep_has_its_named_reason(strict):
    fleet = strict()
    looping = Trace()
    for _ in range(8):
        looping.llm().tool("lookup", {"id": 7}, "no such order")
    traces = {
        None: Trace().llm().root(scores={"q": 0.9}),
        "failed": Trace().llm().root(error="boom"),
        "finding": looping.root(),
        "failing_score": Trace().llm().root(scores={"q": 0.1}),
        "incomplete": Trace().llm(),
        "orphans": Trace().llm().llm(parent="ab" * 8).root(),
    }
    plain = Trace().span("GET /", parent="", error="500")
    fleet.send(*traces.values(), plain)
    fleet.finish()

    assert reasons(fleet, *traces.values()) == list(traces)
    assert reasons(fleet, plain) == ["failed"]


@pytest.mark.jobs("tracker", "baselines", "sampler")
def test_an_outlier_is_unusual_for_its_own_agent(strict):
    fleet = strict()
    fleet.send(*[Trace("small").llm(1000 + n).root() for n in range(40)])
    fleet.send(*[Trace("large").llm(9000 + n).root() for n in range(40)])
    fleet.advance(120, every=40)
    unusual = [
        Trace("small").llm(9000).root(),
        Trace("small").llm(9000, model="unpriced").root(),
        Trace("small").llm(seconds=60).root(),
        Trace("small").llm(1100).root(),
        Trace("large").llm(9000).root(),
    ]
    fleet.send(*unusual)
    fleet.advance(40)
    assert reasons(fleet, *unusual) == ["cost_outlier", "token_outlier", "latency_outlier", None, None]


@pytest.mark.jobs("tracker", "baselines", "sampler")
def test_a_new_agents_long_runs_are_not_outliers_because_its_short_ones_finished_first(strict):
    fleet = strict()
    long_runs = [Trace().llm(9000) for _ in range(40)]
    fleet.send(*long_runs, *[Trace().llm(1000).root() for _ in range(40)])
    fleet.advance(120, every=40)
    fleet.send(*[trace.root() for trace in long_runs[:5]])
    fleet.advance(40)
    assert reasons(fleet, *long_runs[:5]) == [None] * 5


def test_only_the_first_runs_of_a_value_are_new_even_after_a_restart(strict):
    fleet = strict(first_runs=2)
    fleet.send(*[Trace().llm().root({"tenant.id": "old"}) for _ in range(5)])
    fleet.advance(600, every=200)
    assert len(kept(fleet)) == 2

    fleet.restart()
    old, new = (Trace().llm().root({"tenant.id": tenant}) for tenant in ("old", "new"))
    fleet.send(old, new)
    fleet.advance(40)
    assert reasons(fleet, old, new) == [None, "new_value"]


def test_pins_and_a_cohort_findings_examples_undo_a_drop(strict):
    fleet = strict()
    pinned, example, control, other, early = traces = [Trace().llm().root() for _ in range(5)]
    fleet.send(*traces[:-1])
    fleet.advance(600)
    assert kept(fleet) == {}

    finding = Finding(
        id="f",
        kind=Kind.COHORT_REGRESSION,
        summary="",
        detected_at=fleet.clock.now(),
        cohort={"agent": "support"},
        examples=[example.id],
        controls=[control.id],
    )
    publish_findings(fleet.store, [finding])
    publish_pins(fleet.store, [Pin(trace_id=pinned.id), Pin(trace_id=early.id)])
    fleet.advance(5)
    fleet.send(early)
    fleet.advance(40)
    assert reasons(fleet, *traces) == ["pinned", "cohort_example", "cohort_control", None, "pinned"]
    assert other.id not in kept(fleet)


def test_the_first_matching_rule_decides_before_the_defaults(strict):
    fleet = strict(
        rules=[
            {"name": "vip", "action": "keep", "when": {"tenant": ["acme", 7]}},
            {"name": "probes", "action": "drop", "attributes": {"http.route": "/health"}},
            {"name": "big", "action": "keep", "when": {"input_tokens": {"above": 5000}, "agent": "support"}},
            {"name": "canary", "action": "keep", "attributes": {"canary": True, "retries": {"above": 2}}},
            {"name": "meh", "action": "keep", "when": {"score:q": {"below": 0.7}}},
        ]
    )
    traces = [
        Trace().llm().root({"tenant.id": "7", "http.route": "/health"}),
        Trace().llm(attributes={"http.route": "/health"}).root(error="boom"),
        Trace().llm(6000).root(),
        Trace("other").llm(6000).root(),
        Trace(resource={"canary": True}).llm(attributes={"retries": 3}).root(),
        Trace().llm(attributes={"retries": 3}).root(),
        Trace().llm().root(scores={"q": 0.6}),
    ]
    fleet.send(*traces)
    fleet.advance(40)
    assert reasons(fleet, *traces) == ["vip", None, "big", None, "canary", None, "meh"]


def test_the_baseline_follows_the_consistent_probability_rule(strict):
    fleet = strict(baseline_rate=0.25)
    traces = [Trace().llm().root() for _ in range(100)]
    for trace, digit in zip(traces, "0f" * 5, strict=False):
        trace.spans[-1].trace_state = f"ot=rv:{digit * 14}"
    fleet.send(*traces)
    fleet.advance(40)

    lucky = [t.id for t in traces if randomness(t.id, t.spans[-1].trace_state) >= 0xC0000000000000]
    assert kept(fleet) == dict.fromkeys(lucky, 4.0)


def test_an_earlier_samplers_threshold_is_never_lowered(strict):
    fleet = strict()
    consistent, inconsistent = (Trace().llm().root(error="boom") for _ in range(2))
    consistent.spans[-1].trace_state = "ot=th:c;rv:" + "f" * 14
    inconsistent.spans[-1].trace_state = "ot=th:c;rv:" + "0" * 14
    fleet.send(consistent, inconsistent)
    fleet.advance(40)

    assert (fleet.verdict(consistent).threshold, fleet.verdict(consistent).weight) == (threshold_for(0.25), 4)
    assert (fleet.verdict(inconsistent).kept, fleet.verdict(inconsistent).consistent) == (True, False)


def test_sampling_by_session_keeps_conversations_together(strict):
    fleet = strict(baseline_rate=0.5, by_session=True)
    sessions = [[Trace().llm().root({"session.id": f"s{n}"}) for _ in range(4)] for n in range(30)]
    fleet.send(*[trace for session in sessions for trace in session])
    fleet.advance(40)

    chosen = kept(fleet)
    assert {sum(trace.id in chosen for trace in session) for session in sessions} == {0, 4}


def test_an_outage_is_capped_for_its_own_agent_only_and_weights_add_up(strict):
    fleet = strict(cap_per_minute=50)
    rng = random.Random(1)
    outage = [Trace("down", rng=rng).llm().root(error="boom") for _ in range(300)]
    rare = Trace("up").llm().root(error="boom")
    fleet.send(*outage, rare)
    fleet.advance(40)

    weights = kept(fleet)
    assert weights.pop(rare.id) == 1
    assert 50 < len(weights) < 120
    assert sum(weights.values()) == pytest.approx(300, rel=0.5)


def test_a_cap_lets_through_at_most_twice_its_number_and_starts_again_each_minute():
    caps = Caps()
    chances = [caps.chance(Reason.FAILED, Run(trace_id=str(n)), 100) for n in range(10_000)]
    assert chances[:100] == [1] * 100
    assert sum(chances) < 200
    assert caps.chance(Reason.FAILED, Run(trace_id="", ended_at=60 * 10**9), 100) == 1


def test_revisions_of_a_trace_do_not_use_up_the_cap_of_the_others():
    caps, (first, second, third) = Caps(), (Run(trace_id=name) for name in "abc")
    assert caps.chance(Reason.FAILED, first, 1) == 1
    assert {caps.chance(Reason.FAILED, second, 1) for _ in range(5)} == {1 / 4}
    assert caps.chance(Reason.FAILED, third, 1) == (1 / 3) ** 2


def test_a_revised_verdict_recomputes_the_weight_and_a_keep_is_final(strict):
    fleet = strict(baseline_rate=0.25)
    trace = Trace().llm().root()
    trace.spans[-1].trace_state = "ot=rv:" + "f" * 14
    fleet.send(trace)
    fleet.advance(40)
    assert kept(fleet) == {trace.id: 4}

    fleet.send(trace.llm(parent="ab" * 8))
    fleet.advance(1900)
    assert (reasons(fleet, trace), kept(fleet)) == (["orphans"], {trace.id: 1})

    fleet.send(trace.span("found", span_id="ab" * 8))
    fleet.advance(40)
    assert (fleet.run(trace).state, kept(fleet), fleet.verdict(trace).spans) == ("complete", {trace.id: 1}, 4)


@pytest.mark.parametrize("failures", [100, 20_000])
def test_eight_replicas_keep_the_first_traces_of_the_fleet_and_a_bounded_number_after(failures):
    rng, replicas = random.Random(1), [Caps(1 / 8) for _ in range(8)]
    runs = [Run(trace_id=rng.randbytes(16).hex()) for _ in range(failures)]
    chances = [replicas[slot_of(run.trace_id) // 32].chance(Reason.FAILED, run, 100) for run in runs]
    assert chances[:100] == [1] * 100
    assert sum(chances) < 280
