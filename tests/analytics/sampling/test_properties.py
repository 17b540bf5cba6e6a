"""Spans are shuffled, duplicated, delayed and dropped over three collectors, with restarts."""

import math
import random
from collections import defaultdict

import pytest

from fleetlens_analytics.sampling.decision import Decider
from fleetlens_analytics.sampling.reasons import SeenValues
from fleetlens_collector.loader import Loader
from fleetlens_collector.spool.directory import Spool
from fleetlens_collector.spool.job import SpoolJob
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import Outcome, Run, State
from fleetlens_core.queries.spans import read_spans
from fleetlens_core.settings.sampling import SamplingSettings
from testkit.traces import START, Trace

TICK = 10 * MINUTE
HOT_WINDOW = "40m"


def make_traces(rng):
    """Return runs of up to three hours. Their senders lost a few spans."""
    traces = []
    for _ in range(40):
        trace = Trace(rng.choice("ab"), at=START + rng.randrange(60) * MINUTE, rng=rng)
        seconds = rng.choice([1, 60, 600])
        for page in range(rng.randint(1, 9)):
            trace.llm(rng.randint(500, 900), seconds=seconds).tool(
                "read", {"page": page}, f"p{page}", seconds=seconds
            )
        trace.root(error="boom" if rng.random() < 0.25 else None)
        trace.spans[1:] = [span for span in trace.spans[1:] if rng.random() > 0.07]
        traces.append(trace)
    return traces


class Collector:
    def __init__(self, directory, fleet):
        self.directory, self.fleet, self.spool = directory, fleet, None
        self.restart()

    def restart(self):
        if self.spool:
            self.spool.close()
        self.spool = Spool(self.directory, 10**9, self.fleet.clock)
        self.spool.open()
        self.job = SpoolJob(self.spool, Loader(self.fleet.settings, self.fleet.store).load)


def deliver(fleet, traces, rng, directory):
    arrivals = defaultdict(list)
    for trace in traces:
        for span in trace.spans:
            for _ in range(rng.choice([1, 1, 1, 2, 3])):
                delay = rng.choice([0, 0, 0, 1, 2, 9]) * TICK
                arrivals[(span.end_time_unix_nano + delay - START) // TICK].append(trace.request([span]))
    collectors = [Collector(directory / str(n), fleet) for n in range(3)]
    for tick in range(max(arrivals) + 1):
        rng.shuffle(arrivals[tick])
        for n, collector in enumerate(collectors):
            if records := [fleet.record(request) for request in arrivals[tick][n::3]]:
                collector.spool.write(records)
            if rng.random() < 0.1:
                collector.restart()
            loading = rng.random() < 0.7 or tick == max(arrivals)
            while loading and collector.job.tick():
                pass
        if rng.random() < 0.1:
            fleet.restart()
        fleet.advance(TICK / SECOND)
    for collector in collectors:
        collector.spool.close()
    fleet.advance(3 * 3600, every=3600)


def totals(fleet):
    return {
        run.trace_id: (
            run.state,
            run.spans,
            run.orphans,
            run.llm_calls,
            run.tool_calls,
            run.input_tokens,
            run.outcome,
        )
        for run in fleet.runs()
    }


def assert_only_kept_traces_are_stored_whole(fleet, traces):
    assert fleet.store.scalar("SELECT count() FROM hot_spans") == 0
    kept = {trace_id for (trace_id,) in fleet.store.rows("SELECT trace_id FROM verdicts FINAL WHERE kept")}
    assert 0 < len(kept) < len(traces)
    for trace in traces:
        stored = [span.span_id for span in read_spans(fleet.store, trace.id, limit=100)]
        assert stored == (sorted(span.span_id.hex() for span in trace.spans) if trace.id in kept else [])


@pytest.mark.jobs("tracker", "sampler")
def test_shuffled_and_repeated_spans_are_counted_once_and_kept_traces_are_whole(open_fleet):
    fleet = open_fleet(sampling={"baseline_rate": 0, "first_runs": 0, "hot_window": HOT_WINDOW})
    rng = random.Random(1)
    traces = [Trace(rng=rng).llm().tool("read").root(error=error) for error in ("boom", None, "boom", None)]
    requests = 2 * [trace.request([span]) for trace in traces for span in trace.spans]
    rng.shuffle(requests)
    fleet.send(*requests[:10])
    fleet.restart()
    fleet.send(*requests[10:])
    fleet.advance(3600)

    assert [(run.spans, run.llm_calls, run.tool_calls) for run in fleet.runs()] == [(3, 1, 1)] * 4
    assert_only_kept_traces_are_stored_whole(fleet, traces)


@pytest.mark.system
@pytest.mark.jobs("tracker", "links", "baselines", "sampler")
@pytest.mark.parametrize(("seed", "rate"), [(1, 0.0), (2, 0.4)])
def test_kept_traces_are_whole_and_totals_depend_on_neither_order_nor_rate(open_fleet, tmp_path, seed, rate):
    rng = random.Random(seed)
    traces = make_traces(rng)
    orderly = open_fleet(sampling={"baseline_rate": 1})
    orderly.send(*traces)
    orderly.finish()
    fleet = open_fleet(sampling={"baseline_rate": rate, "hot_window": HOT_WINDOW})
    deliver(fleet, traces, rng, tmp_path)

    assert totals(fleet) == totals(orderly)
    assert_only_kept_traces_are_stored_whole(fleet, traces)
    assert any(trace.now - trace.started > 60 * MINUTE and fleet.verdict(trace).kept for trace in traces)


@pytest.mark.parametrize("by_session", [False, True])
def test_weighted_counts_estimate_true_counts_without_bias(by_session):
    """The caps are exceeded, a head sampler runs upstream, and late scores lead to a second verdict."""
    rng = random.Random(3)
    settings = SamplingSettings(baseline_rate=0.1, cap_per_minute=5, by_session=by_session)
    fleets, size = 150, 200
    estimates = defaultdict(list)
    for _ in range(fleets):
        decider = Decider(settings, Learned(), SeenValues())
        weights = dict.fromkeys(("all", "failed", "scored badly"), 0.0)
        for n in range(size):
            run = Run(
                trace_id=rng.randbytes(16).hex(), state=State.COMPLETE, session_id=rng.randbytes(8).hex()
            )
            run.outcome = Outcome.FAILED if n % 4 == 0 else Outcome.OK
            if n % 3 == 0:
                run.trace_state = "ot=th:8"
                if run.trace_id[-14] < "8":
                    continue
            verdict = decider.decide(run, None, (), {})
            run.failing_score, run.version = n % 5 == 0, 1
            verdict = decider.decide(run, verdict, (), {})
            weights["all"] += verdict.weight
            weights["failed"] += verdict.weight * (run.outcome is Outcome.FAILED)
            weights["scored badly"] += verdict.weight * run.failing_score
        for name, weight in weights.items():
            estimates[name].append(weight)

    for name, truth in {"all": size, "failed": size / 4, "scored badly": size / 5}.items():
        mean = sum(estimates[name]) / fleets
        error = math.sqrt(sum((each - mean) ** 2 for each in estimates[name]) / (fleets - 1) / fleets)
        assert abs(mean - truth) < 3.5 * error < 0.15 * truth, name
