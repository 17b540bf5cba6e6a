import pytest

from fleetlens_analytics.incidents.reads import incident_findings
from fleetlens_core.model.finding import Confidence, FindingStatus
from fleetlens_core.model.run import State
from tests.support.incidents import UNSENT, OnCall, outbox

LARGE = {"kind": "loop", "subject": "runaway"}
AT_RISK = {"kind": "context_risk", "subject": "m1"}
EXHAUSTED = {"kind": "context_exhausted", "subject": "m1"}
LOOP = {"kind": "loop", "subject": "search"}
ONE, OTHER = "a" * 32, "b" * 32


@pytest.fixture
def desk(open_store):
    return OnCall(open_store)


def find(desk, run, *stages, state=State.OPEN, **fields):
    findings = [desk.finding(trace_id=run, **stage, **fields) for stage in stages]
    return desk.publish_with_runs(findings, state=state)


def shown(desk):
    return [(each.kind, each.subject, each.impact.findings) for each in desk.incidents()]


def test_a_warning_that_comes_true_escalates_its_own_incident(desk):
    find(desk, ONE, AT_RISK)
    find(desk, OTHER, AT_RISK)
    find(desk, ONE, EXHAUSTED)
    desk.advance(300)

    (incident,) = desk.incidents()
    assert (incident.title, incident.impact.findings) == (
        "support: Runs are exhausting their context on m1",
        1,
    )
    assert [(each.event, each.incident_id) for each in outbox(desk.store)] == [
        ("opened", incident.id),
        ("escalated", incident.id),
    ]


@pytest.mark.parametrize(
    "order", [(LARGE, AT_RISK, EXHAUSTED), (EXHAUSTED, LARGE, AT_RISK), (AT_RISK, LARGE, EXHAUSTED)]
)
def test_the_stages_of_one_overflow_are_one_incident_in_any_order(desk, order):
    for stage in order:
        find(desk, ONE, stage)
        desk.restart()
    desk.advance(600, every=300)

    assert shown(desk) == [("context_exhausted", "m1", 1)]
    assert desk.told().count("opened") == 1
    (incident,) = desk.incidents()
    assert {each.incident_id for each in outbox(desk.store)} == {incident.id}
    assert len(incident_findings(desk.store, incident.id, limit=10)[0]) == 3
    assert incident.kinds == ["context_exhausted", "context_risk", "loop"]


def test_a_run_that_overflows_without_the_loop_gets_its_own_incident_and_alert(desk):
    find(desk, ONE, LOOP, EXHAUSTED)
    assert shown(desk) == [("loop", "search", 1)]
    find(desk, OTHER, EXHAUSTED, state=State.COMPLETE)
    desk.advance(10, every=5)
    assert shown(desk) == [("loop", "search", 1), ("context_exhausted", "m1", 1)]
    assert desk.told() == ["opened", "opened"]


def test_an_open_run_waits_at_most_five_minutes_for_the_stage_that_would_explain_it(desk):
    find(desk, ONE, EXHAUSTED, LARGE)
    find(desk, OTHER, LARGE)
    desk.advance(240, every=120)
    assert desk.told() == ["opened"]
    desk.advance(60)
    desk.advance(5)
    assert shown(desk) == [("context_exhausted", "m1", 1), ("loop", "runaway", 1)]
    assert desk.told() == ["opened", "opened"]


def test_one_loop_does_not_take_over_the_overflows_of_other_runs(desk):
    desk.find(3, **EXHAUSTED)
    find(desk, ONE, EXHAUSTED)
    find(desk, ONE, LOOP)
    assert shown(desk) == [("context_exhausted", "m1", 3), ("loop", "search", 1)]
    assert desk.told() == ["opened", "opened"]


def test_a_finding_leaves_when_the_one_that_explained_it_is_withdrawn(desk):
    loop, _ = find(desk, ONE, LOOP, EXHAUSTED, state=State.COMPLETE)
    desk.revise([loop], status=FindingStatus.WITHDRAWN)
    desk.advance(310, every=155)
    desk.advance(5)
    assert shown(desk) == [("context_exhausted", "m1", 1)]
    opened = [each.message.incident.kind for each in outbox(desk.store) if each.event == "opened"]
    assert opened == ["loop", "context_exhausted"]


def test_a_doubtful_finding_or_an_unrelated_kind_hides_nothing(desk):
    find(desk, ONE, LOOP | {"confidence": Confidence.LOW}, EXHAUSTED, {"kind": "reward_hacking"})
    alerted = {each.message.incident.kind for each in outbox(desk.store)}
    assert alerted == {"context_exhausted", "reward_hacking"}


def test_a_destination_for_one_kind_gets_the_incident_that_holds_such_findings(open_store):
    desk = OnCall(open_store, {**UNSENT, "kinds": ["context_exhausted"]})
    find(desk, ONE, LOOP, EXHAUSTED)
    assert (shown(desk), desk.told()) == ([("loop", "search", 1)], ["opened"])


def test_the_warnings_of_an_earlier_release_stay_whole_and_are_not_counted_as_failures(desk):
    desk.find(12, **AT_RISK)
    desk.store_as_released()
    desk.find(1, **AT_RISK)
    desk.find(1, **EXHAUSTED)
    assert shown(desk) == [("context_risk", "m1", 13), ("context_exhausted", "m1", 1)]


def test_a_warning_that_returns_after_an_upgrade_is_a_recurrence(desk):
    desk.find(1, **AT_RISK)
    desk.healthy()
    desk.advance(16 * 60)
    desk.store_as_released()
    desk.find(1, **AT_RISK)
    assert [each.occurrence for each in desk.incidents()] == [1, 2]
