import pytest

from fleetlens_analytics.incidents.actions import add_silence, end_silence, record_action
from fleetlens_analytics.incidents.job import Incidents
from fleetlens_analytics.incidents.reads import earlier_occurrences
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import ActionKind
from fleetlens_core.store.errors import StoreError
from testkit.traces import Trace
from tests.support.incidents import UNSENT, OnCall, looping, outbox

pytestmark = pytest.mark.jobs("tracker", "incidents")

COHORT = {"cohort": {"model": "m2"}, "metric": "score:quality", "effect": 0.11, "session_share": 0.4}


@pytest.fixture
def desk(open_store):
    return OnCall(open_store)


def recover(desk, minutes=16):
    desk.healthy()
    desk.advance(minutes * 60)


def test_two_hundred_looping_runs_make_one_notification_before_any_root_and_one_resolution(open_fleet):
    fleet = open_fleet(alerts={"destinations": [UNSENT]})
    proved_at = fleet.clock.now()
    traces = [looping(proved_at) for _ in range(200)]
    fleet.send(*traces[:3])
    fleet.send(*traces[3:])
    fleet.advance(11, every=1)

    (opened,) = outbox(fleet.store)
    assert opened.created_at - proved_at <= 15 * SECOND
    incident = opened.message.incident
    assert (incident.severity, incident.impact.findings, incident.agent) == ("critical", 200, "shop")

    fleet.send(*(trace.request([trace.root().spans[-1]]) for trace in traces))
    for _ in range(5):
        fleet.advance(300)
        fleet.send(Trace(at=fleet.clock.now()).llm().root())

    assert [(each.event, each.incident_id) for each in outbox(fleet.store)] == [
        ("opened", incident.id),
        ("resolved", incident.id),
    ]
    resolved = outbox(fleet.store)[1].message.incident
    assert (resolved.agent, resolved.resolution, resolved.impact.findings) == ("support", "recovered", 200)


def test_agents_tools_and_environments_have_incidents_of_their_own(desk):
    for fields in ({}, {}, {"agent": "billing"}, {"subject": "fetch"}, {"environment": "staging"}):
        desk.find(**fields)
    assert [each.impact.findings for each in desk.incidents()] == [2, 1, 1, 1]


def test_learning_the_agent_renames_the_incident_and_later_open_runs_join_it(desk):
    findings = desk.find(2, agent="shop")
    desk.revise(findings, dimensions={"agent": "support", "service": "shop", "environment": "prod"})
    desk.find(agent="shop")
    desk.find(agent="support", environment="prod")

    (incident,) = desk.incidents()
    assert (incident.agent, incident.environment, incident.impact.findings) == ("support", "prod", 4)
    assert desk.told() == ["opened"]


def test_an_incident_that_turns_out_to_be_two_agents_says_so_and_outlives_a_silence_on_one(desk):
    add_silence(desk.store, DAY, agent="support")
    desk.find()
    unnamed = desk.find(agent="shop")
    assert desk.told() == []
    desk.revise(unnamed, dimensions={"agent": "billing", "service": "shop"})

    (incident,) = desk.incidents()
    assert incident.title.startswith("support and 1 more: ")
    assert desk.told() == ["opened"]


def test_redelivered_findings_change_no_count_and_reopen_nothing(desk):
    findings = desk.find(3, wasted_usd=1.0)
    recover(desk)
    desk.restart()
    desk.publish(findings)
    desk.advance(10)

    (incident,) = desk.incidents()
    assert (incident.status, incident.impact.findings, incident.impact.wasted_usd) == ("resolved", 3, 3.0)
    assert desk.told() == ["opened", "resolved"]


def test_a_run_that_goes_on_wasting_keeps_its_incident_open(desk):
    findings = desk.find(wasted_usd=1.0)
    desk.advance(600)
    desk.revise(findings, wasted_usd=2.0)
    recover(desk, minutes=10)
    assert desk.told() == ["opened"]


def test_withdrawn_findings_are_not_counted_and_the_last_one_ends_the_incident(desk):
    first, second = desk.find(2)
    desk.revise([first], status=FindingStatus.WITHDRAWN)
    assert desk.incidents()[0].impact.findings == 1
    desk.revise([second], status=FindingStatus.WITHDRAWN)
    desk.advance(360)
    assert desk.incidents() == []
    assert outbox(desk.store)[-1].message.incident.resolution == "withdrawn"


def test_a_finding_withdrawn_at_once_tells_nobody(desk):
    findings = [desk.finding()]
    desk.publish(findings)
    desk.revise(findings, status=FindingStatus.WITHDRAWN)
    desk.advance(400, every=200)
    assert desk.told() == []


def test_an_escalation_within_five_minutes_of_a_notification_waits(desk):
    desk.find()
    desk.find(30)
    assert desk.incidents()[0].severity == "critical"
    desk.advance(290)
    assert desk.told() == ["opened"]
    desk.advance(5)
    assert desk.told() == ["opened", "escalated"]


def test_a_burst_whose_runs_have_all_ended_is_over_though_no_other_traffic_follows(open_fleet):
    fleet = open_fleet(alerts={"destinations": [UNSENT]})
    traces = [looping(fleet.clock.now()) for _ in range(12)]
    fleet.send(*traces)
    fleet.advance(5)
    roots = [trace.request([trace.root().spans[-1]]) for trace in traces]
    fleet.send(*roots[1:])
    fleet.advance(20 * 60, every=600)
    assert [each.event for each in outbox(fleet.store)] == ["opened"]

    fleet.send(roots[0])
    fleet.advance(120, every=60)
    told = [(each.event, each.message.incident.resolution) for each in outbox(fleet.store)]
    assert told == [("opened", ""), ("resolved", "lapsed")]


def test_an_incident_does_not_recover_without_a_healthy_run_of_its_agent(desk):
    for _ in range(4):
        desk.healthy()
        desk.advance(300)
    desk.find()
    desk.healthy(agents=["billing"])
    desk.advance(6 * 3600, every=3 * 3600)
    assert desk.told() == ["opened"]
    desk.advance(2 * 86400)
    assert desk.incidents()[0].resolution == "lapsed"


def test_a_problem_that_keeps_returning_stops_flapping(desk):
    for _ in range(4):
        desk.find()
        recover(desk, minutes=20)
    assert desk.told() == ["opened", "resolved", "opened"]


def test_a_cohort_incident_lasts_as_long_as_its_finding_and_can_recur(desk):
    findings = desk.find(kind="cohort_regression", **COHORT)
    recover(desk, minutes=180)
    assert desk.told() == ["opened"]
    findings = desk.revise(findings, status=FindingStatus.RESOLVED)
    desk.advance(360)
    desk.revise(findings, status=FindingStatus.ACTIVE)
    desk.advance(5)
    assert desk.told() == ["opened", "resolved", "opened"]
    assert [each.occurrence for each in desk.incidents()] == [1, 2]


def test_a_cohort_that_is_refined_and_moves_several_metrics_is_one_incident(desk):
    refined = {"model": "m2", "region": "eu"}
    first = desk.revise(desk.find(kind="cohort_regression", **COHORT), cohort=refined)
    second = desk.find(kind="cohort_regression", cohort=refined, metric="tokens", effect=0.3)
    (incident,) = desk.incidents()
    assert incident.title == "support: Regression in the quality score for model m2 and region eu"
    assert "2 metrics changed" in incident.reasons

    desk.revise(first + second, status=FindingStatus.RESOLVED, evidence={"resolution": "accepted"})
    desk.advance(360)
    assert (desk.told(), desk.incidents()[0].resolution) == (["opened", "resolved"], "accepted")


def test_symptoms_that_rise_together_in_nested_cohorts_are_one_incident(desk):
    def find(metric, **cohort):
        desk.find(kind="cohort_regression", **{**COHORT, "metric": metric, "cohort": cohort})

    find("symptom:refusal", model="m2", region="eu")
    assert desk.incidents()[0].title == "support: Regression in refusals for model m2 and region eu"
    find("symptom_rate", model="m2")
    assert desk.told() == ["opened"]
    find("symptom:refusal", tenant="acme")
    assert len(desk.incidents()) == 2


def test_a_title_says_nothing_twice(desk):
    desk.find(kind="cohort_regression", **{**COHORT, "cohort": {"agent": "support"}})
    desk.find(kind="environment_fault", cohort={"node": "n3"}, metric="environment_failure_rate")
    assert {each.title for each in desk.incidents()} == {
        "support: Regression in the quality score",
        "support: The environment is failing runs for node n3",
    }


def test_a_closed_cohort_incident_stays_closed_while_its_finding_is_revised(desk):
    findings = desk.find(kind="cohort_regression", **COHORT)
    record_action(desk.store, desk.incidents()[0].id, ActionKind.CLOSE)
    desk.advance(3600)
    desk.revise(findings, effect=0.12, detected_at=desk.clock.now())
    desk.advance(10)
    assert desk.told() == ["opened", "resolved"]


def test_a_recurrence_shows_the_earlier_occurrence_and_its_note(desk):
    desk.find()
    in_flight = desk.finding()
    record_action(desk.store, desk.incidents()[0].id, ActionKind.CLOSE, note="The model was being weird")
    desk.publish([in_flight])
    assert len(desk.incidents()) == 1

    desk.advance(3600)
    desk.find(agent="shop")
    (earlier,) = earlier_occurrences(desk.store, desk.incidents()[1])
    assert (
        earlier.actions[0].note == outbox(desk.store)[-1].message.earlier_note == "The model was being weird"
    )


def test_an_acknowledged_incident_still_escalates(desk):
    desk.find()
    record_action(desk.store, desk.incidents()[0].id, ActionKind.ACKNOWLEDGE)
    desk.find(30)
    desk.advance(400, every=200)
    assert desk.told() == ["opened", "acknowledged", "escalated"]
    assert desk.incidents()[0].status == "acknowledged"


def test_a_silence_holds_notifications_until_it_runs_out_or_is_ended(desk):
    add_silence(desk.store, 10 * MINUTE, agent="support")
    other = add_silence(desk.store, DAY, agent="billing")
    desk.find()
    desk.find(agent="billing")
    assert desk.told() == []
    desk.advance(600)
    assert desk.told() == ["opened"]
    end_silence(desk.store, other.id)
    desk.advance(1)
    assert desk.told() == ["opened", "opened"]


def test_a_silenced_incident_still_resolves_and_only_its_recurrence_stays_silent(desk):
    desk.find()
    add_silence(desk.store, 2 * HOUR, incident=desk.incidents()[0])
    recover(desk)
    desk.find()
    assert desk.told() == ["opened", "resolved"]
    desk.find(subject="fetch")
    assert desk.told() == ["opened", "resolved", "opened"]


def test_a_backfill_is_shown_whole_but_sends_only_a_few_warnings(desk):
    old = desk.clock.now() - 3 * DAY
    desk.publish([desk.finding(agent=f"agent{n % 30}", detected_at=old, wasted_usd=9.0) for n in range(600)])
    desk.advance(5)
    desk.advance(4 * 3600, every=2 * 3600)
    assert len(desk.incidents()) == 30
    assert [each.message.incident.severity for each in outbox(desk.store)] == ["warning"] * 3


def test_tool_names_that_hold_ids_make_a_bounded_number_of_incidents(desk):
    for _ in range(2):
        desk.publish([desk.finding(subject=f"job_{n}") for n in range(100)])
    assert len(desk.incidents()) == 11
    assert sum(each.impact.findings for each in desk.incidents()) == 200


def test_two_copies_of_the_job_make_the_same_notifications_and_keep_an_operators_action(desk):
    desk.healthy()
    copies = [desk.job, Incidents(desk.settings, desk.store)]

    def both(step):
        step()
        copies.reverse()
        desk.job = copies[0]
        desk.advance(5)

    both(desk.find)
    record_action(desk.store, desk.incidents()[0].id, ActionKind.ACKNOWLEDGE)
    both(desk.find)
    both(lambda: recover(desk))
    assert desk.told() == ["opened", "acknowledged", "resolved"]
    assert [each.impact.findings for each in desk.incidents()] == [2]


def test_a_copy_that_stalls_during_an_update_neither_duplicates_a_notification_nor_reopens_the_incident(
    desk, monkeypatch
):
    desk.publish([desk.finding()])
    stalled, insert = [], desk.store.insert
    with monkeypatch.context() as patch:
        patch.setattr(desk.store, "insert", lambda table, rows: stalled.append((table, rows)))
        desk.advance(5)
    assert any(table == "notifications" and rows for table, rows in stalled)
    desk.restart()
    desk.advance(1)
    recover(desk)
    for table, rows in stalled:
        insert(table, rows)
    assert desk.told() == ["opened", "resolved"]
    assert desk.incidents()[0].status == "resolved"


@pytest.mark.parametrize("table", ["incident_findings", "notifications", "incidents"])
def test_a_failure_at_any_write_loses_nothing(desk, monkeypatch, table):
    insert = desk.store.insert

    def failing(name, rows):
        if name == table and rows:
            raise StoreError("down")
        insert(name, rows)

    with monkeypatch.context() as patch:
        patch.setattr(desk.store, "insert", failing)
        with pytest.raises(StoreError):
            desk.find(2)
    desk.restart()
    desk.advance(10, every=5)
    assert desk.told() == ["opened"]
    assert [each.impact.findings for each in desk.incidents()] == [2]


def test_an_idle_tick_reads_nothing(desk, monkeypatch):
    desk.find()
    desk.advance(120, every=60)
    if not desk.store.embedded:
        pytest.skip("a server has to be polled")
    for method in ("rows", "select"):
        monkeypatch.setattr(desk.store, method, lambda *_: pytest.fail("an idle tick made a query"))
    desk.advance(300, every=1)
