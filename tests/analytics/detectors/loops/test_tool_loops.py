import random
import uuid

import pytest

from fleetlens_core.clock import SECOND
from testkit.traces import Trace
from tests.support.loops import Chat, calling, ever_confirmed, ever_flagged, judged, prose, say

STUCK = ("lookup", {"order": "A-7"}, "No such order")
RUNNING = ("job", {"id": 7}, {"state": "RUNNING"})


def ids(count):
    rng = random.Random(2)
    return [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(count)]


def failing(count):
    return f"FAILED tests/test_cart.py::test_total - assert 3 == 4\n{count} failed, 20 passed"


def test_a_repeat_is_reported_with_its_rounds_and_its_waste():
    trace = calling([("greet", {"to": "Ada"}, "Hello"), *[STUCK] * 10])
    lookups = [span for span in trace.spans if span.name.endswith("lookup")]
    assessment = judged(trace)
    (finding,) = assessment.findings
    assert finding.summary == "lookup was called 10 times with the same arguments and the same result."
    assert (finding.subject, finding.confidence) == ("lookup", "high")
    assert finding.onset == lookups[0].start_time_unix_nano
    assert finding.detected_at == lookups[3].end_time_unix_nano
    assert finding.confirmed_at == lookups[8].end_time_unix_nano
    assert finding.evidence["round_span_ids"] == [[span.span_id.hex()] for span in lookups]
    assert finding.evidence["wasted_tokens"] == 9 * 1020
    assert finding.evidence["wasted_seconds"] == 18
    assert finding.wasted_usd == pytest.approx(9 * (1000 * 2.5 + 20 * 10) / 1e6)
    assert assessment.details["loop"]["looping"]


def test_a_finding_keeps_its_identity_as_the_loop_grows_and_the_root_arrives():
    revisions = ever_flagged(calling([STUCK] * 12).root())
    assert len({(f.id, f.subject, f.detected_at) for findings in revisions for f in findings}) == 1


def test_a_run_that_moves_on_keeps_its_finding_but_is_no_longer_looping():
    assessment = judged(calling([*[STUCK] * 5, ("search", {"q": "A-7"}, "Found")]))
    assert len(assessment.findings) == 1
    assert not assessment.details["loop"]["looping"]


def test_a_handful_of_equal_calls_is_only_a_suspicion():
    assessment = judged(calling([STUCK] * 8))
    (finding,) = assessment.findings
    assert (finding.confidence, finding.informational) == ("low", True)
    assert (assessment.details["loop"]["looping"], assessment.details["loop"]["confidence"]) == (True, "low")
    assert assessment.measures["looped"] == 0


def test_a_suspicion_is_withdrawn_when_the_result_changes_or_the_run_ends_well():
    assert not judged(calling([*[STUCK] * 6, (*STUCK[:2], "Shipped on Monday")])).findings
    assert not judged(calling([STUCK] * 6).llm(text="That order does not exist.").root()).findings


def test_a_suspicion_stays_if_the_run_ends_badly_and_a_step_limit_confirms_it():
    def grade(trace):
        (finding,) = judged(trace).findings
        return finding.confidence

    assert grade(calling([STUCK] * 6).llm(text="I'm sorry, I wasn't able to complete this.").root()) == "low"
    assert grade(calling([STUCK] * 6).llm().root(scores={"solved": 0})) == "low"
    assert grade(calling([STUCK] * 6).root(error="Max turns (6) exceeded")) == "high"


def test_a_confirmed_loop_stays_when_the_run_ends_well():
    assessment = judged(calling([STUCK] * 9).llm(text="Here you are.").root())
    assert [finding.confidence for finding in assessment.findings] == ["high"]
    assert assessment.measures["looped"] == 1


def test_withdrawing_a_suspicion_does_not_change_the_id_of_a_confirmed_loop():
    other = ("ping", {"host": "db"}, "unreachable")
    revisions = ever_flagged(calling([*[other] * 5, *[STUCK] * 10]).llm(text="Done.").root())
    assert len({f.id for findings in revisions for f in findings if f.confidence == "high"}) == 1


def test_raising_the_number_of_repeats_also_asks_for_more_proof():
    assert not ever_flagged(calling([STUCK] * 9), repeats=10)
    assert not ever_confirmed(calling([STUCK] * 20), repeats=10)


def test_a_loop_that_resumes_is_one_finding_and_another_loop_is_a_second():
    other = ("ping", {"host": "db"}, "unreachable")
    findings = judged(calling([*[STUCK] * 4, *[other] * 4, *[STUCK] * 5])).findings
    assert [(f.subject, f.evidence["rounds"]) for f in findings] == [("lookup", 9), ("ping", 4)]


@pytest.mark.parametrize("size", [2, 3, 6, 12])
def test_a_cycle_is_caught_in_its_third_round_despite_ids_in_results(size):
    results = [f"blocked by {prose(n % size, 20)} (ref {i})" for n, i in enumerate(ids(3 * size))]
    calls = [(f"step{n % size}", {"n": 1}, result) for n, result in enumerate(results)]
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
    "a repeat after an outage": ("repeat", [*[(*STUCK[:2], "HTTP 503")] * 3, *[STUCK] * 4]),
    "a plan that is only ever rewritten": (
        "repeat",
        [("write_todos", {"todos": prose(n)}, "ok") for n in range(9)],
    ),
}
NOUNS = [
    "apple",
    "birch",
    "cedar",
    "daisy",
    "elder",
    "fern",
    "gorse",
    "hazel",
    "iris",
    "juniper",
    "kelp",
    "larch",
    "maple",
    "nettle",
    "oak",
    "pine",
]
WORDS = [
    "退款",
    "换货",
    "发票",
    "保修",
    "运费",
    "地址",
    "积分",
    "会员",
    "优惠",
    "库存",
    "尺码",
    "颜色",
    "客服",
    "账单",
    "密码",
    "订单",
]
CONFIRMED = {
    "an error that quotes its argument": (
        "same_error",
        [("db", {"q": f"select {n} from t"}, f'Error: column "{n}" is unknown') for n in NOUNS],
    ),
    "searches that find nothing": ("same_result", [("search", {"q": n}, f"Nichts für „{n}“") for n in NOUNS]),
    "searches in a script without spaces": (
        "same_result",
        [("search", {"q": f"{n}政策"}, f"未找到与“{n}政策”相关的结果") for n in WORDS],
    ),
    "an empty list from any tool": ("same_result", [("wiki", {"q": n}, {"treffer": []}) for n in NOUNS]),
    "the same hits with other scores": (
        "same_result",
        [("kb", {"q": n}, {"q": n, "hit": prose(1), "rank": 0.11 + len(n) / 99}) for n in NOUNS],
    ),
    "a build error whose line moves": (
        "same_error",
        [
            call
            for n in range(12)
            for call in (
                ("edit", {"add": prose(n, 5)}, "ok"),
                (
                    "bash",
                    {"cmd": "make"},
                    f"{prose(0)}\ncart.c:{40 + n}:7: error: x undeclared\n {40 + n} | x++",
                ),
            )
        ],
    ),
    "retries with no back-off": ("no_back_off", [(*STUCK[:2], "500 Internal Server Error")] * 11),
    "one ticket created again and again": (
        "repeat",
        [("create_ticket", {"text": prose(0, 8)}, f"Created T-{n + 700}") for n in range(9)],
    ),
}


@pytest.mark.parametrize("case", CONFIRMED)
def test_these_calls_are_a_loop_with_high_confidence(case):
    pattern, calls = CONFIRMED[case]
    found = judged(calling(calls)).findings
    assert [(each.evidence["pattern"], each.confidence) for each in found] == [(pattern, "high")]


@pytest.mark.parametrize("case", LOOPS)
def test_these_calls_are_a_loop(case):
    pattern, calls = LOOPS[case]
    assert [finding.evidence["pattern"] for finding in judged(calling(calls)).findings] == [pattern]


LOOK_ALIKES = {
    "paging": [("list", {"page": n}, f"Page {n}: {NOUNS[n]}") for n in range(15)],
    "a counter that rises": [("progress", {"id": 7}, f"Fortschritt: {n} %") for n in range(40)],
    "paging without arguments": [("more", {"size": 6}, {"ids": ids(90)[n : n + 6]}) for n in range(0, 90, 6)],
    "a batch over UUIDs": [("archive", {"id": i}, "ok") for i in ids(15)],
    "a batch over request ids": [("decide", {"request_id": i, "allow": True}, "ok") for i in ids(15)],
    "a batch over times": [
        ("backfill", {"timestamp": f"2026-01-{n:02}T00:00:00Z", "t": 1}, "ok") for n in range(1, 16)
    ],
    "a queue being drained": [
        c for i in ids(10) for c in (("pop", {"q": 1}, {"id": i}), ("ack", {"id": i}, "ok"))
    ],
    "a look at one file between items": [c for n in range(10) for c in (STUCK, ("fill", {"row": n}, "ok"))],
    "polling": [RUNNING] * 12,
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
    "back-off with a tool": [(*STUCK[:2], {"status": 429}), ("sleep", {"s": 5}, "ok")] * 20,
}


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_these_calls_are_never_a_loop(case):
    assert not ever_flagged(calling(LOOK_ALIKES[case]).llm().root())


AT_MOST_SUSPECTED = {
    "long polling": [RUNNING] * 40,
    "polling in another language": [("estado", {"id": 7}, "en curso")] * 10,
    "scrolling": [("browser", {"action": "scroll down"}, "Gescrollt")] * 40,
    "deleting in chunks": [("run_sql", {"q": "delete from logs limit 500"}, "DELETE 500")] * 30,
    "ids that are not found": [("get_lead", {"id": n}, {"error": "not_found"}) for n in range(30)],
    "a batch that is turned down": [("review", {"claim": n}, {"approved": False}) for n in range(30)],
    "a batch that is scored": [("rate", {"lead": n}, {"score": 0.4}) for n in range(30)],
    "a batch that is acknowledged in another language": [("ablegen", {"n": n}, "erledigt") for n in NOUNS],
    "a second pass over a batch": [("verify_row", {"id": n % 15}, "ok") for n in range(30)],
}


@pytest.mark.parametrize("case", AT_MOST_SUSPECTED)
def test_these_calls_are_never_confirmed_and_leave_no_finding(case):
    trace = calling(AT_MOST_SUSPECTED[case]).llm(text="All done.").root()
    assert not ever_confirmed(trace)
    assert not judged(trace).findings


@pytest.mark.parametrize("names", [NOUNS, WORDS], ids=["latin", "chinese"])
@pytest.mark.parametrize("listed", [True, False])
def test_searches_that_find_nothing_are_a_batch_if_the_agent_was_given_the_list(names, listed):
    chat = Chat("Screen these names: " + (", ".join(names) if listed else "you choose"))
    for name in names:
        chat.calls("search", {"q": name}, "No results")
    assert ever_confirmed(chat.trace) != listed


@pytest.mark.parametrize("result", ["503 Service Unavailable", "en curso"])
@pytest.mark.parametrize("pause", [0, 5])
def test_a_pause_between_equal_calls_makes_them_an_outage_or_a_wait(result, pause):
    chat = Chat("Fetch the invoice")
    for _ in range(12):
        chat.calls("invoice", {"id": 7}, result, pause=pause)
    assert bool(judged(chat.trace).findings) == (pause == 0)


@pytest.mark.parametrize("moves_on", [True, False])
def test_equal_results_are_no_loop_while_the_page_in_the_prompt_moves_on(moves_on):
    chat = Chat("Find the last page")
    for noun in NOUNS:
        chat.hears(f"The page shows {noun if moves_on else 'a form'}").calls(
            "act", {"ref": 3}, "Error: stale"
        )
    assert bool(ever_flagged(chat.trace)) != moves_on


def test_a_result_that_is_passed_back_as_a_user_message_is_not_a_new_question():
    trace = Trace()
    for noun in NOUNS:
        error = f"Error: the table {noun} is unknown"
        say(trace.tool("db", {"q": noun}, error), "analyst", None, task=f"Observation: {error}")
    assert ever_confirmed(trace)


def test_reading_the_same_files_after_each_compaction_is_a_loop_unless_work_follows():
    def compacting(works):
        trace, summary = Trace(), "Fix the export job."
        for n in range(8):
            chat = (
                Chat(summary, trace)
                .calls("read", {"path": "a"}, prose(1))
                .calls("read", {"path": "b"}, prose(2))
            )
            if works:
                chat.calls("edit", {"line": n}, "ok")
            summary = prose(10 + n)
            chat.hears("Summarise the conversation.").says(summary)
        return trace

    assert ever_confirmed(compacting(works=False))
    assert not ever_flagged(compacting(works=True))


def test_polling_is_a_loop_beyond_its_budget():
    assert not judged(calling([RUNNING] * 10), poll_budget=10).findings
    (finding,) = judged(calling([RUNNING] * 11), poll_budget=10).findings
    assert (finding.evidence["pattern"], finding.confidence) == ("polling", "high")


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
        say(trace, "support", None, task=f"What about {NOUNS[n]}?").tool(*STUCK).llm(text=f"Answer {n}")
    assert not ever_flagged(trace)


@pytest.mark.jobs("tracker", "incidents", "sampler")
def test_a_suspected_run_is_kept_but_joins_no_incident_until_it_is_confirmed(fleet):
    trace = calling([STUCK] * 5)
    fleet.send(trace)
    assert fleet.store.rows("SELECT kept FROM verdicts") == [(True,)]
    assert not fleet.store.rows("SELECT id FROM incidents")
    fleet.send(calling([STUCK] * 5, trace))
    assert fleet.store.rows("SELECT DISTINCT kind FROM incidents") == [("loop",)]


@pytest.mark.jobs("tracker", "baselines")
def test_a_tool_that_healthy_runs_repeat_is_no_longer_suspected_but_a_proved_loop_is_never_learned(fleet):
    poll = ("estado", {"id": 7}, "en curso")
    healthy = [calling([*[poll] * 14, (*poll[:2], "listo")]).llm(text="Listo.").root() for _ in range(10)]
    fleet.send(*healthy, *(calling([STUCK] * 10).llm(text="Listo.").root() for _ in range(10)))
    fleet.finish()
    later = [calling(calls, Trace(at=fleet.clock.now())) for calls in ([poll] * 14, [poll] * 29, [STUCK] * 9)]
    fleet.send(*later)
    assert [fleet.run(trace).details.get("loop", {}).get("confidence") for trace in later] == [
        None,
        "high",
        "high",
    ]


@pytest.mark.jobs("tracker")
def test_a_loop_is_seen_through_the_whole_pipeline_before_the_root_arrives(fleet):
    trace = calling([STUCK] * 5)
    fleet.send(trace)
    (early,) = fleet.findings("loop")
    assert fleet.run(trace).state == "open"
    assert fleet.run(trace).details["loop"]["looping"]
    fleet.send(calling([STUCK] * 5, trace).root())
    fleet.finish()
    (late,) = fleet.findings("loop")
    assert (late.id, late.detected_at, late.evidence["rounds"]) == (early.id, early.detected_at, 10)


def test_a_long_call_between_polls_is_a_wait_whatever_its_name():
    trace = Trace()
    for _ in range(15):
        trace.llm().tool("attendre", {"secondes": 60}, "fait", seconds=60)
        trace.llm().tool("etat", {"id": 7}, "en cours")
    assert not ever_confirmed(trace)
