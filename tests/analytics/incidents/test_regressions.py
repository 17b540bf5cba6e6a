import pytest

from fleetlens_analytics.incidents.reads import incident_findings
from fleetlens_core.clock import HOUR
from tests.support.incidents import OnCall

PASS, FAIL = {"scores": {"task_success": 1.0}}, {"scores": {"task_success": 0.0}}
V42 = {"prompt_version": "v42"}


@pytest.fixture
def desk(open_store):
    return OnCall(open_store)


def scored(desk, passed, failed, **tags):
    desk.healthy(passed, tags=tags, **PASS)
    desk.healthy(failed, tags=tags, **FAIL)


def loops(desk, count, **tags):
    dimensions = {"agent": "support", "service": "shop", **tags}
    desk.publish_with_runs([desk.finding(dimensions=dimensions) for _ in range(count)], **FAIL)


def regress(desk, cohort, observed, *, metric="score:task_success", expected=0.9, onset=None, **evidence):
    return desk.find(
        kind="cohort_regression",
        cohort=cohort,
        metric=metric,
        effect=abs(expected - observed),
        session_share=0.5,
        onset=onset or desk.clock.now() - HOUR,
        evidence={"expected": expected, "observed": observed, **evidence},
    )


def kinds(desk):
    return [each.kind for each in desk.incidents()]


def test_a_regression_that_disappears_without_the_looping_runs_joins_their_incident(desk):
    scored(desk, 180, 20, provider="openai")
    loops(desk, 40, provider="openai")
    (regression,) = regress(desk, {"provider": "openai"}, 0.75)

    (incident,) = desk.incidents()
    assert (incident.title, incident.impact.findings) == ("support: Runs are looping on search", 40)
    assert "These runs explain a regression in task success" in incident.reasons
    assert regression.id in {each.id for each in incident_findings(desk.store, incident.id, limit=100)[0]}
    assert desk.told() == ["opened"]


def test_a_regression_that_remains_without_the_looping_runs_gets_its_own_alert(desk):
    scored(desk, 150, 50, **V42)
    loops(desk, 60, **V42)
    regress(desk, V42, 0.58, compared_with={"prompt_version": ["v41"]})
    assert [each.title for each in desk.incidents()] == [
        "support: Runs are looping on search",
        "support: Prompt v42 cut task success from 90% to 58%",
    ]
    assert desk.told() == ["opened", "opened"]


def test_a_second_cause_that_begins_later_takes_the_regression_out_of_the_incident(desk):
    scored(desk, 540, 60)
    loops(desk, 120)
    findings = regress(desk, {"agent": "support"}, 0.75)
    assert kinds(desk) == ["loop"]

    scored(desk, 40, 30)
    desk.advance(1)
    desk.revise(findings)
    desk.advance(5)
    assert (kinds(desk), desk.told()) == (["loop", "cohort_regression"], ["opened", "opened"])


def test_a_release_that_makes_runs_loop_is_named_and_rated_as_its_regression_would_be(desk):
    scored(desk, 360, 40, **V42)
    loops(desk, 60, **V42)
    assert desk.incidents()[0].severity == "warning"
    regress(desk, V42, 0.78, compared_with={"prompt_version": ["v41"]})
    (incident,) = desk.incidents()
    assert incident.title == "support: Runs are looping on search since prompt v42"
    assert incident.severity == "critical"


def test_an_incident_that_sent_no_alert_sends_one_when_it_takes_a_regression(desk):
    desk.healthy(400, has_root=True, cost_usd=1.0)
    desk.publish_with_runs([desk.finding("prefix_break") for _ in range(80)], has_root=True, cost_usd=8.0)
    regress(desk, {"agent": "support"}, 0.17, metric="prefix_break_rate", expected=0)
    assert (kinds(desk), desk.told()) == (["prefix_break"], [])
    regress(desk, {"agent": "support"}, 1.41, metric="cost_usd", expected=1)
    assert (kinds(desk), desk.told()) == (["prefix_break"], ["opened"])


def test_two_names_for_the_same_runs_are_one_incident(desk):
    scored(desk, 180, 20, prompt_version="v41", model="m1")
    scored(desk, 120, 80, **V42, region="eu")
    regress(desk, V42, 0.6, compared_with={"prompt_version": ["v41"]})
    regress(desk, {"region": "eu"}, 0.6)
    assert [each.title for each in desk.incidents()] == [
        "support: Prompt v42 cut task success from 90% to 60%"
    ]


@pytest.mark.parametrize(("symptom_runs", "incidents"), [(FAIL, 1), (PASS, 2)])
def test_two_metrics_that_have_the_same_bad_runs_are_one_incident(desk, symptom_runs, incidents):
    access = {"task_category": "access"}
    desk.healthy(30, tags=access, measures={"symptom_rate": 1.0}, **symptom_runs)
    for tags, runs, score in ((access, 100, PASS), (access, 20, FAIL), ({}, 100, PASS), ({}, 80, FAIL)):
        desk.healthy(runs, tags=tags, measures={"symptom_rate": 0.0}, **score)
    regress(desk, {"agent": "support"}, 0.6)
    regress(desk, access, 0.2, metric="symptom_rate", expected=0.01)
    assert len(desk.incidents()) == incidents


def test_two_causes_in_cohorts_that_overlap_are_two_incidents(desk):
    scored(desk, 120, 80, **V42, tenant="other")
    scored(desk, 20, 60, **V42, tenant="acme")
    scored(desk, 40, 40, prompt_version="v41", tenant="acme")
    regress(desk, V42, 0.5, compared_with={"prompt_version": ["v41"]})
    regress(desk, {"tenant": "acme"}, 0.38)
    assert desk.told() == ["opened", "opened"]


def test_a_later_change_in_the_same_cohort_is_a_second_incident(desk):
    desk.healthy(120, tags=V42, has_root=True, cost_usd=1.0, **PASS)
    desk.healthy(80, tags=V42, has_root=True, cost_usd=1.0, **FAIL)
    regress(desk, V42, 0.6)
    desk.advance(1800)
    desk.healthy(100, tags=V42, has_root=True, cost_usd=3.0)
    regress(desk, V42, 3, metric="cost_usd", expected=1, onset=desk.clock.now())
    assert desk.told() == ["opened", "opened"]


def test_a_duplicate_from_an_earlier_release_stays_quiet_until_it_has_a_cause_of_its_own(desk):
    scored(desk, 180, 20)
    onset = desk.clock.now() - HOUR
    fields = {"cohort": {"agent": "support"}, "metric": "score:task_success", "effect": 0.15, "onset": onset}
    findings = desk.find(kind="cohort_regression", informational=True, session_share=1.0, **fields)
    loops(desk, 40)
    desk.store_as_released()

    findings = desk.revise(findings, informational=False, evidence={"expected": 0.9, "observed": 0.75})
    desk.advance(5)
    assert (kinds(desk), desk.told()) == (["cohort_regression", "loop"], ["opened"])

    scored(desk, 40, 60)
    desk.advance(1)
    desk.revise(findings)
    desk.advance(5)
    assert (kinds(desk), desk.told()) == (["cohort_regression", "loop"], ["opened", "opened"])
