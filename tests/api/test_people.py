"""People's scores, and how well symptoms and judges agree with them and with graders."""

from contextlib import closing

import pytest

from fleetlens_analytics.runs.scores import apply_scores
from fleetlens_core.clock import SimulatedClock
from fleetlens_core.model.judge_call import JudgeCall, Result
from fleetlens_core.model.run import Run, State
from fleetlens_core.model.score import Score, Source
from fleetlens_core.queries.scores import publish_scores
from fleetlens_core.queries.summaries import insert_summaries
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import OverLimitError
from fleetlens_core.store.migrations import migrate
from testkit.api import api_client
from testkit.clickhouse import front
from testkit.traces import START, Trace
from tests.support.chats import ANSWER, REFUSAL, Chat
from tests.support.pages import Page, visit

pytestmark = pytest.mark.jobs("tracker")

CELLS = ("flagged_bad", "flagged_good", "unflagged_bad", "unflagged_good")


def closed(fleet, *traces):
    fleet.send(*traces)
    fleet.finish()
    return traces


def mark(api, trace, label, reason=""):
    return api.post(f"/api/v1/runs/{trace.id}/score", json={"label": label, "reason": reason})


def marks(api, trace):
    scores = api.get(f"/api/v1/runs/{trace.id}").json()["scores"]
    return [(each["label"], each["reason"]) for each in scores if each["source"] == "person"]


def agreement(api, **params):
    items = api.get("/api/v1/agreement", params=params).json()["items"]
    return {(each["source"], each["name"]): {s["name"]: s for s in each["signals"]} for each in items}


def cells(signal):
    return [signal[name] for name in CELLS]


def test_a_mark_shows_at_once_as_redacted_text_and_can_be_changed_or_withdrawn(open_fleet):
    fleet = open_fleet(redaction={"emails": True})
    [trace], api = closed(fleet, Trace().llm().root()), api_client(fleet)
    form = {"label": "bad", "reason": "</textarea><blink>Wrote to ann@example.com"}
    for _ in range(2):
        page = Page(api.post(f"/runs/{trace.id}/score", data=form))
    assert "Marked bad" in page.text
    assert "from a person </textarea><blink>Wrote to" in page.text
    assert "blink" not in dict(page.tags)
    [(stored,)] = fleet.store.rows("SELECT reason FROM scores")
    assert "ann@example.com" not in stored

    mark(api, trace, "good", "Fine after all.")
    assert marks(api, trace) == [("good", "Fine after all.")]
    assert api.get("/api/v1/runs").json()["items"] == [api.get(f"/api/v1/runs/{trace.id}").json()]
    mark(api, trace, "withdrawn")
    assert marks(api, trace) == []


def test_bad_marks_are_refused_and_no_reason_is_stored_without_content(open_fleet):
    fleet = open_fleet(redaction={"store_content": False})
    [trace], api = closed(fleet, Trace().llm().root()), api_client(fleet)
    path = f"/runs/{trace.id}/score"
    assert mark(api, Trace(), "bad").status_code == 404
    assert mark(api, trace, "meh").status_code == mark(api, trace, "bad", "x" * 601).status_code == 422
    broken = {
        "content": rb'{"label": "bad", "reason": "\ud800"}',
        "headers": {"Content-Type": "application/json"},
    }
    assert api.post(f"/api/v1{path}", **broken).status_code == 422
    assert api.post(path, data={"label": "bad"}, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert marks(api, trace) == []
    page = Page(api.post(path, data={"label": "bad", "reason": "x\r\n" * 300}))
    assert "textarea" not in dict(page.tags)
    assert fleet.store.rows("SELECT label, reason FROM scores") == [("bad", "")]


def test_only_someone_who_may_score_sees_the_form(open_fleet, tokens):
    fleet = open_fleet(access=tokens)
    [trace] = closed(fleet, Trace().llm().root())
    for token, shown in (("read", False), ("admin", True)):
        assert ("Mark bad" in visit(api_client(fleet, token=token), f"/runs/{trace.id}").text) == shown


def test_marks_reach_no_summary_and_so_no_statistic_even_after_a_restart(fleet):
    marked, other = closed(fleet, Trace().llm().root(), Trace().llm().root())
    api = api_client(fleet)
    before = fleet.store.rows("SELECT * FROM summaries FINAL ORDER BY trace_id")
    mark(api, marked, "bad")
    fleet.advance(120, every=40)
    assert fleet.store.rows("SELECT * FROM summaries FINAL ORDER BY trace_id") == before

    fleet.restart()
    api.post(
        "/api/v1/scores", json=[{"trace_id": t.id, "name": "review", "value": 1} for t in (marked, other)]
    )
    fleet.advance(120, every=40)
    run = fleet.run(marked)
    assert (run.scores, run.failing_score) == ({"review": 1}, False)
    assert run.score_details[0].source is Source.GRADER
    assert len(run.score_details) == 1
    assert marks(api, marked) == [("bad", None)]


@pytest.mark.jobs("tracker", "erasure")
def test_erasure_removes_a_mark(fleet):
    [trace], api = closed(fleet, Trace().llm().root()), api_client(fleet)
    mark(api, trace, "bad", "Rude.")
    api.post("/api/v1/erasures", json={"trace_id": trace.id})
    fleet.advance(120, every=40)
    assert mark(api, trace, "good").status_code == 404
    assert fleet.store.scalar("SELECT count() FROM scores") == 0


def test_agreement_counts_each_run_once_where_both_sides_are_known(fleet):
    refusing = [Chat().say(REFUSAL).root() for _ in range(12)]
    answering = [Chat().say(ANSWER).root() for _ in range(8)]
    unknown = Trace().llm().root()
    closed(fleet, *refusing, *answering, unknown)
    api = api_client(fleet)
    for trace in (*refusing, *answering, unknown):
        mark(api, trace, "bad")
    for trace in (*refusing[9:], *answering[1:]):
        mark(api, trace, "good")
    mark(api, answering[-1], "withdrawn")
    graded = [(refusing[0], 0), (answering[0], 0.2), (answering[1], 0.4), (answering[2], 1)]
    api.post("/api/v1/scores", json=[{"trace_id": t.id, "name": "<i>", "value": v} for t, v in graded])
    # The judge changed from grader 1 to grader 2, so its first answer does not count.
    judged = [(refusing[0], 0, 1), (answering[0], 0, 2), (answering[1], 1, 2)]
    judge = {"name": "resolved", "source": Source.JUDGE, "chance": 1.0, "scored_at": fleet.clock.now()}
    publish_scores(fleet.store, [Score(trace_id=t.id, value=v, grader=g, **judge) for t, v, g in judged])
    now = fleet.clock.now()
    call = JudgeCall(id="a", judge="resolved", grader=2, started_at=now, ended_at=now, result=Result.SCORED)
    fleet.store.insert("judge_calls", [call])
    fleet.advance(120, every=40)

    found = agreement(api)
    people, grader = found.pop(("person", None)), found.pop(("grader", "<i>"))
    assert found == {}
    assert cells(people["symptom_rate"]) == cells(people["symptom:refusal"]) == [9, 3, 1, 6]
    expected = {"value": 0.75, "low": 0.468, "high": 0.911, "why_unknown": None}
    assert people["symptom_rate"]["precision"] == pytest.approx(expected, abs=0.001)
    assert people["symptom_rate"]["recall"]["value"] == 0.9
    assert cells(people["symptom:empty_reply"]) == [0, 0, 10, 9]
    assert cells(people["resolved"]) == [1, 0, 0, 1]
    assert cells(grader["symptom_rate"]) == [1, 0, 2, 1]
    assert cells(grader["resolved"]) == [1, 0, 1, 0]
    too_few = {"value": None, "low": None, "high": None, "why_unknown": "Needs 10 bad runs, has 3"}
    assert grader["symptom_rate"]["recall"] == too_few

    assert (
        agreement(api, agent=fleet.run(refusing[0]).agent)["person", None]["resolved"] == people["resolved"]
    )
    for elsewhere in ({"agent": "o'ther"}, {"until": "2020-01-01T00:00:00Z"}):
        [only] = agreement(api, **elsewhere).values()
        assert cells(only["symptom_rate"]) == [0, 0, 0, 0]
    text = visit(api, "/judges").text
    for shown in (
        "20 runs, 11 bad",
        "not a random sample",
        "9 3 1 6 75",
        "<i> from the grader",
        "Judge: resolved",
    ):
        assert shown in text
    assert "Nobody has scored" in visit(api, "/judges", agent="other").text


def test_the_judges_page_outlives_an_agreement_query_that_times_out(fleet, monkeypatch):
    def time_out(*_):
        raise OverLimitError("too slow")

    monkeypatch.setattr("fleetlens_api.pages.judges.get_agreement", time_out)
    assert "too many runs to measure agreement" in visit(api_client(fleet), "/judges").text


def test_agreement_says_when_scores_are_left_out(fleet):
    closed(fleet, Trace().llm().root(scores={f"score{n}": 1 for n in range(21)}))
    report = api_client(fleet).get("/api/v1/agreement").json()
    assert (len(report["items"]), report["truncated"]) == (21, True)


@pytest.mark.system
@pytest.mark.parametrize("oldest", [False, True], ids=["current", "25.8"])
def test_agreement_runs_on_two_shards(tmp_path, oldest):
    with front(tmp_path, "--cluster", "main", "--shards", "2", oldest=oldest) as url:
        settings = Settings.model_validate({"clickhouse": {"url": url, "cluster": "main"}})
        with closing(Store(settings, SimulatedClock(START))) as store:
            migrate(store, settings)
            trace_id = "a" * 32
            run = Run(trace_id=trace_id, is_run=True, state=State.COMPLETE, measures={"symptom_rate": 1.0})
            run.first_seen = run.started_at = START - 1
            apply_scores(run, [Score(trace_id=trace_id, name="q", value=1, source=Source.GRADER)], settings)
            insert_summaries(store, [run])
            publish_scores(store, [Score(trace_id=trace_id, name="review", value=0, source=Source.PERSON)])
            found = agreement(
                api_client(settings, store), until="2100-01-01T00:00:00Z", since="2020-01-01T00:00:00Z"
            )
    # Both shards are the one engine, so each row is read twice.
    assert cells(found["person", None]["symptom_rate"]) == [2, 0, 0, 0]
    assert cells(found["grader", "q"]["symptom_rate"]) == [0, 2, 0, 0]
