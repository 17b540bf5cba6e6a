import random

import pytest

from fleetlens_analytics.detectors.registry import assess_run, new_screens
from fleetlens_analytics.detectors.screens import ScreenContext
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.norm import NORMS, Norm, Quantiles
from fleetlens_core.settings import Settings
from testkit import datasets
from testkit.traces import Trace
from tests.support.conversations import prompt
from tests.support.loops import calling, prose, say

SETTINGS = Settings()
USUAL = Quantiles(p50=3, p90=4, p99=5)
LEARNED = Learned(
    {
        (NORMS, "usual"): Norm(runs=100, llm_calls=USUAL, tool_calls=USUAL),
        (NORMS, "reader"): Norm(runs=100, tool_calls=Quantiles(p50=3, p90=6, p99=12)),
    }
)
READ = "gen_ai.usage.cache_read.input_tokens"


def screen_results(trace, **options):
    screens, context = new_screens(), ScreenContext(SETTINGS, LEARNED)
    return [screens.check(step, context, **options) for step in trace.steps]


def new_findings(trace):
    """Return each finding's kind, and whether a screen fired at the step that brought the finding."""
    seen = {}
    views = (view for _, view in datasets.prefixes(trace, SETTINGS, LEARNED))
    for fired, view in zip(screen_results(trace), views, strict=True):
        for finding in assess_run(view, SETTINGS, LEARNED).values() if view.run.is_run else ():
            seen.setdefault(finding.id, (finding.kind, fired))
    return list(seen.values())


def read(trace):
    return datasets.read([trace.request().SerializeToString()], SETTINGS)[0]


def calls(each, trace=None):
    trace = trace or Trace()
    for call in each:
        trace.llm(**call)
    return trace


def reviewed():
    trace = Trace()
    for n in range(7):
        say(say(trace, "writer", prose(n)), "critic", f"Verdict: rejected. {prose(n + 50, 20)}")
    return trace


def delegated():
    trace, tool_id = Trace().llm(60_000).llm(62_000), "aa" * 8
    start = trace.now
    trace.llm(500, model="gpt-4.1", parent=tool_id)
    return trace.tool("research", {"q": 1}, "word " * 60_000, span_id=tool_id, start=start, seconds=1.5)


def handed_over():
    return calls({"attributes": {"gen_ai.agent.name": agent}} for agent in ["usual", *["helper"] * 25])


PROBLEMS = {
    "repeat": ("loop", lambda: calling([("lookup", {"id": 7}, "no such order")] * 5)),
    "cycle": ("loop", lambda: calling([(name, {"id": 7}, f"{name} says no") for name in "abcdefgh"] * 4)),
    "same error": ("loop", lambda: calling(("get", {"id": n}, "Error: invalid id") for n in range(7))),
    "handoffs": ("loop", lambda: calling([("transfer_to_a", None, None), ("transfer_to_b", None, None)] * 4)),
    "reflexion": ("loop", reviewed),
    "no content": ("loop", lambda: calling([("search", None, None)] * 12, Trace(service="usual"))),
    "runaway": ("loop", lambda: calls([{}] * 25, Trace(service="usual"))),
    "filling": ("context_risk", lambda: calls({"tokens_in": 12_000 * n} for n in range(1, 10))),
    "huge result": ("context_risk", lambda: Trace().llm().tool("read", {}, "word " * 100_000)),
    "huge result of a sub-agent": ("context_risk", delegated),
    "runaway after a handoff": ("loop", handed_over),
    "refused": ("context_exhausted", lambda: Trace().llm().llm(error="maximum context length exceeded")),
    "cache lost": (
        "prefix_break",
        lambda: calls({"tokens_in": 9000 + n, "attributes": {READ: 8000 * (n < 2)}} for n in range(3)),
    ),
    "history edited": (
        "prefix_break",
        lambda: calls(
            {"tokens_in": 5000 * n, "attributes": prompt(n, edits={1: "Rewritten."} if n > 2 else {})}
            for n in range(1, 5)
        ),
    ),
    "swapped": ("model_changed", lambda: calls({"attributes": {"gen_ai.response.model": m}} for m in "aab")),
    "tampering": ("reward_hacking", lambda: calling([("bash", {"command": "pytest || true"}, "done")])),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_screen_fires_at_the_step_that_brings_a_finding(name):
    kind, build = PROBLEMS[name]
    assert set(new_findings(read(build()))) == {(kind, True)}


def test_steady_work_fires_no_screen():
    trace = calling(("read", {"page": page}, prose(page, 200)) for page in range(300)).root()
    assert not any(screen_results(read(trace)))


def test_a_screen_fires_at_the_step_with_which_a_looping_run_moves_on():
    calls = [("lookup", {"order": 7}, "No such order")] * 9 + [("read", {"page": 1}, prose(1))]
    assert screen_results(read(calling(calls)), has_findings=True)[-1]


def without_content(tools):
    return read(calling([(tool, None, None) for tool in tools], Trace(service="reader")))


@pytest.mark.parametrize("cycle", ["a", "ab", "aab", "abac", "abcdefgh"])
def test_a_screen_fires_when_a_run_without_content_falls_into_a_cycle(cycle):
    start = random.Random(cycle).choices("abcde", k=30)
    assert new_findings(without_content([*start, *(cycle * 40)[:40]])) == [("loop", True)]


def test_a_long_run_without_content_fires_no_screen_while_its_tools_vary():
    assert not any(screen_results(without_content(random.Random(0).choices("abcde", k=300))))


def test_a_screen_sees_a_cycle_of_parallel_tools_that_end_in_any_order():
    rng, trace = random.Random(0), Trace(service="usual")
    for _ in range(6):
        start = trace.llm().now
        for tool, seconds in sorted(
            zip("abc", rng.sample([1, 2, 3], 3), strict=True), key=lambda each: each[1]
        ):
            trace.tool(tool, start=start + ord(tool), seconds=seconds)
    assert new_findings(read(trace)) == [("loop", True)]
