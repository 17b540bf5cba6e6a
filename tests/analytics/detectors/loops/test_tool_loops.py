import random
import uuid

import pytest

from fleetlens_core.clock import SECOND
from testkit.traces import Trace
from tests.support.loops import calling, ever_flagged, judged, say

STUCK = ("lookup", {"order": "A-7"}, "No such order")
RUNNING = ("job", {"id": 7}, {"state": "RUNNING"})


def ids(count):
    rng = random.Random(2)
    return [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(count)]


def failing(count):
    return f"FAILED tests/test_cart.py::test_total - assert 3 == 4\n{count} failed, 20 passed"


def test_a_repeat_is_reported_with_its_rounds_and_its_waste():
    trace = calling([("greet", {"to": "Ada"}, "Hello"), *[STUCK] * 6])
    lookups = [span for span in trace.spans if span.name.endswith("lookup")]
    assessment = judged(trace)
    (finding,) = assessment.findings
    assert finding.summary == "lookup was called 6 times with the same arguments and the same result."
    assert (finding.subject, finding.confidence) == ("lookup", "high")
    assert finding.onset == lookups[0].start_time_unix_nano
    assert finding.detected_at == lookups[3].end_time_unix_nano
    assert finding.evidence["round_span_ids"] == [[span.span_id.hex()] for span in lookups]
    assert finding.evidence["wasted_tokens"] == 5 * 1020
    assert finding.evidence["wasted_seconds"] == 10
    assert finding.wasted_usd == pytest.approx(5 * (1000 * 2.5 + 20 * 10) / 1e6)
    assert assessment.details["loop"]["looping"]


def test_a_finding_keeps_its_identity_as_the_loop_grows_and_the_root_arrives():
    revisions = ever_flagged(calling([STUCK] * 9).root())
    assert len({(f.id, f.subject, f.detected_at) for findings in revisions for f in findings}) == 1


def test_a_run_that_moves_on_keeps_its_finding_but_is_no_longer_looping():
    assessment = judged(calling([*[STUCK] * 5, ("search", {"q": "A-7"}, "Found")]))
    assert len(assessment.findings) == 1
    assert not assessment.details["loop"]["looping"]


def test_a_loop_that_resumes_is_one_finding_and_another_loop_is_a_second():
    other = ("ping", {"host": "db"}, "unreachable")
    findings = judged(calling([*[STUCK] * 4, *[other] * 4, *[STUCK] * 5])).findings
    assert [(f.subject, f.evidence["rounds"]) for f in findings] == [("lookup", 9), ("ping", 4)]


@pytest.mark.parametrize("size", [2, 3, 6, 12])
def test_a_cycle_is_caught_in_its_third_round_despite_ids_in_results(size):
    calls = [(f"step{n % size}", {"n": 1}, f"blocked (ref {i})") for n, i in enumerate(ids(3 * size))]
    assert not judged(calling(calls[:-1])).findings
    (finding,) = judged(calling(calls)).findings
    assert (finding.evidence["pattern"], finding.evidence["rounds"]) == ("cycle", 3)
    assert len(finding.evidence["steps"]) == size


def test_a_loop_is_caught_with_spans_missing_and_each_parent_still_open():
    trace = Trace()
    for n in range(8):
        trace.llm().tool(*STUCK, parent=f"{n + 1:016x}")
    del trace.spans[5:8]
    assert len(judged(trace).findings) == 1


def test_evidence_stays_small_however_long_the_loop():
    (finding,) = judged(calling([STUCK] * 1000)).findings
    assert (finding.evidence["rounds"], len(finding.evidence["round_span_ids"])) == (1000, 30)


LOOPS = {
    "a request id in the arguments": (
        "repeat",
        [("find", {"q": "x", "request_id": i}, "No match") for i in ids(5)],
    ),
    "fresh thoughts in between": (
        "repeat",
        [call for n in range(5) for call in (("think", {"thought": f"idea {n}"}, "ok"), STUCK)],
    ),
    "one error for varying arguments": (
        "same_error",
        [("sql", {"q": f"select {n}"}, "Error: permission denied for table users") for n in range(6)],
    ),
    "edits that never change the failure": (
        "same_error",
        [c for n in range(8) for c in (("edit", {"line": n}, "ok"), ("run_tests", {"all": 1}, failing(1)))],
    ),
    "an edit that is undone and redone": (
        "cycle",
        [
            c
            for n in range(7)
            for c in (("edit", {"to": n % 2}, "ok"), ("run_tests", {"all": 1}, failing(n % 2 + 1)))
        ],
    ),
    "a refusal between polls": ("cycle", [RUNNING, ("cancel", {"id": 7}, "Error: not allowed")] * 4),
    "a job that has already ended": ("repeat", [("job", {"id": 7}, {"state": "FAILED"})] * 5),
    "a job that is complete": ("repeat", [("job_status", {"id": 7}, {"state": "COMPLETED"})] * 5),
    "a job that does not exist": ("repeat", [("job_status", {"id": 7}, "No such job")] * 5),
    "the status of an order": ("repeat", [("order_status", {"id": 7}, {"status": "shipped"})] * 5),
    "a repeat after an outage": ("repeat", [*[(*STUCK[:2], "HTTP 503")] * 5, *[STUCK] * 4]),
}


@pytest.mark.parametrize("case", LOOPS)
def test_these_calls_are_a_loop(case):
    pattern, calls = LOOPS[case]
    assert [finding.evidence["pattern"] for finding in judged(calling(calls)).findings] == [pattern]


LOOK_ALIKES = {
    "paging": [("list", {"page": n}, f"Page {n}") for n in range(15)],
    "paging without arguments": [("more", {"size": 6}, {"ids": ids(90)[n : n + 6]}) for n in range(0, 90, 6)],
    "a batch over UUIDs": [("archive", {"id": i}, "ok") for i in ids(15)],
    "a batch over request ids": [("decide", {"request_id": i, "allow": True}, "ok") for i in ids(15)],
    "a batch over times": [
        ("backfill", {"timestamp": f"2026-01-{n:02}T00:00:00Z", "t": 1}, "ok") for n in range(1, 16)
    ],
    "a batch that finds nothing": [("search", {"q": f"name {n}"}, "No results") for n in range(15)],
    "a batch that is turned down": [("review", {"claim": n}, {"approved": False}) for n in range(15)],
    "a batch that is scored": [("rate", {"lead": n}, {"score": 0.4}) for n in range(15)],
    "a queue being drained": [
        c for i in ids(10) for c in (("pop", {"q": 1}, {"id": i}), ("ack", {"id": i}, "ok"))
    ],
    "a look at one file between items": [c for n in range(10) for c in (STUCK, ("fill", {"row": n}, "ok"))],
    "polling": [RUNNING] * 40,
    "polling in other words": [("render", {"id": 7}, {"phase": "transcoding"})] * 12,
    "polling in words of its own": [("getJobStatus", {"id": 7}, {"status": "en cours"})] * 12,
    "polling two jobs": [RUNNING, ("job", {"id": 8}, "queued")] * 12,
    "polling and reading a log": [RUNNING, ("log", {"id": 7}, "booted")] * 12,
    "polling with a growing sleep": [c for n in range(12) for c in (("sleep", {"s": n}, "ok"), STUCK)],
    "waiting for a server": [("bash", {"cmd": "sleep 5; curl db"}, "Error: connection refused")] * 12,
    "edit and test": [
        c
        for n in range(12)
        for c in (("edit", {"line": n}, "ok"), ("run_tests", {"all": 1}, failing(12 - n)))
    ],
    "debugging one failure": [
        c for n in range(6) for c in (("edit", {"line": n}, "ok"), ("run_tests", {"all": 1}, failing(1)))
    ],
    "a try and two retries": [(*STUCK[:2], "Error: busy")] * 3,
    "back-off": [(*STUCK[:2], {"status": 429})] * 12,
    "back-off with a fresh login": [("login", {"as": "me"}, "welcome"), (*STUCK[:2], "502 Bad Gateway")] * 8,
}


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_these_calls_are_never_a_loop(case):
    assert not ever_flagged(calling(LOOK_ALIKES[case]).llm().root())


def test_polling_is_a_loop_beyond_its_budget():
    assert not judged(calling([RUNNING] * 10), poll_budget=10).findings
    (finding,) = judged(calling([RUNNING] * 11), poll_budget=10).findings
    assert finding.evidence["pattern"] == "polling"


def test_an_ignored_tool_may_repeat():
    assert not judged(calling([STUCK] * 9), ignore_tools=["lookup"]).findings


@pytest.mark.parametrize(
    ("error", "loops"), [("no such table (trace {})", 1), ("503 Service Unavailable {}", 0)]
)
def test_errors_count_without_content_unless_they_are_an_outage(error, loops):
    trace = Trace()
    for each in ids(7):
        trace.llm().tool("sql", error=error.format(each))
    assert len(judged(trace).findings) == loops


@pytest.mark.parametrize("overlap", [True, False])
def test_equal_calls_in_one_turn_are_not_a_loop(overlap):
    trace = Trace().llm()
    start = trace.now if overlap else None
    for _ in range(8):
        trace.tool(*STUCK, start=start)
    assert not ever_flagged(trace.llm().root())


def test_sub_agents_side_by_side_may_each_make_the_same_call():
    trace = Trace()
    for n in range(8):
        start, parent = trace.started + n * SECOND, f"{n + 1:016x}"
        trace.llm(parent=parent, start=start).tool(*STUCK, parent=parent, start=start + SECOND)
        trace.llm(parent=parent, start=start + 2 * SECOND, seconds=20)
    assert not ever_flagged(trace)


def test_each_new_question_may_need_the_same_call():
    trace = Trace()
    for n in range(8):
        say(trace, "support", None, task=f"Question {n}").tool(*STUCK).llm(text=f"Answer {n}")
    assert not ever_flagged(trace)


@pytest.mark.jobs("tracker")
def test_a_loop_is_seen_through_the_whole_pipeline_before_the_root_arrives(fleet):
    trace = calling([STUCK] * 5)
    fleet.send(trace)
    (early,) = fleet.findings("loop")
    assert fleet.run(trace).state == "open"
    assert fleet.run(trace).details["loop"]["looping"]
    fleet.send(calling([STUCK] * 3, trace).root())
    fleet.finish()
    (late,) = fleet.findings("loop")
    assert (late.id, late.detected_at, late.evidence["rounds"]) == (early.id, early.detected_at, 8)
