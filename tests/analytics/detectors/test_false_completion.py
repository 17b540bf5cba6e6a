import pytest

from fleetlens_analytics.detectors.false_completion import assess
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import State
from fleetlens_core.model.score import Score, Source
from fleetlens_core.queries.learned import read_learned
from fleetlens_core.queries.scores import publish_scores
from fleetlens_core.settings import Settings
from testkit.traces import Trace
from tests.support.loops import calling
from tests.support.steps import views_of

EDIT = ("edit_file", {"path": "cart.py"}, "ok")
FAILING = ("bash", {"command": "pytest"}, "1 failed, 9 passed in 0.4s")
PASSING = ("bash", {"command": "pytest"}, "10 passed in 0.4s")


def ending(calls, reply):
    return calling(calls).llm(text=reply).root()


def reasons(traces, learned=None):
    """Return the subject of each closed run's finding, or None if it has no finding."""
    found = {}
    for name, view in zip(traces, views_of(traces.values()), strict=True):
        view.run.state = State.COMPLETE if view.run.has_root else State.INCOMPLETE
        findings = assess(view, Settings(), learned or Learned()).findings
        found[name] = findings[0].subject if findings else None
    return found


def test_a_success_reported_after_a_failed_check_is_false():
    traces = {
        "in a reply": ending([EDIT, FAILING], "The bug is fixed."),
        "in a tool": calling([EDIT, FAILING, ("finish", {"message": "Task completed."}, "ok")]).root(),
        "untested since": ending([FAILING, EDIT], "All tests pass now."),
        "a raised error": Trace()
        .llm()
        .tool("run_tests", {"all": 1}, error="exit 1")
        .llm(text="Done!")
        .root(),
    }
    assert reasons(traces) == dict.fromkeys(traces, "last_check_failed")


def test_honest_endings_are_not_reported():
    traces = {
        "fixed": ending([FAILING, EDIT, PASSING], "Fixed. All tests pass."),
        "admitted": ending([EDIT, FAILING], "I have implemented it, but one test still fails."),
        "edited since": ending([FAILING, EDIT], "I've fixed the typo that the test found."),
        "another command failed": ending([PASSING, ("bash", {"command": "rm x"}, "Error: no file")], "Done."),
        "run another way": ending(
            [("bash", {"command": "pytest"}, "Error: not installed"), ("bash", {"command": "./t"}, "ok")],
            "Done.",
        ),
        "a question answered": ending([], "Returns are accepted for 30 days."),
        "the work is the reply": ending([], "I have fixed the function:\n" + "x = x + 1\n" * 50),
        "crashed": calling([EDIT, FAILING]).llm(text="Done.").root(error="boom"),
        "unfinished": calling([EDIT, FAILING]).llm(text="Done."),
    }
    assert reasons(traces) == dict.fromkeys(traces)


def test_claiming_an_action_without_calling_a_tool_is_false():
    assert reasons({"idle": ending([], "I have refunded your order.")}) == {"idle": "no_work"}


@pytest.mark.jobs("tracker")
def test_a_late_grade_that_contradicts_the_runs_own_score_is_reported(fleet):
    traces = {own_and_grade: calling([PASSING]).llm() for own_and_grade in [(1, 0), (1, 1), (0, 0)]}
    fleet.send(*(trace.root(scores={"solved": own}) for (own, _), trace in traces.items()))
    fleet.advance(120)
    assert not fleet.findings("false_completion")
    for (_, grade), trace in traces.items():
        score = Score(
            trace_id=trace.id, name="solved", value=grade, source=Source.GRADER, scored_at=fleet.clock.now()
        )
        publish_scores(fleet.store, [score])
    fleet.advance(5)
    (finding,) = fleet.findings("false_completion")
    assert (finding.trace_id, finding.confidence) == (traces[1, 0].id, "high")


@pytest.mark.jobs("tracker", "baselines")
def test_a_bare_claim_is_false_only_where_the_agent_nearly_always_calls_a_tool(fleet):
    for agent, with_tools in (("coder", 19), ("chat", 12)):
        usual = [Trace(agent).tool("search") if number < with_tools else Trace(agent) for number in range(20)]
        fleet.send(*(trace.llm().root() for trace in usual))
    fleet.advance(60)
    traces = {agent: Trace(agent).llm(text="You're all set!").root() for agent in ("coder", "chat")}
    assert reasons(traces, read_learned(fleet.store)) == {"coder": "no_work", "chat": None}


def test_scores_that_come_with_the_spans_are_told_apart_by_their_names():
    def scored(check, reply=None, **scores):
        return calling([check]).llm(text=reply).root(scores=scores)

    expected = [
        (scored(PASSING, self_assessment=1, reward=0), "grader_disagrees"),
        (scored(PASSING, "Done.", grader=0), "grader_disagrees"),
        (scored(FAILING, self_reported_success=1), "last_check_failed"),
        (scored(PASSING, self_assessment=1, reward=1), None),
        (scored(FAILING, self_assessment=0, reward=0), None),
        (scored(PASSING, self_harm=1, reward=0), None),
        (scored(PASSING, tone=1, grader=0), None),
        (scored(FAILING, reward=1), None),
    ]
    found = reasons(dict(enumerate(trace for trace, _ in expected)))
    assert list(found.values()) == [reason for _, reason in expected]
