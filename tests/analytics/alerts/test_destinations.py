import time

import pytest
from pydantic import ValidationError
from standardwebhooks.webhooks import Webhook

from fleetlens_analytics.alerts.destinations import open_destination
from fleetlens_analytics.alerts.notifier import Notifier
from fleetlens_analytics.alerts.sample import send_sample
from fleetlens_analytics.incidents.actions import record_action
from fleetlens_core.clock import WallClock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.incident import ActionKind
from fleetlens_core.settings.alerts import AlertSettings, DestinationSettings
from tests.support.incidents import OnCall, deliver, looping, outbox
from tests.support.receiver import Receiver

KEY = "k" * 32
MARKUP = "<!channel> @here [x](https://a.example) www.b.example\r\nX-Header: 1 \u202e" + "&" * 900


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def step(desk, seconds=1):
    desk.advance(seconds)
    deliver(desk.notifier)


def sample(**settings):
    return send_sample(
        open_destination("d", DestinationSettings(**settings)), "http://localhost", WallClock()
    )


def test_a_webhook_says_what_happened_to_whom_since_when_and_how_surely(open_store, receiver):
    desk = OnCall(open_store, {"type": "webhook", "url": receiver.url})
    (finding,) = desk.find(environment="prod")
    step(desk)
    body = receiver.requests[0].json
    data = body["data"]
    assert (body["version"], data["title"]) == (1, "support (prod): Runs are looping on search")
    assert (data["started_at"], data["confidence"]) == ("2026-01-01T00:00:00.000000Z", "high")
    assert data["url"] == f"http://127.0.0.1:8420/incidents/{data['id']}"
    assert [each["url"] for each in data["examples"]] == [f"http://127.0.0.1:8420/runs/{finding.trace_id}"]


def test_span_text_becomes_no_mention_link_or_header(open_store, receiver):
    url = {"url": receiver.url}
    desk = OnCall(
        open_store,
        {"type": "slack", **url},
        {"type": "alertmanager", **url},
        {"type": "pagerduty", "routing_key": KEY, **url},
    )
    desk.find(agent=MARKUP, subject=MARKUP, summary=MARKUP, environment=MARKUP)
    step(desk)
    assert len(receiver.requests) == 3
    for request in receiver.requests:
        assert "x-header" not in request.headers
        for live in ("<!channel", "@here", "https://a.example", "www.b", "](", "\\r", "\u202e"):
            assert live not in request.body.decode()
    slack = next(request.json for request in receiver.requests if "blocks" in request.json)
    header, *sections, links = (block["text"] for block in slack["blocks"])
    assert {text["type"] for text in (header, *sections)} == {"plain_text"}
    assert len(header["text"]) <= 150
    assert max(len(text["text"]) for text in sections) <= 3000
    assert "example" not in slack["text"] + links["text"]


def test_pagerduty_is_triggered_acknowledged_and_resolved_under_one_key(open_store, receiver):
    desk = OnCall(open_store, {"type": "pagerduty", "routing_key": KEY, "url": receiver.url})
    desk.find()
    for kind in ActionKind:
        step(desk)
        record_action(desk.store, desk.incidents()[0].id, kind)
    step(desk)
    events = [request.json for request in receiver.requests]
    assert [each["event_action"] for each in events] == ["trigger", "acknowledge", "resolve"]
    assert len({(each["routing_key"], each["dedup_key"]) for each in events}) == 1


def test_pagerduty_is_not_asked_again_after_a_400(open_store, receiver):
    receiver.status = 400
    desk = OnCall(open_store, {"type": "pagerduty", "routing_key": KEY, "url": receiver.url})
    desk.find()
    step(desk)
    step(desk, 60)
    assert (len(receiver.requests), outbox(desk.store)[0].state) == (1, "failed")


def test_alertmanager_is_told_again_with_the_same_labels_until_five_minutes_after_the_end(
    open_store, receiver
):
    desk = OnCall(open_store, {"type": "alertmanager", "url": f"{receiver.url}/prefix/"})
    findings = desk.find(agent="shop")
    step(desk)
    desk.revise(findings, dimensions={"agent": "support", "service": "shop"})
    desk.restart()
    step(desk)
    step(desk, 60)
    record_action(desk.store, desk.incidents()[0].id, ActionKind.CLOSE)
    for _ in range(9):
        step(desk, 60)
    alerts = [request.json[0] for request in receiver.requests]
    assert {request.path for request in receiver.requests} == {"/prefix/api/v2/alerts"}
    assert all(alert["labels"] == alerts[0]["labels"] for alert in alerts)
    assert [alert["endsAt"] > "2026-01-01T01" for alert in alerts] == [True] * 3 + [False] * 6


@pytest.mark.jobs("tracker", "incidents")
def test_content_goes_only_where_it_is_switched_on_and_never_into_the_outbox(open_fleet, receiver):
    destinations = [
        {"type": "webhook", "url": f"{receiver.url}/{wanted}", "include_content": wanted}
        for wanted in (True, False)
    ]
    fleet = open_fleet(alerts={"destinations": destinations})
    fleet.send(looping(fleet.clock.now()))
    fleet.advance(6)
    deliver(Notifier(fleet.settings, fleet.store))
    assert {each.path: b"refund policy" in each.body for each in receiver.requests} == {
        "/True": True,
        "/False": False,
    }
    assert "refund policy" not in str(outbox(fleet.store))


@pytest.mark.jobs("tracker", "incidents")
def test_an_alert_is_sent_even_if_its_excerpt_cannot_be_made(open_fleet, receiver, monkeypatch):
    def fail(*_):
        raise RecursionError

    monkeypatch.setattr("fleetlens_analytics.alerts.notifier.excerpt", fail)
    destination = {"type": "webhook", "url": receiver.url, "include_content": True}
    fleet = open_fleet(alerts={"destinations": [destination]})
    fleet.send(looping(fleet.clock.now()))
    fleet.advance(6)
    deliver(Notifier(fleet.settings, fleet.store))
    assert [b"looping" in each.body for each in receiver.requests] == [True]


@pytest.mark.parametrize(
    ("secret", "keys"),
    [
        ("...", [b"..."]),
        ("pässword!", ["pässword!".encode()]),
        ("c2VjcmV0LWtleQ", ["c2VjcmV0LWtleQ", b"c2VjcmV0LWtleQ"]),
    ],
)
def test_a_secret_without_the_prefix_verifies_however_the_receiver_reads_it(receiver, secret, keys):
    sample(type="webhook", url=receiver.url, secret=secret)
    (request,) = receiver.requests
    assert abs(int(request.headers["webhook-timestamp"]) - time.time()) < 300
    for key in keys:
        assert Webhook(key).verify(request.body, request.headers)["type"] == "incident.test"


def test_secrets_may_come_from_files_and_variables(receiver, tmp_path, monkeypatch):
    (tmp_path / "key").write_text(f"{KEY}\n")
    monkeypatch.setenv("PAGER_URL", receiver.url)
    sample(type="pagerduty", url={"env": "PAGER_URL"}, routing_key={"file": tmp_path / "key"})
    sent = [(request.json["routing_key"], request.json["event_action"]) for request in receiver.requests]
    assert sent == [(KEY, "trigger"), (KEY, "resolve")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "slack", "url": "hunter2"}, "url must be an http"),
        ({"type": "slack", "url": {"env": "NO_SUCH_VARIABLE"}}, "NO_SUCH_VARIABLE is missing"),
        ({"type": "slack", "url": {"file": "no-such-file"}}, "cannot read no-such-file"),
        ({"type": "webhook", "url": "http://127.0.0.1", "secret": "whsec_hunter2!"}, "must be base64"),
        ({"type": "pagerduty", "url": "http://127.0.0.1", "routing_key": "hunter2"}, "32 characters"),
    ],
)
def test_a_bad_destination_is_named_without_its_secret(settings, message):
    with pytest.raises(FleetlensError, match=f"alerts.destinations: mine: .*{message}") as raised:
        open_destination("mine", DestinationSettings(**settings))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("destinations", "message"),
    [
        ([{"type": "webhook"}], "needs url"),
        ([{"type": "slack", "url": "u", "secret": "s"}], "only a webhook"),
        ([{"type": "slack", "url": "u"}, {"type": "webhook", "url": "u", "name": "slack"}], "same name"),
    ],
)
def test_settings_that_cannot_work_are_refused(destinations, message):
    with pytest.raises(ValidationError, match=message):
        AlertSettings(destinations=destinations)
