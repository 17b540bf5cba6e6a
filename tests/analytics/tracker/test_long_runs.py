"""A long open run is revised from its tail. That must cost less than the whole, and show the same."""

import random

import pytest
from prometheus_client import REGISTRY

from fleetlens_analytics.tracker.revision_queue import LONGEST_WAIT, RevisionQueue
from fleetlens_core.clock import SECOND
from testkit.traces import Trace
from tests.support.loops import calling, prose, say

pytestmark = pytest.mark.jobs("tracker")

SHOWN = (
    *("spans", "orphans", "llm_calls", "failed_llm_calls", "tool_calls", "input_tokens", "output_tokens"),
    *("peak_context_tokens", "started_at", "ended_at", "tools", "errors", "doubts", "bounds", "owners"),
    *("finding_kinds", "dimensions", "session_id"),
)


def reading(pages, trace=None):
    trace = trace or Trace()
    for page in pages:
        trace.llm(tokens_so_far(trace)).tool("read", {"page": page}, prose(page, 200))
    return trace


def tokens_so_far(trace):
    return 2000 + 10 * len(trace.spans)


def assembled():
    return REGISTRY.get_sample_value("fleetlens_assembled_steps_total")


def send_last(fleet, trace, count):
    fleet.send(trace.request(trace.spans[-count:]))


def untidy(trace, rng, page):
    """Add one round, which is sometimes unlike the rounds before it."""
    tokens = tokens_so_far(trace)
    match rng.randrange(30):
        case 0:
            trace.llm(error="Rate limit reached").llm(tokens)
        case 1:
            trace.llm(tokens, attributes={"gen_ai.agent.name": f"helper-{page}"})
        case 2:
            trace.llm(None, None)
        case 3:  # a second instrumentation records the same call
            response, start = {"gen_ai.response.id": f"response-{page}"}, trace.now
            trace.llm(tokens, attributes=response).llm(tokens, attributes=response, start=start)
        case 4:  # a slow call that began many steps ago
            trace.llm(tokens, start=trace.now - 60 * SECOND, seconds=61)
        case 5:  # a child of a span that ended long ago
            trace.llm(tokens, parent=trace.spans[0].span_id.hex())
        case _:
            trace.llm(tokens)
    trace.tool("read" if rng.randrange(30) else f"tool-{page}", {"page": page}, prose(page, 200))


@pytest.mark.parametrize("seed", range(2))
def test_an_open_run_shows_the_same_however_its_spans_were_divided(fleet, seed):
    rng, trace = random.Random(seed), reading(range(60))
    fleet.send(trace)
    from_tail = 0
    for part in range(1, 13):
        sent = len(trace.spans)
        for page in range(rng.randint(1, 6)):
            untidy(trace, rng, 100 * part + page)
        before = assembled()
        fleet.send(trace.request(trace.spans[sent:]))
        from_tail += assembled() - before < sent

        at_once = trace.request()
        for span in at_once.resource_spans[0].scope_spans[0].spans:
            span.trace_id = bytes([part]) * 16
        fleet.send(at_once)
        in_parts, whole = fleet.run(trace), fleet.run(f"{part:02x}" * 16)
        assert [getattr(in_parts, name) for name in SHOWN] == [getattr(whole, name) for name in SHOWN]
        assert in_parts.cost_usd == pytest.approx(whole.cost_usd)
    assert from_tail


def test_a_busy_tracker_assembles_each_step_of_a_long_open_run_about_once(open_fleet):
    fleet, trace, before = open_fleet(analytics={"routine_steps_per_second": 1}), Trace(), assembled()
    for first in range(0, 600, 20):
        send_last(fleet, reading(range(first, first + 20), trace), 40)
        fleet.advance(LONGEST_WAIT / SECOND + 20)
        assert fleet.run(trace).spans == len(trace.spans)
    assert assembled() - before < 1.5 * len(trace.spans)


def test_a_loop_late_in_a_long_run_is_found_at_once_and_seen_to_end(open_fleet):
    fleet, trace = open_fleet(analytics={"routine_steps_per_second": 1}), reading(range(150))
    fleet.send(trace)
    for _ in range(4):
        send_last(fleet, trace.llm(tokens_so_far(trace)).tool("lookup", {"id": 7}, "no such order"), 2)
    assert [finding.trace_id for finding in fleet.findings("loop")] == [trace.id]

    send_last(fleet, reading([500], trace), 2)
    assert fleet.run(trace).details["loop"]["looping"] is False


def test_the_context_status_of_a_long_run_follows_its_latest_call(fleet):
    trace = reading(range(100))
    fleet.send(trace)
    before = assembled()
    send_last(fleet, trace.llm(4000), 1)
    [thread] = fleet.run(trace).details["context"]["threads"]
    assert (thread["calls"], thread["tokens"], thread["peak_tokens"]) == (101, 4000, 4000)
    assert assembled() - before < len(trace.spans) / 2


def test_a_ceiling_is_passed_at_once_in_a_long_run(open_fleet):
    fleet, trace = open_fleet(ceilings={"*": {"llm_calls": 101}}), reading(range(100))
    fleet.send(trace)
    send_last(fleet, trace.llm(), 1)
    assert fleet.findings() == []
    send_last(fleet, trace.llm(), 1)
    assert [finding.trace_id for finding in fleet.findings()] == [trace.id]


def test_another_agents_ceiling_does_not_make_a_long_run_dear(open_fleet):
    fleet, trace = open_fleet(ceilings={"other": {"llm_calls": 10}}), reading(range(100))
    fleet.send(trace)
    before = assembled()
    send_last(fleet, trace.llm(4000), 1)
    assert assembled() - before < len(trace.spans) / 2


def test_a_cycle_longer_than_the_tail_is_found_and_seen_to_end_after_many_harmless_firings(open_fleet):
    fleet, trace = open_fleet(analytics={"routine_steps_per_second": 1}), Trace()
    for page in range(200):
        say(reading([page], trace), "ab"[page % 2], prose(1000 + page, 200))
    fleet.send(trace)
    for _ in range(5):
        send_last(fleet, calling([(f"tool-{n}", {}, prose(2000 + n, 200)) for n in range(8)], trace), 16)
    assert fleet.run(trace).details["loop"]["looping"]

    send_last(fleet, reading([500], trace), 2)
    assert not fleet.run(trace).details["loop"]["looping"]


def test_a_thread_that_is_mostly_outside_the_tail_is_warned_in_time(open_fleet):
    fleet, trace = open_fleet(analytics={"routine_steps_per_second": 1}), Trace()
    for turn in range(26):
        for page in range(20 * turn, 20 * turn + 20):
            trace.llm(2000 + 50 * page, model="gpt-4o-mini", attributes={"gen_ai.agent.name": "worker"})
            trace.tool("read", {"page": page}, prose(page, 200))
        if turn == 23:
            fleet.send(trace)
        elif turn > 23:
            send_last(fleet, trace, 40)
        trace.llm(20_000 + 3500 * turn, attributes={"gen_ai.agent.name": "lead"})
        if turn >= 23:
            send_last(fleet, trace, 1)
    assert fleet.run(trace).finding_kinds == ["context_risk"]


def test_a_long_run_shows_the_model_that_most_of_its_calls_now_use(fleet):
    trace = reading(range(50))
    fleet.send(trace)
    for _ in range(7):
        for _ in range(8):
            trace.llm(tokens_so_far(trace), model="gpt-4o-mini")
        send_last(fleet, trace, 8)
    assert fleet.run(trace).model == "gpt-4o-mini"


def test_the_budget_pays_for_a_tail_that_was_not_enough(fleet, monkeypatch):
    trace, charged, done = reading(range(100)), [], RevisionQueue.done
    fleet.send(trace)

    def record(queue, tracked, steps, now):
        charged.append(steps)
        done(queue, tracked, steps, now)

    monkeypatch.setattr(RevisionQueue, "done", record)
    before = assembled()
    send_last(fleet, trace.llm(tokens_so_far(trace)).tool("write", {"page": 1}, prose(500, 200)), 2)
    assert sum(charged) == assembled() - before > len(trace.spans)
