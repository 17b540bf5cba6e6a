"""An operator's action is recorded once, shows immediately with its note, and is listed in time order."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetlens_core.clock import HOUR, SECOND
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import Action, ActionKind, Silence
from fleetlens_core.queries.acceptances import accepted_among
from testkit.api import api_client, every_item
from tests.support.incidents import OnCall, deliver, outbox
from tests.support.pages import visit
from tests.support.receiver import Receiver

LEVEL = {"kind": "cohort_regression", "cohort": {"model": "m2"}, "evidence": {"cannot_tell_from": []}}


class Operator(OnCall):
    """An operator who uses the pages and the API to act on the latest incident."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.client = api_client(self)

    @property
    def path(self):
        latest = self.store.scalar("SELECT id FROM incidents FINAL ORDER BY opened_at DESC, id DESC LIMIT 1")
        return f"/incidents/{latest}"

    def press(self, action, note="", **fields):
        self.clock.move_to(self.clock.now() + SECOND // 10)
        form = {"action": action, "note": note, "author": "Kim", **fields}
        reply = self.client.post(self.path, data=form, follow_redirects=False)
        assert reply.status_code == 303, reply.text

    def incident(self):
        return self.client.get(f"/api/v1{self.path}").json()

    def actions(self):
        return [(each["kind"], each["note"]) for each in self.incident()["actions"]]

    def find_levels(self, count):
        findings = [self.finding(**LEVEL, metric=f"score:s{n}", effect=0.03) for n in range(count)]
        self.publish(findings)
        self.advance(5)
        return findings

    def wait(self, seconds):
        self.advance(seconds)
        deliver(self.notifier)


@pytest.fixture
def operator(open_store):
    return Operator(open_store)


@pytest.fixture
def receiver():
    with Receiver(500) as receiver:
        yield receiver


@pytest.fixture
def retrying(open_store, receiver):
    """An incident has opened, and the first attempt to send its alert has failed."""
    operator = Operator(open_store, {"type": "webhook", "url": receiver.url})
    operator.find(kind="cohort_regression", cohort={"model": "m2"}, metric="tokens", effect=0.2)
    operator.wait(1)
    assert len(receiver.requests) == 1
    return operator


def accepted(receiver):
    return [request.json["type"] for request in receiver.accepted]


@pytest.mark.parametrize("ended_early", [False, True])
def test_a_silence_stops_a_retry_until_it_ends(retrying, receiver, ended_early):
    retrying.press("silence", duration="1h")
    retrying.wait(600)
    retrying.restart()
    retrying.wait(600)
    assert len(receiver.requests) == 1
    assert every_item(retrying.client, "/api/v1/deliveries")[0]["silenced_until"]
    if ended_early:
        retrying.press("unsilence")
    retrying.wait(1 if ended_early else 2400)
    assert accepted(receiver) == ["incident.opened"]


def test_an_opening_alert_is_never_sent_if_the_incident_ends_during_a_silence(retrying, receiver):
    retrying.press("silence", duration="1h")
    retrying.press("close")
    retrying.wait(60)
    retrying.wait(7200)
    assert accepted(receiver) == ["incident.resolved"]
    assert [each.state for each in outbox(retrying.store)] == ["cancelled", "delivered"]


def test_a_long_silence_does_not_use_up_the_time_to_retry(retrying, receiver):
    retrying.press("silence", duration="7d")
    retrying.wait(60)
    receiver.script.append(500)
    retrying.wait(7 * 86400)
    retrying.wait(60)
    assert ([each.status for each in receiver.requests], accepted(receiver)) == (
        [500, 500, 200],
        ["incident.opened"],
    )


def test_a_double_click_on_any_button_acts_once_and_the_history_is_in_time_order(operator):
    operator.find()
    done = [
        ("silence", "Looking"),
        ("acknowledge", "Mine"),
        ("unsilence", "Still bad"),
        ("note", "The index is stale"),
        ("close", "Rebuilt it"),
    ]
    for action, note in done:
        operator.press(action, note)
        operator.press(action, note)
        operator.advance(1)
    assert operator.actions() == done
    text = visit(operator.client, operator.path).text
    order = [
        "Looking",
        "Mine",
        "Acknowledged alert",
        "Still bad",
        "index is stale",
        "Rebuilt",
        "Resolved alert",
    ]
    assert sorted(order, key=text.index) == order


def test_requests_that_arrive_together_act_once(operator):
    operator.find()
    path = f"/api/v1{operator.path}"
    requests = [("acknowledge", {"note": "Mine"}), ("silence", {"duration": "1h"})] * 4
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda each: operator.client.post(f"{path}/{each[0]}", json=each[1]), requests)
        assert all(reply.is_success for reply in replies)
    assert operator.actions() == [("acknowledge", "Mine"), ("silence", None)]


def test_a_note_that_is_repeated_later_and_a_second_silence_are_new_actions(operator):
    operator.find()
    for _ in range(2):
        operator.press("note", "Still bad")
        operator.advance(300)
    for action in ("silence", "unsilence", "silence"):
        operator.press(action)
    assert [kind for kind, _ in operator.actions()] == ["note", "note", "silence", "unsilence", "silence"]
    assert operator.incident()["silenced_until"]


def test_a_silences_note_stays_after_it_ends_and_reaches_later_occurrences(operator):
    operator.find()
    operator.press("silence", "The vendor is on it", duration="1h")
    operator.advance(3601)
    assert "The vendor is on it" in visit(operator.client, operator.path).text
    for _ in range(2):
        operator.press("close")
        operator.advance(60)
        operator.find()
    assert (
        "The vendor is on it"
        in visit(operator.client, operator.path).text.partition("Earlier occurrences")[2]
    )
    assert operator.incident()["earlier"][1]["actions"][0]["note"] == "The vendor is on it"
    assert outbox(operator.store)[-1].message.earlier_note == "The vendor is on it"


def test_a_wider_silence_shows_on_the_incidents_that_it_covered_with_who_ended_it(operator):
    wanted = {"duration": "1h", "agent": "support", "note": "Planned work"}
    silence = operator.client.post("/api/v1/silences", json=wanted).json()
    operator.find()
    operator.client.request("DELETE", f"/api/v1/silences/{silence['id']}", json={"note": "Done"})
    assert operator.actions() == [("silence", "Planned work"), ("unsilence", "Done")]
    operator.find(agent="billing")
    assert operator.actions() == []


@pytest.mark.parametrize("action", ["close", "note"])
def test_a_note_leaves_a_resolved_incident_resolved(operator, action):
    operator.find()
    operator.healthy()
    operator.advance(1000)
    operator.press(action, "It was the cache")
    operator.advance(1)
    assert (operator.incident()["status"], operator.actions()) == ("resolved", [("note", "It was the cache")])
    assert len(every_item(operator.client, "/api/v1/incidents", status="resolved")) == 1


def test_accepting_covers_every_finding_and_shows_at_once_with_its_note(operator):
    findings = operator.find_levels(25)
    operator.press("accept", "The new model is cheaper")
    assert len(accepted_among(operator.store, {each.id for each in findings})) == 25
    operator.press("accept", "The new model is cheaper")
    assert (operator.incident()["resolution"], operator.actions()) == (
        "accepted",
        [("accept", "The new model is cheaper")],
    )
    assert "Level accepted by Kim" in visit(operator.client, operator.path).text
    assert every_item(operator.client, "/api/v1/incidents", status="open") == []

    findings = operator.revise(findings, effect=0.04)
    operator.revise(findings, status=FindingStatus.RESOLVED, evidence={"resolution": "accepted"})
    operator.advance(600)
    assert operator.told() == ["opened", "resolved"]
    assert outbox(operator.store)[-1].message.note == "The new model is cheaper"


def test_accepting_findings_one_by_one_ends_the_incident_at_the_last(operator):
    statuses = []
    for finding in operator.find_levels(2):
        for _ in range(2):
            operator.client.post(f"/api/v1/findings/{finding.id}/accept", json={"note": "Fine"})
        statuses.append(operator.incident()["status"])
    assert statuses == ["open", "resolved"]
    assert operator.actions() == [("accept_finding", "Fine"), ("accept", "Fine")]


def test_an_incident_made_of_runs_has_no_level_to_accept(operator):
    operator.find()
    assert operator.client.post(f"/api/v1{operator.path}/accept").status_code == 409


def test_actions_and_silences_as_the_first_release_stored_them_are_shown(operator):
    operator.find()
    incident, now = operator.incidents()[0], operator.clock.now()
    own = {"incident_id": incident.id, "created_at": now}
    operator.store.insert(
        "incident_actions", [Action(id="f" * 32, kind=ActionKind.ACKNOWLEDGE, note="Mine", **own)]
    )
    ended = Silence(id="e" * 32, cause=incident.cause, note="Hush", ends_at=now + HOUR, version=1, **own)
    operator.store.insert("silences", [ended])
    operator.advance(7200)
    assert operator.actions() == [("acknowledge", "Mine"), ("silence", "Hush"), ("unsilence", None)]
