import pytest

from testkit.api import api_client
from testkit.traces import Trace


def run(calls, category, agent="coder"):
    trace = Trace(agent)
    for _ in range(calls):
        trace.llm(100, 10)
    return trace, {"task.category": category}


def test_a_budget_is_of_the_agents_category_without_what_the_environment_cut_short(fleet):
    runs = [run(calls, "fix") for calls in range(1, 39)] + [run(2, "rare"), run(50, "fix", agent="other")]
    full, cut = run(39, "fix"), run(1, "fix")
    full[0].llm(error="This model's maximum context length is 128000 tokens")
    cut[0].llm(error="HTTP 503")
    unfinished, _ = run(1, "fix")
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
