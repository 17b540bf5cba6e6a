import random

from msgspec.structs import replace

from fleetlens_api.services.parameters import encode_cursor
from fleetlens_core.clock import DAY, HOUR, SECOND, rfc3339
from fleetlens_core.model.run import Outcome, State
from fleetlens_core.model.verdict import Reason, Verdict
from testkit.api import every_item
from testkit.traces import START
from tests.support.rows import put_runs, run_row, trace_id

RUNS = "/api/v1/runs"


def listed(api, **params):
    return [run["trace_id"] for run in every_item(api, RUNS, **params)]


def test_unknown_values_are_null(api):
    put_runs(api.store, run_row(1, state=State.OPEN, outcome=Outcome.FAILED, failure="server"))
    run = api.get(f"{RUNS}/{trace_id(1).upper()}").json()
    unknown = "model tool_calls input_tokens cost_usd outcome failure ended_at kept keep_reason weight"
    assert {name: run[name] for name in unknown.split()} == dict.fromkeys(unknown.split())
    assert (run["state"], run["llm_calls"]) == ("open", 0)


def test_a_kept_run_has_a_reason_and_a_weight_and_a_dropped_run_has_neither(api):
    put_runs(api.store, run_row(1), run_row(2))
    verdicts = [
        Verdict(trace_id=trace_id(n), first_seen=START, kept=n == 1, reason=Reason.BASELINE, weight=20)
        for n in (1, 2)
    ]
    api.store.insert("verdicts", verdicts)
    shown = {r["trace_id"]: (r["kept"], r["keep_reason"], r["weight"]) for r in every_item(api, RUNS)}
    assert shown == {trace_id(1): (True, "baseline", 20), trace_id(2): (False, None, None)}


def test_a_trace_without_genai_spans_is_not_a_run(api):
    put_runs(api.store, run_row(1, is_run=False))
    assert listed(api) == []
    assert "not a run" in api.get(f"{RUNS}/{trace_id(1)}").json()["error"]["message"]


def test_each_filter_selects_its_runs(api):
    awkward = "x' OR 1=1 --\\ {a:String} %s \t\n\0é=<b>"
    put_runs(
        api.store,
        run_row(0, outcome=Outcome.OK),
        run_row(1, dimensions={"agent": "billing", "region": "eu", "plan": awkward}, session_id=awkward),
        run_row(2, dimensions={"region": "us", "model": "m"}, outcome=Outcome.FAILED, finding_kinds=["loop"]),
        run_row(3, state=State.OPEN, outcome=Outcome.FAILED, failing_score=True),
        run_row(4, at=START + 9 * DAY, started_at=START - DAY, state=State.INCOMPLETE),
        run_row(5, started_at=START + 20 * HOUR, ended_at=START + 21 * HOUR),
    )
    for params, expected in [
        ({"agent": "billing"}, [1]),
        ({"dimension": ["region=eu", "region=us"]}, [1, 2]),
        ({"dimension": ["region=eu", "region=us", "model=m"]}, [2]),
        ({"dimension": "region="}, [0, 3, 4, 5]),
        ({"dimension": [f"plan={awkward}", "region=eu"]}, [1]),
        ({"session_id": awkward}, [1]),
        ({"state": ["open", "incomplete"]}, [3, 4]),
        ({"outcome": "failed"}, [2]),
        ({"outcome": "unknown"}, [1, 3, 4, 5]),
        ({"kind": "loop"}, [2]),
        ({"failing_score": True}, [3]),
        ({"until": rfc3339(START)}, [4]),
        ({"since": rfc3339(START + 19 * HOUR), "until": "9999-01-01T00:00:00Z"}, [5]),
    ]:
        assert sorted(listed(api, **params)) == sorted(map(trace_id, expected)), params


def test_every_sort_pages_through_current_versions_with_unknown_values_last(api):
    rng = random.Random(1)
    api.store.command("SYSTEM STOP MERGES summaries")
    runs = [run_row(n, at=START + rng.choice([0, 1, 3, 30, 900]) * HOUR) for n in range(24)]
    for version in range(1, 6):
        runs = [
            replace(
                run,
                version=version,
                cost_usd=rng.choice([None, 0.0, 0.1, rng.random()]),
                started_at=START - rng.randrange(5) * SECOND,
                state=rng.choice(list(State)),
            )
            for run in runs
        ]
        put_runs(api.store, *runs)
    for field in ("first_seen", "started_at", "cost_usd"):
        for sign, direction in (("", 1), ("-", -1)):
            values = {run.trace_id: getattr(run, field) for run in runs if run.state is not State.OPEN}
            order = sorted((v is None, direction * (v or 0), each) for each, v in values.items())
            served = listed(api, sort=sign + field, limit=7, state=["complete", "incomplete"])
            assert served == [each for *_, each in order], sign + field


def test_paging_neither_repeats_nor_skips_while_runs_arrive_and_change(api):
    runs = [run_row(n, at=START + n // 3 * HOUR, state=State.OPEN) for n in range(12)]
    put_runs(api.store, *runs)
    served, params = [], {"limit": 4}
    for page in range(3):
        body = api.get(RUNS, params=params).json()
        served += [run["trace_id"] for run in body["items"]]
        params["cursor"] = body["next"]
        moved = [replace(run, version=page + 2, started_at=START - page * DAY) for run in runs[page::2]]
        put_runs(api.store, run_row(100 + page, at=START + DAY), *moved)
    assert params["cursor"] is None
    assert sorted(served) == sorted(run.trace_id for run in runs)


def test_a_mistake_in_a_query_is_named(api):
    for params, named in [
        ({"dimension": "regoin=eu"}, "'regoin' is not a dimension"),
        ({"agnet": "support"}, "agnet"),
        ({"limit": 1001}, "limit"),
        ({"cursor": "é"}, "cursor"),
        ({"cursor": encode_cursor(("-first_seen", 2**64, ""))}, "cursor"),
        ({"cursor": encode_cursor(("spans", 1, ""))}, "another sort"),
        ({"since": "2026-02-01T00:00:00Z", "until": "2026-01-01T00:00:00Z"}, "since"),
    ]:
        response = api.get(RUNS, params=params)
        assert response.status_code == 422
        assert named in response.json()["error"]["message"]


def test_a_dimension_given_as_a_parameter_is_answered_with_the_right_spelling(api):
    assert "dimension=model=VALUE" in api.get("/api/v1/runs?model=gpt-4o").json()["error"]["message"]
