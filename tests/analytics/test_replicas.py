"""Replicas that divide the slots store and send exactly what a lone replica does."""

import random
from collections import Counter

import pytest

from fleetlens_analytics import pipeline
from fleetlens_analytics.sampling.decision import Decider
from fleetlens_analytics.sampling.reasons import SeenValues
from fleetlens_analytics.sampling.sweep import Sweep
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.slots import ALL_SLOTS, TURN, Slots
from fleetlens_core.model.verdict import Pin, Reason
from fleetlens_core.queries.pins import publish_pins
from fleetlens_core.queries.sweep import hot_partitions
from fleetlens_core.queries.verdicts import publish_verdicts
from testkit.backend import Backend
from testkit.traces import Trace
from tests.analytics.runs.test_links import copy_of, run_with, score

HALVES = Slots.share(0, 2), Slots.share(1, 2)
THIRDS = [Slots.share(n, 3) for n in range(3)]
SAMPLING = {"baseline_rate": 0, "first_runs": 0, "hot_window": "10m"}


def assign(fleet, *shares, only=None):
    """Replace the fleet's jobs with new ones for these shares."""
    replicas = [pipeline.slot_jobs(fleet.settings, fleet.store, slots, send=True) for slots in shares]
    fleet.restart()
    jobs = [job for stage in zip(*replicas, strict=True) for job in stage]
    fleet.simulation.jobs = [job for job in jobs if only is None or job.name in only]


def outcome(open_fleet, first, later):
    """Send the same traffic each time. The slots go from `first` to `later` while the runs are open."""
    rng = random.Random(1)
    healthy = [Trace(rng=rng).llm().llm().root(error="boom" if n % 3 else None) for n in range(15)]
    looping = [Trace(rng=rng) for _ in range(3)]
    for trace in looping:
        for _ in range(12):
            trace.tool("read", {"page": 1}, error="locked")
        trace.root()
    traces = healthy + looping
    with Backend("http") as backend:
        destinations = [{"endpoint": backend.endpoint, "protocol": "http"}]
        fleet = open_fleet(
            sampling=SAMPLING | {"baseline_rate": 0.3}, forwarding={"destinations": destinations}
        )
        assign(fleet, *first)
        fleet.send(*(trace.request(trace.spans[:-2]) for trace in traces))
        assign(fleet, *later)
        publish_pins(fleet.store, [Pin(trace_id=trace.id) for trace in healthy[:6]])
        fleet.send(*(trace.request(trace.spans[-2:]) for trace in traces))
        fleet.advance(40)
        fleet.advance(21 * 60)
        fleet.advance(4 * 60, every=60)
        rows = fleet.store.rows
        return {
            "runs": sorted((run.trace_id, run.state, run.spans, run.outcome) for run in fleet.runs()),
            "findings": sorted((each.trace_id, each.kind, each.confidence) for each in fleet.findings()),
            "verdicts": rows("SELECT trace_id, kept, reason, weight, final FROM verdicts FINAL ORDER BY ALL"),
            "hot": rows("SELECT span_id FROM hot_spans"),
            "kept": [span_id for (span_id,) in rows("SELECT span_id FROM spans ORDER BY span_id")],
            "forwarded": sorted(span.span_id.hex() for span in backend.spans),
        }


def test_replicas_give_the_results_of_one_even_if_one_dies_midway(open_fleet):
    lone = outcome(open_fleet, [ALL_SLOTS], [ALL_SLOTS])
    assert (len(lone["runs"]), len(lone["findings"]), lone["hot"]) == (18, 3, [])
    assert 0 < len(lone["kept"]) < sum(spans for _, _, spans, _ in lone["runs"])
    assert lone["forwarded"] == lone["kept"]

    survivors = [THIRDS[0] | Slots(range(128, 170)), THIRDS[2] | Slots(range(85, 128))]
    assert outcome(open_fleet, THIRDS, survivors) == lone


def test_calls_and_scores_are_linked_across_slots_and_turns(open_fleet):
    fleet = open_fleet()
    assign(fleet, *HALVES, only=("tracker", "links"))
    originals = [run_with(str(n)) for n in range(8)]
    copies = [copy_of(str(n))[1] for n in range(8)]
    fleet.advance((TURN - fleet.clock.now() % TURN) / SECOND - 1)
    had_turn = HALVES[0].has_turn(fleet.clock.now())
    fleet.send(*originals[:6], *copies[4:], score("7", 0.5, fleet.clock.now()))
    assert HALVES[0].has_turn(fleet.clock.now()) != had_turn
    fleet.send(*originals[6:], *copies[:4])
    fleet.advance(2)

    assert {run.trace_id for run in fleet.runs()} == {trace.id for trace in originals}
    assert fleet.run(originals[7]).scores == {"q": 0.5}


@pytest.mark.parametrize("replicas", [2, 3, 8])
def test_each_turn_goes_to_one_replica_and_they_get_equally_many(replicas):
    shares = [Slots.share(n, replicas) for n in range(replicas)]
    turns = Counter(share for turn in range(24) for share in shares if share.has_turn(turn * TURN))
    assert turns.total() == 24
    assert all(abs(turns[share] - 24 / replicas) <= 1 for share in shares)


@pytest.fixture
def due(open_fleet):
    """A fleet with a partition to sweep, the half whose turn that is, the other half, and a dropped trace."""
    fleet = open_fleet(sampling=SAMPLING)
    sweeper, other = HALVES if HALVES[0].has_turn(fleet.clock.now()) else HALVES[::-1]
    trace = next(each for each in iter(Trace, None) if other.owns(each.id)).llm().root()
    assign(fleet, ALL_SLOTS, only=("tracker", "sampler"))
    fleet.send(trace)
    fleet.advance(60)
    assert not fleet.verdict(trace).kept
    return fleet, sweeper, other, trace


def stored(fleet):
    return [fleet.store.scalar(f"SELECT count() FROM {table}") for table in ("hot_spans", "spans")]


def test_a_partition_waits_for_the_slots_of_a_dead_replica(due):
    fleet, sweeper, other, trace = due
    publish_pins(fleet.store, [Pin(trace_id=trace.id)])
    assign(fleet, ALL_SLOTS, only=("tracker",))
    tracker = fleet.job("tracker")
    assign(fleet, sweeper, only=("sampler",))
    fleet.simulation.jobs.insert(0, tracker)
    fleet.advance(60 * 60, every=20 * 60)
    assert (stored(fleet), fleet.verdict(trace).final) == ([2, 0], False)

    assign(fleet, sweeper | other, only=("tracker", "sampler"))
    fleet.advance(60)
    assert stored(fleet) == [0, 2]


@pytest.mark.parametrize("made_final", [False, True])
def test_a_keep_that_another_replica_was_deciding_during_the_sweep_gets_its_spans(due, made_final):
    fleet, sweeper, other, trace = due
    decider = Decider(fleet.settings.sampling, Learned(), SeenValues())
    keep = decider.decide(fleet.run(trace), fleet.verdict(trace), [Reason.PINNED], {})
    assign(fleet, other, sweeper, only=("tracker", "sampler"))
    fleet.advance(21 * 60)
    jobs = fleet.simulation.jobs
    fleet.simulation.jobs = [job for job in jobs if job is not jobs[2]]  # the other sampler is in a slow tick
    fleet.advance(5 * 60, every=100)
    assert (stored(fleet), fleet.verdict(trace).final) == ([2, 0], True)

    keep.final = made_final  # as the sweep of a later partition would
    publish_verdicts(fleet.store, [keep])
    fleet.simulation.jobs = jobs
    fleet.advance(60)
    assert stored(fleet) == [0, 2]


def test_a_replica_that_wakes_up_in_the_middle_of_a_sweep_loses_no_span(open_fleet):
    fleet = open_fleet(sampling=SAMPLING)
    assign(fleet, ALL_SLOTS, only=("tracker", "sampler"))
    running = Trace().llm()
    fleet.send(running, *(Trace().llm().root(error="boom") for _ in range(4)))
    fleet.advance(60)
    assign(fleet, ALL_SLOTS, only=("tracker",))
    fleet.advance(21 * 60)
    paused = Sweep(fleet.settings, fleet.store, traces_per_page=2)
    assert paused.advance(fleet.clock.now())
    assign(fleet, *HALVES, only=("tracker", "sampler"))
    fleet.advance(4 * 60, every=60)
    assert min(hot_partitions(fleet.store)) > fleet.clock.now() - 15 * MINUTE

    while paused.advance(fleet.clock.now()):
        pass
    assert fleet.store.scalar("SELECT uniqExact(SpanId) FROM otel_traces") == 9
