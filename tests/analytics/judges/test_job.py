import logging
import threading

import pytest
from prometheus_client import REGISTRY

from fleetlens_analytics.erasure.job import request_erasure, run_round
from fleetlens_analytics.judges import caller as caller_module
from fleetlens_analytics.judges.caller import MAX_REASON_CHARS, Caller, wait_for_an_answer
from fleetlens_analytics.judges.job import Judges
from fleetlens_analytics.judges.steering import Choice
from fleetlens_core.clock import HOUR
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.erasure import Target
from fleetlens_core.queries.summaries.incident_runs import count_traffic
from fleetlens_core.settings import Settings
from testkit.api import api_client
from testkit.judge import StandInJudge, completion, fail_wrong_answers
from testkit.traces import START, Trace
from tests.support.judges import add_judges, answered, close_and_judge

pytestmark = pytest.mark.jobs("tracker")
KEY = "judge-key-0123"
AWS_KEY = "AKIA" + "ABCDEFGHIJKLMNOP"


@pytest.fixture
def judge():
    with StandInJudge() as server:
        yield server


def usage(fleet):
    return api_client(fleet).get("/api/v1/judges").json()["items"][0]


def drain(caller):
    while caller.can_start or caller.in_progress:
        caller.start_calls()
        wait_for_an_answer([caller], None)
        caller.save_results(None)


def test_a_judge_scores_a_run_and_gives_its_reason(open_fleet, judge):
    prices = {"small": {"input_price": 1, "output_price": 10}}
    fleet = add_judges(open_fleet(judges=[judge.settings(api_key=KEY)], models=prices))
    good, bad = answered(), answered("WRONG")
    close_and_judge(fleet, good, bad)

    assert (fleet.run(good).scores, fleet.run(bad).scores) == ({"resolved": 1}, {"resolved": 0})
    api = api_client(fleet)
    [score] = api.get(f"/api/v1/runs/{bad.id}").json()["scores"]
    assert (score["source"], score["reason"], score["chance"]) == ("judge", "It is wrong.", 1)
    assert judge.paths == ["/v1/chat/completions"] * 2
    assert judge.headers[0]["authorization"] == f"Bearer {KEY}"
    assert (judge.requests[0]["model"], judge.requests[0]["stream"]) == ("small", False)
    used = usage(fleet)
    assert (used["calls"], used["scored"], used["input_tokens"]) == (2, 2, 2000)
    assert used["cost_usd"] == pytest.approx(0.0022)
    assert "2 of 100 allowed" in api.get("/judges").text


def test_secrets_reach_neither_the_judge_nor_its_stored_reason(open_fleet, judge):
    reason = f"<script>{KEY} {AWS_KEY} \x1b[2J" + "long " * 1000
    judge.reply = lambda _: (200, {}, completion({"reason": reason, "pass": False}))
    fleet = add_judges(open_fleet(judges=[judge.settings(api_key=KEY)]))
    close_and_judge(fleet, trace := answered(f"Use {AWS_KEY}."))

    [score] = fleet.run(trace).score_details
    assert AWS_KEY not in str(judge.requests)
    assert score.reason.startswith("<script>[REDACTED] [REDACTED] [2Jlong")
    assert len(score.reason) == MAX_REASON_CHARS
    assert "&lt;script&gt;[REDACTED]" in api_client(fleet).get(f"/runs/{trace.id}").text


def test_failures_give_no_score_and_are_counted_by_cause(open_fleet, judge, caplog):
    def trickle():
        while not judge.closing.wait(0.02):
            yield b" "

    replies = {
        "ask-slow": lambda: (200, {}, trickle()),
        "ask-busy": lambda: (429, {"retry-after": "1"}, KEY.encode()),
        "ask-moved": lambda: (307, {"location": f"{judge.url}/elsewhere"}, b""),
        "ask-prose": lambda: (200, {}, completion("Looks fine to me.")),
        "ask-huge": lambda: (200, {}, b" " * 2**21),
    }

    def reply(request):
        found = [each for word, each in replies.items() if word in str(request)]
        return found[0]() if found else fail_wrong_answers(request)

    judge.reply = reply
    labels = {"judge": "flaky", "result": "bad_answer"}
    fleet = add_judges(open_fleet(judges=[judge.settings(name="flaky", timeout="1s", api_key=KEY)]))
    with caplog.at_level(logging.DEBUG):
        close_and_judge(fleet, answered(), *(answered(question=word) for word in replies))
        fleet.advance(20, every=10)

    used = usage(fleet)
    causes = "timeout", "rate_limited", "http_error", "bad_answer", "too_large"
    assert used["failures"] == dict.fromkeys(causes, 1)
    assert (used["calls"], used["scored"], used["calls_in_last_hour"], used["cost_usd"]) == (6, 1, 6, None)
    assert set(judge.paths) == {"/v1/chat/completions"}
    assert sum(bool(run.scores) for run in fleet.runs()) == 1
    assert REGISTRY.get_sample_value("fleetlens_judge_runs_total", labels) == 1
    assert "gave no score" in caplog.text
    assert KEY not in caplog.text + str(used) + api_client(fleet).get("/judges").text


def test_a_tick_does_not_wait_for_a_judge_that_hangs(open_fleet, judge, monkeypatch):
    release = threading.Event()
    judge.reply = lambda request: release.wait(60) and fail_wrong_answers(request)
    fleet = open_fleet(judges=[judge.settings()])
    close_and_judge(fleet, answered())
    job = Judges(fleet.settings, fleet.store)
    monkeypatch.setattr(fleet.clock, "simulated", False)

    assert job.tick() is False
    assert usage(fleet)["pending"] == 1
    release.set()


def test_the_cap_holds_across_restarts_erasures_and_failures(open_fleet, judge):
    judge.reply = lambda _: (500, {}, b"")
    fleet = open_fleet(judges=[judge.settings(runs_per_hour=3)])
    close_and_judge(fleet, *(traces := [answered() for _ in range(6)]))

    def restart_and_ask(about):
        caller = Caller(fleet.settings.judges[0], fleet.settings, fleet.store)
        caller.queue.extend(Choice(trace.id, 1) for trace in about)
        drain(caller)
        return len(judge.requests)

    assert restart_and_ask(traces[:2]) == 2
    run_round(fleet.store, fleet.settings, request_erasure(fleet.store, Target.TRACE, traces[0].id))
    assert restart_and_ask(traces) == 3
    fleet.advance(3590)
    assert restart_and_ask(traces) == 3
    fleet.advance(20)
    assert restart_and_ask(traces) == 6


def test_two_leaders_that_take_the_last_calls_at_once_stay_within_the_cap(open_fleet, judge, monkeypatch):
    fleet = open_fleet(judges=[judge.settings(runs_per_hour=2)])
    close_and_judge(fleet, *(traces := [answered() for _ in range(2)]))
    first, second = callers = [
        Caller(fleet.settings.judges[0], fleet.settings, fleet.store) for _ in range(2)
    ]
    for caller in callers:
        caller.queue.extend(Choice(trace.id, 1) for trace in traces)
    save = caller_module.save_calls

    def let_the_other_go_first(store, calls):
        monkeypatch.setattr(caller_module, "save_calls", save)
        drain(second)
        save(store, calls)

    monkeypatch.setattr(caller_module, "save_calls", let_the_other_go_first)
    drain(first)
    assert len(judge.requests) == usage(fleet)["calls_in_last_hour"] == 2


def test_a_run_gets_one_chance_whatever_happens_to_it_later(open_fleet, judge):
    fleet = add_judges(open_fleet(judges=[judge.settings(runs_per_hour=4)]))
    close_and_judge(fleet, *(traces := [answered() for _ in range(8)]))
    scores = [{"trace_id": trace.id, "name": "thumbs", "value": 0} for trace in traces]
    api_client(fleet).post("/api/v1/scores", json=scores).raise_for_status()
    fleet.advance(5)
    fleet.advance(2 * 3600, every=1800)

    assert len(judge.requests) == 2
    assert [run.measures["judge_chance:resolved"] for run in fleet.runs() if "resolved" in run.scores] == [
        0.25
    ] * 2


def test_a_restart_remembers_which_release_is_new_and_judges_no_run_twice(open_fleet, judge):
    fleet = add_judges(open_fleet(judges=[judge.settings(runs_per_hour=8)]))
    close_and_judge(fleet, answered())
    fleet.restart()
    add_judges(fleet).advance(5)
    assert len(judge.requests) == 1

    fleet.advance(2 * 3600)
    fleet.restart()
    now = fleet.clock.now()
    close_and_judge(
        add_judges(fleet), new := answered(version="v2", at=now), *(answered(at=now) for _ in range(39))
    )
    chances = {run.trace_id: run.measures.get("judge_chance:resolved") for run in fleet.runs()[1:]}
    assert chances.pop(new.id) == 1
    assert [each for each in chances.values() if each] == [pytest.approx(3 / 39)] * 3


def test_a_run_without_content_costs_no_call(open_fleet, judge):
    fleet = add_judges(open_fleet(judges=[judge.settings()]))
    close_and_judge(fleet, Trace().llm().tool("search").root())
    assert (judge.requests, usage(fleet)["skipped"], usage(fleet)["calls"]) == ([], {"no_content": 1}, 0)


def test_a_judges_score_makes_no_finding_no_blame_and_no_series_that_could_stop(open_fleet, judge):
    fleet = add_judges(open_fleet(judges=[judge.settings()]))
    close_and_judge(fleet, trace := answered("I have completed the task successfully. WRONG"))

    assert fleet.run(trace).failing_score
    assert "environment_failure" not in fleet.run(trace).measures
    assert fleet.findings() == []
    assert {count.score for count in count_traffic(fleet.store, START, START + HOUR, 10)} == {""}


@pytest.mark.parametrize(
    ("changes", "others", "message"),
    [
        ({}, {"redaction": {"store_content": False}}, "store_content is false"),
        ({"url": "localhost:11434"}, {}, "must be a URL"),
        ({"url": "http://me:secret@localhost/v1"}, {}, "use api_key"),
        ({"parameters": {"stream": True}}, {}, "sets stream itself"),
    ],
)
def test_unusable_settings_are_refused(judge, changes, others, message):
    with pytest.raises(ValueError, match=message):
        Settings.model_validate({"judges": [judge.settings(**changes)], **others})


def test_a_missing_key_stops_the_start(open_store, judge):
    with pytest.raises(FleetlensError, match="resolved has no api_key: NO_SUCH_KEY is missing"):
        Judges(*open_store(judges=[judge.settings(api_key={"env": "NO_SUCH_KEY"})]))
