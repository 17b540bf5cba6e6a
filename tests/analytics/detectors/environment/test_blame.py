import pytest

from testkit.api import api_client
from testkit.traces import Trace

OPENAI = {"gen_ai.provider.name": "openai"}
FAIL, PASS = {"scores": {"q": 0}}, {"scores": {"q": 1}}
TIMED_OUT = "TimeoutError: timed out"


def begun(agent="support"):
    return Trace(agent).llm(attributes=OPENAI)


def wrapped():
    trace = begun().tool("search", error="ToolException: it went wrong")
    return trace.span("GET", parent=trace.last_id, error="HTTP 503", seconds=0).root(**FAIL)


@pytest.mark.jobs("tracker", "baselines")
def test_each_failed_run_is_blamed_on_the_model_the_environment_or_neither(fleet):
    retried = begun().tool("bash", error=TIMED_OUT).llm().tool("bash", error=TIMED_OUT)
    went_on = begun().tool("search", error=TIMED_OUT).tool("read").tool("write")
    cases = {
        "environment": [
            begun().tool("sandbox", error=TIMED_OUT).root(error="gave up"),
            begun().tool("sandbox", error=TIMED_OUT).llm(text="Sorry.").tool("submit").root(**FAIL),
            begun().llm(error="429 Too Many Requests", attributes=OPENAI).root(),
            begun().tool("search", {}, "503 Service Unavailable").llm().root(**FAIL),
            Trace().span("sandbox.start", error="Container was OOMKilled").root(**FAIL),
            retried.root(error="Step limit of 2 reached"),
            wrapped(),
            Trace().root(**FAIL),
        ],
        "model": [
            begun().span("POST analytics", error=TIMED_OUT).root(**FAIL),
            begun().llm(error="429 Too Many Requests").llm(text="5").root(**FAIL),
            begun().tool("bash", error=TIMED_OUT).llm().tool("bash").root(**FAIL),
            begun().tool("grep", {}, "raise InternalServerError('internal server error')\n" * 9).root(**FAIL),
            begun().tool("search", error="ValueError: no such column").llm().tool("search").root(**FAIL),
            begun().tool("a").tool("bash", error=TIMED_OUT).root(error="Step limit of 2 reached"),
            begun().llm(error="This model's maximum context length is 8192 tokens").root(),
        ],
        "tool": [
            begun().tool("search", error="ValueError: no such column").llm().root(**FAIL),
            begun().tool("search", error="KeyError: 'sku'").root(error="gave up"),
        ],
        "unknown": [
            begun().root(error="KeyError: 'x'"),
            begun().tool("search").llm().root(error=TIMED_OUT),
            went_on.root(**FAIL),
            Trace("scores-only").root(**FAIL),
        ],
        None: [begun().tool("sandbox", error=TIMED_OUT).llm().root(**PASS), begun().root()],
    }
    good = [trace.root(**PASS) for _ in range(12) for trace in (begun(), Trace("scores-only"))]
    fleet.send(*good, *(trace for traces in cases.values() for trace in traces))
    fleet.advance(90, every=45)
    runs = {run["trace_id"]: run for run in api_client(fleet).get("/api/v1/runs").json()["items"]}
    causes = {cause: [runs[trace.id]["failure_cause"] for trace in each] for cause, each in cases.items()}
    assert causes == {cause: [cause] * len(each) for cause, each in cases.items()}
    reason = runs[cases["environment"][2].id]["failure_reason"]
    assert reason == "The run did not recover from a rate limit at openai."
    assert runs[cases["tool"][0].id]["failure_reason"].startswith("The tool search failed")
    marked = {run.trace_id for run in fleet.runs() if run.measures.get("environment_failure")}
    assert marked == {trace.id for trace in cases["environment"]}
