"""Alerts from a real `fleetlens serve` to a real receiver."""

import time

import pytest
from standardwebhooks.webhooks import Webhook

from testkit.api import every_item
from testkit.server import Server, eventually
from testkit.traces import Trace
from tests.support.incidents import looping
from tests.support.receiver import HANG, Receiver

pytestmark = pytest.mark.system

SECRET = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="


def alerts(receiver, **more):
    return {"destinations": [{"type": "webhook", "url": receiver.url, "secret": SECRET}], **more}


def items(server, what):
    return server.api.get(f"/api/v1/{what}").json()["items"]


def all_incidents(server):
    return every_item(server.api, "/api/v1/incidents")


def test_two_hundred_looping_runs_make_one_notification_with_default_settings(tmp_path):
    with Receiver() as receiver, Server(tmp_path, {"alerts": alerts(receiver)}) as server:
        requests = [looping(time.time_ns()).request().SerializeToString() for _ in range(200)]
        sent = time.monotonic()
        for start in range(0, 200, 25):
            server.send(b"".join(requests[start : start + 25]))
        (request,) = eventually(lambda: receiver.requests, every=0.05)
        print(f"notified {time.monotonic() - sent:.1f} s after the first span was sent")

        eventually(lambda: items(server, "incidents")[0]["impact"]["findings"] == 200)
        assert Webhook(SECRET).verify(request.body, request.headers)["data"]["severity"] == "critical"
        assert len(items(server, "incidents")) == len(items(server, "deliveries")) == 1


def test_three_hundred_agent_names_make_five_alerts_and_a_summary_and_another_service_gets_its_own(tmp_path):
    with Receiver() as receiver, Server(tmp_path, {"alerts": alerts(receiver)}) as server:
        traces = [looping(time.time_ns(), agent=f"worker-{n:04x}").root() for n in range(300)]
        server.send(b"".join(trace.request().SerializeToString() for trace in traces))
        other = looping(time.time_ns(), agent="payments").root()
        other.resource["service.name"] = "billing"
        server.send(other)

        eventually(lambda: len(receiver.requests) >= 7)
        eventually(lambda: any(each["impact"].get("incidents") == 295 for each in all_incidents(server)))
        assert len(items(server, "deliveries")) == 7
        assert "payments" in [request.json["data"]["agent"] for request in receiver.requests]


def test_kill_9_before_and_during_delivery_loses_nothing_and_repeats_the_id(tmp_path):
    with Receiver(HANG) as receiver:
        settings = {"alerts": alerts(receiver, resolve_after="5s"), "sampling": {"settle": "1s"}}
        with Server(tmp_path, settings) as server:
            server.send(looping(time.time_ns()))
            eventually(lambda: items(server, "findings"), every=0.05)
            server.kill()
            assert receiver.requests == []

            server.start()
            eventually(lambda: receiver.requests, every=0.05)
            server.kill()

            server.start()
            eventually(lambda: receiver.accepted)
            server.send(Trace(at=time.time_ns()).llm().root())
            eventually(lambda: [each["state"] for each in items(server, "deliveries")] == ["delivered"] * 2)

    bodies = [Webhook(SECRET).verify(request.body, request.headers) for request in receiver.requests]
    assert [body["type"] for body in bodies] == ["incident.opened", "incident.opened", "incident.resolved"]
    first, repeat, resolution = (request.headers["webhook-id"] for request in receiver.requests)
    assert first == repeat != resolution
