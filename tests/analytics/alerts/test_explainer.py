import threading
import time

import pytest

from fleetlens_analytics.alerts import explainer
from fleetlens_analytics.alerts.notifier import Notifier
from fleetlens_core.model.incident import Severity
from fleetlens_core.model.notification import AlertLabels, Event, Message, Notification
from fleetlens_core.queries import notifications
from fleetlens_core.store.errors import OverLimitError
from testkit.server import eventually
from tests.support.incidents import OnCall, deliver, outbox
from tests.support.receiver import Receiver
from tests.support.releases import Shop

pytestmark = pytest.mark.jobs("tracker")


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def webhook(receiver, name="hook", **more):
    return {"type": "webhook", "name": name, "url": f"{receiver.url}/{name}", **more}


def queue(shop, destination):
    incident, now = shop.incident, shop.fleet.clock.now()
    labels = AlertLabels(severity=incident.severity, agent=incident.agent, environment="")
    notification = Notification(
        id=f"msg_{destination}",
        incident_id=incident.id,
        destination=destination,
        event=Event.OPENED,
        sequence=1,
        created_at=now,
        message=Message(incident=incident, announced=labels),
    )
    notifications.insert(shop.fleet.store, [notification])


def test_an_alert_names_the_cause_and_quotes_it_only_where_content_is_on(open_fleet, receiver):
    destinations = [webhook(receiver, "plain"), webhook(receiver, "full", include_content=True)]
    shop = Shop(open_fleet(alerts={"destinations": destinations}))
    shop.break_with("error")
    notifier = Notifier(shop.fleet.settings, shop.fleet.store)
    deliver(notifier)
    queue(shop, "plain")
    queue(shop, "full")
    deliver(notifier)

    sent = {request.path: request for request in receiver.requests}
    facts = sent["/plain"].json["data"]["facts"]
    assert facts["What the bad runs share"].startswith("book fails with ValueError: 50 of 60 bad runs")
    assert facts["What changed"].startswith("Prompt v2 reached support")
    assert facts["Who is affected"] == "60 bad runs: 1 agent, 2 tenants, 12 users, 60 sessions."
    assert b"invalid date" not in sent["/plain"].body
    assert b"user-" not in sent["/plain"].body
    quoted = sent["/full"].json["data"]["facts"]["Shared text"]
    assert quoted.startswith("invalid date {…} in")
    assert "<" not in quoted


def test_a_pager_that_takes_only_critical_incidents_gets_a_recent_explanation(open_fleet, receiver):
    shop = Shop(open_fleet(alerts={"destinations": [webhook(receiver, min_severity="critical")]}))
    shop.break_with("error")
    notifier = Notifier(shop.fleet.settings, shop.fleet.store)
    deliver(notifier)
    shop.serve("v2", fault="error")
    shop.change_incident(last_seen=shop.fleet.clock.now())
    deliver(notifier)
    shop.change_incident(severity=Severity.CRITICAL)
    queue(shop, "hook")
    deliver(notifier)
    [request] = receiver.requests
    assert "100 of 120 bad runs" in request.json["data"]["facts"]["What the bad runs share"]


def test_an_explanation_that_hangs_does_not_hold_back_the_alert(open_store, receiver, monkeypatch):
    started, released = threading.Event(), threading.Event()
    monkeypatch.setattr(explainer, "explain", lambda *_: started.set() or (released.wait(60) and 1 / 0))
    desk = OnCall(open_store, webhook(receiver))
    desk.publish([desk.finding()])
    try:
        desk.notifier.tick()
        assert started.wait(30)
        desk.advance(5)
        eventually(lambda: desk.notifier.tick() or outbox(desk.store)[0].state == "delivered")
        assert desk.notifier.busy
    finally:
        released.set()
        while desk.notifier.busy:
            time.sleep(0.005)
    assert "What the bad runs share" not in receiver.requests[0].json["data"]["facts"]


@pytest.mark.parametrize("error", [OverLimitError("too slow"), ZeroDivisionError()])
def test_an_explanation_that_fails_is_tried_once_and_loses_no_alert(open_store, receiver, monkeypatch, error):
    tried = []

    def fail(store, settings, incident):
        tried.append(incident.id)
        raise error

    monkeypatch.setattr(explainer, "explain", fail)
    desk = OnCall(open_store, webhook(receiver))
    desk.publish([desk.finding()])
    deliver(desk.notifier)
    desk.advance(5)
    deliver(desk.notifier)
    assert tried == [request.json["data"]["id"] for request in receiver.accepted] == [desk.incidents()[0].id]
