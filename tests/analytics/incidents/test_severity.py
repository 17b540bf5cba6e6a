from fleetlens_analytics.incidents.impact import is_usual
from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.kinds import FINDING_KINDS
from tests.support.incidents import UNSENT, OnCall, outbox


def cohort(effect, share, metric="score:quality"):
    fields = {"cohort": {"model": "m2"}, "metric": metric, "effect": effect, "session_share": share}
    return {"kind": "cohort_regression", **fields}


# Bad runs, healthy runs, the findings' fields, the expected severity, and part of the expected reason.
CASES = [
    (2, 0, {}, "warning", "100.0% of sessions affected (2 in 15 min)"),
    (20, 380, {}, "warning", "5.0% of sessions"),
    (20, 30, {}, "critical", "40.0% of sessions"),
    (20, 30, {"session_id": "one"}, "warning", "(1 in 15 min)"),
    (2, 100, {"wasted_usd": 40.0}, "critical", "$80.00 wasted"),
    (2, 0, {"confidence": Confidence.LOW}, "info", "confidence is low"),
    (20, 0, {"confidence": Confidence.LOW}, "warning", "confidence is low"),
    (20, 0, {"kind": "context_risk", "informational": True}, "info", "informational"),
    (20, 0, {"kind": "context_risk"}, "warning", "does not rise above warning"),
    (1, 0, {"agent": "payments"}, "critical", "criticality is high"),
    (1, 0, {"agent": "toy"}, "info", "criticality is low"),
    (1, 0, cohort(0.11, 0.4), "critical", "11.0 points"),
    (1, 0, cohort(0.17, 0.08), "critical", "17.0 points"),
    (1, 0, cohort(0.03, 0.9), "warning", "3.0 points"),
    (1, 0, cohort(0.2, 0.1, "cost_usd"), "warning", "20% away"),
]


def test_severity_follows_impact_and_says_why(open_store):
    """Each case has an environment of its own, so that one update can assess them all."""
    desk = OnCall(open_store, {**UNSENT, "flood_after": 100}, criticality={"payments": "high", "toy": "low"})
    findings = []
    for number, (bad, healthy, fields, _, _) in enumerate(CASES):
        desk.healthy(healthy, environment=str(number))
        findings += [desk.finding(environment=str(number), **fields) for _ in range(bad)]
    desk.publish_with_runs(findings)

    incidents = sorted(desk.incidents(), key=lambda incident: int(incident.environment))
    notified = [notification.incident_id for notification in outbox(desk.store)]
    for incident, case in zip(incidents, CASES, strict=True):
        *_, severity, reason = case
        assert incident.severity == severity, case
        assert reason in ". ".join(incident.reasons), case
        assert notified.count(incident.id) == (0 if severity == "info" else 1), case


def test_suspected_loops_open_no_incident_until_they_are_confirmed(open_store):
    desk = OnCall(open_store)
    suspected = desk.find(20, informational=True, confidence=Confidence.LOW)
    assert (desk.incidents(), desk.told()) == ([], [])

    desk.revise(suspected, informational=False, confidence=Confidence.HIGH)
    desk.advance(5)
    assert [(each.severity, each.impact.findings) for each in desk.incidents()] == [("critical", 20)]
    assert desk.told() == ["opened"]


def test_a_noticeable_problem_escalates_after_an_hour(open_store):
    desk = OnCall(open_store)
    for _ in range(7):
        assert desk.told() in ([], ["opened"])
        desk.healthy(100)
        desk.find(10)
        desk.advance(600)
    assert desk.told() == ["opened", "escalated"]


def test_every_kind_of_finding_has_a_title_of_its_own(open_store):
    desk = OnCall(open_store)
    desk.publish([desk.finding(kind, subject=kind) for kind in FINDING_KINDS])
    titles = {each.title.replace(each.kind, "") for each in desk.incidents()}
    assert len(titles) == len(set(FINDING_KINDS) - {"drift"})


def test_a_steady_background_stays_visible_without_paging_and_a_surge_in_it_pages(open_store):
    desk = OnCall(open_store, resolve_after="1h")
    for _ in range(8):
        desk.healthy(200)
        desk.find(2)
        desk.advance(1800)
    assert desk.told() == ["opened", "resolved"]
    assert outbox(desk.store)[1].message.incident.resolution == "background"
    (shown,) = desk.incidents(statuses=["open"])
    assert (shown.severity, shown.background) == ("info", True)

    desk.healthy(200)
    desk.find(40)
    assert desk.told() == ["opened", "resolved", "opened"]


def test_a_borderline_count_neither_starts_nor_ends_a_background():
    assert is_usual(7, 2.0, was_usual=True)
    assert not is_usual(7, 2.0, was_usual=False)


def test_destinations_are_chosen_by_kind_severity_agent_and_environment(open_store):
    routes = {
        "pager": {"min_severity": "critical"},
        "loops": {"kinds": ["loop"]},
        "team": {"agents": ["sup*"]},
        "prod": {"environments": ["prod"]},
    }
    desk = OnCall(open_store, *({**UNSENT, "name": name, **route} for name, route in routes.items()))
    desk.healthy()
    desk.advance(60)

    def reached(count=1, **fields):
        before = {each.id for each in outbox(desk.store)}
        desk.find(count, **fields)
        return {each.destination for each in outbox(desk.store) if each.id not in before}

    assert reached(agent="billing", service="bank") == {"loops"}
    assert reached(20, agent="billing", service="bank") == {"pager"}
    assert reached(kind="false_completion", environment="prod") == {"team", "prod"}
    assert reached(kind="reward_hacking", agent="shop") == {"team"}
    assert reached(agent="", **cohort(0.03, 0.1)) == {"team", "prod"}


def test_a_count_of_sessions_from_before_a_surge_raises_no_severity(open_store, monkeypatch):
    monkeypatch.setattr("fleetlens_analytics.incidents.impact.CACHE_TIME_PER_SESSION", 10**10)
    desk = OnCall(open_store)
    desk.healthy(30)
    desk.find(1)
    desk.healthy(360)
    desk.find(9)
    [incident] = desk.incidents()
    assert (incident.severity, incident.impact.session_share) == ("warning", 0.025)
