import pytest

from testkit.api import api_client, every_item
from tests.support.incidents import OnCall, deliver
from tests.support.receiver import Receiver

INCIDENTS = "/api/v1/incidents"


@pytest.fixture
def on_call(open_store):
    return OnCall(open_store)


def test_incidents_are_filtered_and_paged_and_list_their_findings(on_call):
    findings = on_call.find(12)
    on_call.find(agent="billing", environment="prod")
    on_call.find(kind="false_completion", subject="")
    client = api_client(on_call)

    def kinds(**filters):
        return [(each["kind"], each["agent"]) for each in every_item(client, INCIDENTS, limit=2, **filters)]

    assert kinds() == [("false_completion", "support"), ("loop", "billing"), ("loop", "support")]
    assert kinds(severity="critical") == kinds(kind="loop", agent="support") == [("loop", "support")]
    assert kinds(environment="prod") == [("loop", "billing")]
    assert kinds(until="2025-01-01T00:00:00Z") == kinds(agent="' OR 1 --") == []
    listed = every_item(client, f"{INCIDENTS}/{on_call.incidents()[0].id}/findings", limit=5)
    assert [each["id"] for each in listed] == [each.id for each in findings]


def test_actions_show_before_the_job_has_run_and_notes_show_on_a_recurrence(on_call):
    on_call.find()
    client = api_client(on_call)
    path = f"{INCIDENTS}/{on_call.incidents()[0].id}"

    assert client.post(f"{path}/acknowledge").json()["status"] == "acknowledged"
    assert every_item(client, INCIDENTS, status="open") == []
    assert (
        client.post(f"{path}/close", json={"author": "sam", "note": "Bad index"}).json()["status"] == "closed"
    )
    assert len(every_item(client, INCIDENTS, status="closed")) == 1
    assert client.post(f"{path}/acknowledge").status_code == 409

    on_call.advance(60)
    on_call.find()
    again = client.get(f"{INCIDENTS}/{on_call.incidents()[1].id}").json()
    assert (again["occurrence"], again["earlier"][0]["actions"][-1]["note"]) == (2, "Bad index")
    assert client.get(f"{INCIDENTS}/{'0' * 32}").status_code == 404


def test_silences_are_made_listed_and_ended(on_call):
    on_call.find()
    client = api_client(on_call)
    path = f"{INCIDENTS}/{on_call.incidents()[0].id}"
    own = client.post(f"{path}/silence", json={"duration": "2h"}).json()
    client.post("/api/v1/silences", json={"duration": "1d", "agent": "billing", "kind": "loop"})

    assert len(every_item(client, "/api/v1/silences", limit=1)) == 2
    assert client.get(path).json()["silenced_until"] == own["ends_at"]
    assert client.delete(f"/api/v1/silences/{own['id']}").status_code == 200
    assert client.get(path).json()["silenced_until"] is None
    for duration in ("soon", "0s", "91d"):
        assert client.post("/api/v1/silences", json={"duration": duration}).status_code == 422


def test_attempts_are_shown_without_the_destinations_url(open_store):
    with Receiver(503) as receiver:
        on_call = OnCall(open_store, {"type": "slack", "url": f"{receiver.url}/hunter2"})
        on_call.find()
        deliver(on_call.notifier)
    reply = api_client(on_call).get("/api/v1/deliveries", params={"state": "pending", "destination": "slack"})
    (delivery,) = reply.json()["items"]
    assert [each["error"] for each in delivery["attempts"]] == ["HTTP 503 Service Unavailable"]
    assert delivery["next_attempt_at"] > delivery["created_at"]
    assert "hunter2" not in reply.text


def test_a_kind_without_findings_can_be_silenced_but_is_refused_as_a_filter_on_findings(api):
    silence = api.post("/api/v1/silences", json={"duration": "1h", "kind": "no_traffic"})
    assert (silence.status_code, silence.json()["kind"]) == (201, "no_traffic")
    paths = (INCIDENTS, "/incidents", "/api/v1/findings", "/findings", "/api/v1/runs", "/runs")
    assert [api.get(path, params={"kind": "no_traffic"}).status_code for path in paths] == [200] * 2 + [
        422
    ] * 4
