import pytest

from fleetlens_analytics.detectors.signs import Bounds, Signs
from fleetlens_analytics.pipeline import DETECTORS
from fleetlens_core.model.norm import NORMS, Norm, Quantiles
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings
from testkit import datasets
from testkit.traces import Trace
from tests.support.conversations import prompt
from tests.support.loops import calling, prose, say
from tests.support.shared import needs_data

SETTINGS = Settings()
USUAL = Quantiles(p50=3, p90=4, p99=5)
LEARNED = Learned({(NORMS, "usual"): Norm(runs=100, llm_calls=USUAL, tool_calls=USUAL)})
READ = "gen_ai.usage.cache_read.input_tokens"


def signs_of(trace):
    signs, bounds = Signs(), Bounds(SETTINGS, LEARNED)
    return [signs.notice(step, bounds) for step in trace.steps]


def new_findings(trace):
    """The kind of each, and whether there was a sign at the step that made it."""
    seen = {}
    for sign, (_, view) in zip(signs_of(trace), datasets.prefixes(trace, SETTINGS, LEARNED), strict=True):
        for detector in DETECTORS if view.run.is_run else ():
            for finding in detector(view, SETTINGS, LEARNED).findings:
                seen.setdefault(finding.id, (finding.kind, sign))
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
    for n in range(6):
        say(say(trace, "writer", prose(n)), "critic", f"Verdict: rejected. {prose(n + 50, 20)}")
    return trace


def delegated():
    trace, tool_id = Trace().llm(60_000).llm(62_000), "aa" * 8
    start = trace.now
    trace.llm(500, model="gpt-4.1", parent=tool_id)
    return trace.tool("research", {"q": 1}, "word " * 60_000, span_id=tool_id, start=start, seconds=1.5)


def handed_over():
    return calls({"attributes": {"gen_ai.agent.name": agent}} for agent in ["usual", *["helper"] * 25])


TROUBLE = {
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


@pytest.mark.parametrize("name", TROUBLE)
def test_a_finding_comes_with_a_sign(name):
    kind, build = TROUBLE[name]
    assert set(new_findings(read(build()))) == {(kind, True)}


def test_steady_work_shows_no_sign():
    trace = calling(("read", {"page": page}, prose(page)) for page in range(30)).root()
    assert not any(signs_of(read(trace)))


@needs_data
def test_every_finding_on_the_recorded_frameworks_comes_with_a_sign():
    traces = [trace for scenario in datasets.scenarios(SETTINGS) for trace in scenario.traces]
    found = [each for trace in traces for each in new_findings(trace)]
    assert len(found) > 20
    assert [kind for kind, sign in found if not sign] == []
