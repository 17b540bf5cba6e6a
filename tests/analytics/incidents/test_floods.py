"""Many incidents at once, as when names hold ids."""

import random
import string
import uuid

import pytest

from fleetlens_analytics.incidents.actions import record_action
from fleetlens_core.clock import DAY
from fleetlens_core.model.incident import ActionKind
from fleetlens_core.settings.alerts import DestinationType
from testkit.api import api_client, every_item
from tests.support.incidents import UNSENT, OnCall, deliver, outbox
from tests.support.pages import visit
from tests.support.receiver import Receiver

RANDOM = random.Random(15)
REAL = {"agent": "payments", "service": "billing"}


def an_id():
    return str(uuid.UUID(int=RANDOM.getrandbits(128)))


def a_word():
    return "".join(RANDOM.choices(string.ascii_lowercase, k=9))


def flood(desk, count, *names, value=lambda name: f"{name}-{an_id()}", **fields):
    desk.publish([desk.finding(**{name: value(name) for name in names}, **fields) for _ in range(count)])
    desk.advance(10, every=5)


def messages(desk, event="opened", destination=None):
    return [
        each.message.incident
        for each in outbox(desk.store)
        if each.event == event and destination in (None, each.destination)
    ]


def summaries(incidents):
    return [each for each in incidents if "more incident" in each.title]


@pytest.fixture
def desk(open_store):
    return OnCall(open_store)


@pytest.mark.parametrize(
    ("names", "value"),
    [
        (["agent"], lambda _: f"worker-{an_id()}"),
        (["environment"], lambda _: f"preview-{an_id()}"),
        (["agent", "service"], lambda _: f"shop-{an_id()}"),
        (["agent", "service", "subject", "environment"], lambda _: an_id()),
    ],
)
def test_unique_names_make_five_alerts_and_a_summary_and_another_service_is_still_alerted(desk, names, value):
    flood(desk, 40, *names, value=value)
    assert len(messages(desk)) == 6
    assert summaries(messages(desk))[0].title == "35 more incidents: Runs are looping"
    desk.find(**REAL)
    assert [each.agent for each in messages(desk)[6:]] == ["payments"]


@pytest.mark.parametrize(
    ("names", "value", "real"),
    [
        (["service"], lambda _: f"shop-{an_id()}", {"service": "shop-payments"}),
        (["agent", "service", "subject"], lambda _: f"shop-{a_word()}", {"service": "billing"}),
        (["agent", "service"], lambda _: a_word(), {"service": "billing", "subject": "charge"}),
        (["agent"], lambda _: f"worker-{an_id()}", {"service": "shop"}),
    ],
)
def test_a_new_agent_that_differs_from_a_flood_is_alerted(desk, names, value, real):
    flood(desk, 40, *names, value=value)
    desk.find(agent="payments", **real)
    assert len(messages(desk)) <= 10
    assert messages(desk)[-1].agent == "payments"


def test_a_known_agent_is_alerted_during_a_flood_in_its_own_service(desk):
    desk.healthy(agents=["checkout"])
    desk.advance(7200, every=3600)
    flood(desk, 40, "agent", value=lambda _: a_word())
    desk.find(agent="checkout")
    assert (len(messages(desk)), messages(desk)[-1].agent) == (12, "checkout")


@pytest.mark.parametrize("names", [["agent"], ["environment"], ["agent", "service"], ["subject"]])
def test_eight_real_incidents_are_each_alerted(desk, names):
    for words in (("billing", "search", "mail", "docs"), ("legal", "sales", "triage", "refunds")):
        desk.publish([desk.finding(**dict.fromkeys(names, f"acme-{word}")) for word in words])
    desk.advance(10, every=5)
    assert (len(messages(desk)), summaries(messages(desk))) == (8, [])


def test_a_flood_of_several_kinds_makes_five_alerts_and_a_summary_of_each_kind(desk):
    for kind in ("loop", "context_exhausted", "false_completion"):
        flood(desk, 20, "agent", kind=kind, subject=kind)
    assert (len(messages(desk)), len(summaries(messages(desk)))) == (8, 3)


def test_a_slow_flood_is_limited_too_because_new_names_with_ids_are_counted_over_a_day(open_store):
    desk = OnCall(open_store, {**UNSENT, "flood_after": 1})
    flood(desk, 1, "agent")
    desk.advance(7200)
    flood(desk, 1, "agent")
    assert [each.is_flood for each in messages(desk)] == [False, True]


def test_unique_cohort_values_make_five_alerts_and_a_summary(desk):
    regression = {"kind": "cohort_regression", "metric": "score:quality", "effect": 0.03}
    flood(desk, 40, "cohort", value=lambda _: {"tenant": an_id()}, **regression)
    assert (len(messages(desk)), len(summaries(messages(desk)))) == (6, 1)


def test_names_with_nothing_in_common_make_ten_alerts_and_a_known_service_is_still_alerted(desk):
    desk.healthy(agents=["payments"], service="billing")
    desk.advance(7200, every=3600)
    flood(desk, 100, "agent", "service", "subject", value=lambda _: a_word())
    assert len(messages(desk)) == 11
    desk.find(**REAL)
    assert messages(desk)[-1].agent == "payments"


def test_floods_in_several_services_leave_room_for_another(desk):
    for service in ("shop", "search", "mail"):
        flood(desk, 30, "agent", service=service)
    desk.find(**REAL)
    assert (len(messages(desk)), messages(desk)[-1].agent) == (14, "payments")


def test_a_flood_of_over_an_hour_with_restarts_makes_one_summary_and_one_resolution_for_each_alert(desk):
    for _ in range(3):
        flood(desk, 8, "agent")
        desk.restart()
        desk.advance(2400)
    desk.advance(3 * 86400)
    assert len(messages(desk)) == len(messages(desk, "resolved")) == 6
    assert summaries(messages(desk, "resolved"))[0].impact.incidents == 19

    flood(desk, 8, "agent")
    assert len(messages(desk)) == 12


def test_warnings_never_hold_back_a_critical_incident_even_one_that_was_in_the_summary(desk):
    flood(desk, 20, "agent", value=lambda _: a_word())
    desk.find(agent="checkout")
    assert len(messages(desk)) == 11
    desk.find(30, agent="checkout")
    assert (messages(desk)[-1].agent, messages(desk)[-1].severity) == ("checkout", "critical")
    assert summaries(desk.incidents())[0].impact.incidents == 10


def test_each_destination_hears_of_its_own_agents_and_no_others(open_store):
    routes = {"all": {}, "team": {"agents": ["checkout"]}, "bots": {"agents": ["bot-*"]}}
    desk = OnCall(open_store, *({**UNSENT, "name": name, **route} for name, route in routes.items()))
    flood(desk, 30, "agent")
    flood(desk, 8, "agent", value=lambda _: f"bot-{an_id()}")
    desk.find(agent="checkout")

    assert len(messages(desk, destination="all")) == 11
    assert [each.agent for each in messages(desk, destination="team")] == ["checkout"]
    (summary,) = summaries(messages(desk, destination="bots"))
    assert [name[:4] for name in summary.agents] == ["bot-"] * summary.impact.incidents == ["bot-"] * 3


def test_an_agent_among_hundreds_that_share_an_incident_is_still_routed(open_store):
    desk = OnCall(open_store, {**UNSENT, "agents": ["zebra"]})
    unnamed = desk.find(100, agent="shop")
    names = [*(f"worker-{n}" for n in range(99)), "zebra"]
    for finding, name in zip(unnamed, names, strict=True):
        finding.dimensions["agent"] = name
    desk.revise(unnamed)
    assert [each.title for each in messages(desk)] == ["worker-0 and 99 more: Runs are looping on search"]


def test_the_summary_leads_to_every_incident_in_it_and_back(desk):
    flood(desk, 30, "agent")
    client = api_client(desk)
    (summary,) = summaries(messages(desk))
    counted = every_item(client, "/api/v1/incidents", flood_id=summary.id, limit=10)
    listed = {each["id"] for each in every_item(client, "/api/v1/incidents")}
    assert len(counted) == 25
    assert {each["id"] for each in counted} == listed - {each.id for each in messages(desk)}

    path = f"/incidents/{counted[0]['id']}"
    assert client.get(f"/api/v1{path}").json()["held_back"][0]["flood_id"] == summary.id
    assert f"/incidents/{summary.id}" in visit(client, path).links
    whole_list = f"/incidents?flood_id={summary.id}"
    assert whole_list in visit(client, f"/incidents/{summary.id}").links
    assert all(each["title"] in visit(client, whole_list).text for each in counted[::8])


def test_the_sql_view_counts_each_incident_and_its_cost_once(desk):
    flood(desk, 30, "agent", wasted_usd=1.0)
    assert desk.store.rows("SELECT count(), sum(wasted_usd) FROM fleet_incidents")[0] == (30, 30)


def test_a_silence_on_the_environment_of_a_flood_covers_its_summary(desk):
    flood(desk, 8, "agent", environment="staging")
    client = api_client(desk)
    (held, *_) = every_item(client, "/api/v1/incidents", flood_id=summaries(messages(desk))[0].id)
    client.post("/api/v1/silences", json={"duration": "2h", "environment": "staging"})
    desk.find(30, agent=held["agent"], environment="staging")
    desk.advance(600)
    assert summaries(desk.incidents())[0].severity == "critical"
    assert messages(desk, "escalated") == []


def test_a_closed_summary_is_resolved_and_a_flood_that_goes_on_opens_another(desk):
    flood(desk, 8, "agent")
    record_action(desk.store, summaries(messages(desk))[0].id, ActionKind.CLOSE, note="Ids in the names")
    flood(desk, 2, "agent")
    assert [each.impact.incidents for each in summaries(messages(desk))] == [3, 2]
    assert len(messages(desk, "resolved")) == 1
    assert outbox(desk.store)[-1].message.earlier_note == "Ids in the names"


def test_every_type_of_destination_gets_the_summary(open_store):
    with Receiver() as receiver:
        destinations = [
            {"type": kind, "url": f"{receiver.url}/{kind}", "flood_after": 2}
            | ({"routing_key": "k" * 32} if kind == "pagerduty" else {})
            for kind in DestinationType
        ]
        desk = OnCall(open_store, *destinations)
        flood(desk, 30, "agent")
        for _ in range(5):
            deliver(desk.notifier)
            desk.advance(1)
    for kind in DestinationType:
        requests = [request for request in receiver.requests if request.path.startswith(f"/{kind}")]
        assert len(requests) == 3, kind
        assert b"28 more incidents" in requests[-1].body, kind


@pytest.mark.system
def test_the_statements_of_a_flood_do_not_grow_with_its_incidents(desk):
    statements, rows = [], desk.store.rows
    desk.store.rows = lambda sql, *rest: statements.append(sql) or rows(sql, *rest)
    agents = [an_id() for _ in range(300)]
    for _ in range(2):  # the second time they are recurrences, whose usual rate is looked up
        desk.publish([desk.finding(agent=agent) for agent in agents])
        desk.advance(10)
        desk.healthy(agents=agents)
        desk.advance(3600)
    assert [each.resolution for each in desk.incidents() if each.agent] == ["recovered"] * 600
    assert len(statements) < 150


def test_the_limit_on_old_evidence_outlasts_a_restart_and_leaves_live_incidents_alone(desk):
    for _ in range(3):
        flood(desk, 10, "agent", detected_at=desk.clock.now() - DAY)
        desk.restart()
    assert len(messages(desk)) == 3
    desk.find()
    assert len(messages(desk)) == 4


def test_old_evidence_that_keeps_coming_is_still_sent_three_times_an_hour(desk):
    for _ in range(3):
        flood(desk, 4, "agent", detected_at=desk.clock.now() - DAY)
        desk.advance(2400)
    assert len(messages(desk)) == 6


def test_evidence_that_turns_out_to_be_live_is_sent_at_once(desk):
    old = desk.clock.now() - DAY
    sent = desk.find(12, detected_at=old)
    flood(desk, 2, "agent", detected_at=old)
    held = desk.find(detected_at=old, **REAL)
    desk.revise(sent + held, detected_at=desk.clock.now())
    assert [each.severity for each in messages(desk, "escalated")] == ["critical"]
    assert messages(desk)[-1].agent == "payments"
