"""Budgets, and quality against the share of the context window that runs used."""

import pytest

from fleetlens_core.clock import DAY, MINUTE
from fleetlens_core.model.run import Outcome, State
from testkit.api import api_client
from testkit.traces import START, Trace
from tests.support.rows import put_runs, run_row


def categorised_trace(calls, category, agent="coder"):
    trace = Trace(agent)
    for _ in range(calls):
        trace.llm(100, 10)
    return trace, {"task.category": category}


@pytest.mark.jobs("tracker")
def test_a_budget_uses_the_runs_of_one_agent_and_category_except_environment_failures(fleet):
    runs = [categorised_trace(calls, "fix") for calls in range(1, 39)] + [
        categorised_trace(2, "rare"),
        categorised_trace(50, "fix", agent="other"),
    ]
    full, cut = categorised_trace(39, "fix"), categorised_trace(1, "fix")
    full[0].llm(error="This model's maximum context length is 128000 tokens")
    cut[0].llm(error="HTTP 503")
    unfinished, _ = categorised_trace(1, "fix")
    fleet.send(*(trace.root(attributes) for trace, attributes in (*runs, full, cut)), unfinished)
    fleet.advance(60)
    client = api_client(fleet)

    def budget(**params):
        return client.get("/api/v1/budgets", params=params).json()

    fix = budget(agent="coder", task_category="fix")
    assert (fix["task_category"], fix["runs"]) == ("fix", 39)
    assert fix["llm_calls"] == {"runs": 39, "p50": 20, "p90": 36, "p99": None}
    assert (fix["input_tokens"]["p90"], fix["duration_seconds"]["p50"]) == (3600, 20)
    assert fix["cost_usd"]["p50"] == pytest.approx(20 * 0.00035)
    assert fix["exhaustion"] == pytest.approx({"share": 1 / 39, "low": 0.00065, "high": 0.1348}, abs=1e-4)
    assert fix["loop"]["share"] == 0 < fix["loop"]["high"]
    rare = budget(agent="coder", task_category="rare")
    assert (rare["task_category"], rare["runs"]) == (None, 40)
    nobody = budget(agent="x' OR 1 --")
    assert (nobody["runs"], nobody["loop"], nobody["cost_usd"]["p50"]) == (0, None, None)
    assert client.get("/api/v1/budgets").status_code in (400, 422)


def scored_run(number, share, score, *, agent="support", at=START - MINUTE, measures=None, **fields):
    return run_row(
        number,
        at=at,
        dimensions={"agent": agent, "model": "gpt-4o"},
        measures={**({} if share is None else {"context_share": share}), **(measures or {})},
        scores={"correct": score},
        **fields,
    )


def curves(settings, store, **params):
    response = api_client(settings, store).get("/api/v1/context/quality", params=params)
    assert response.status_code == 200, response.text
    return response.json()["curves"]


def test_the_curve_shows_where_an_agents_quality_starts_to_fall(open_store):
    settings, store = open_store()
    put_runs(
        store,
        *(scored_run(("low", n), 0.25, float(n < 36)) for n in range(40)),
        *(scored_run(("high", n), 0.7, float(n < 16)) for n in range(40)),
        scored_run("other", 1.2, 1.0, agent="billing", outcome=Outcome.FAILED),
    )
    (curve,) = curves(settings, store, agent="support")
    assert (curve["metric"], curve["runs"], curve["falls_from"]) == ("score:correct", 80, 0.7)
    assert [(band["share_from"], band["quality"]) for band in curve["bands"]] == [(0.2, 0.9), (0.7, 0.4)]
    assert curve["bands"][1]["low"] < 0.4 < curve["bands"][1]["high"] < curve["bands"][0]["low"]
    other = {each["metric"]: each["bands"][0] for each in curves(settings, store, agent="billing")}
    assert (other["success"]["quality"], other["success"]["share_to"]) == (0, 1)


def test_a_curve_counts_each_recent_closed_run_once_unless_its_model_changed(open_store):
    settings, store = open_store()
    put_runs(store, scored_run(1, 0.5, 0.0))
    put_runs(
        store,
        scored_run(1, 0.5, 1.0, version=2),
        scored_run(2, 0.5, 0.0, state=State.OPEN),
        scored_run(3, None, 0.0),
        scored_run(4, 0.5, 0.0, measures={"model_changed": 1}),
        scored_run(5, 0.5, 0.0, at=START - 30 * DAY),
    )
    assert [(band["runs"], band["quality"]) for band in curves(settings, store)[0]["bands"]] == [(1, 1)]
    assert curves(settings, store, since="2000-01-01T00:00:00Z")[0]["runs"] == 2
    assert curves(settings, store, model="x' OR 1=1") == []
