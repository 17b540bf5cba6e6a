import base64
import logging
import socket
import time
from email.utils import format_datetime
from itertools import pairwise

import pytest
from standardwebhooks.webhooks import Webhook, WebhookVerificationError

from fleetlens_analytics.alerts.notifier import Notifier
from fleetlens_analytics.incidents.actions import record_action
from fleetlens_core.clock import SECOND, SimulatedClock, to_datetime
from fleetlens_core.model.incident import ActionKind
from fleetlens_core.queries import delivery_attempts
from testkit.server import eventually
from tests.support.incidents import OnCall, deliver, outbox
from tests.support.receiver import HANG, Receiver

SECRET = "whsec_" + base64.b64encode(b"0123456789abcdef0123456789abcdef").decode()


def webhook(receiver, **more):
    return {"type": "webhook", "url": f"{receiver.url}/hook", "secret": SECRET, **more}


def run(desk, seconds, every=1):
    for _ in range(seconds // every):
        deliver(desk.notifier)
        desk.clock.move_to(desk.clock.now() + every * SECOND)


def sent_at(receiver):
    return [int(request.headers["webhook-timestamp"]) for request in receiver.requests]


def test_errors_and_time_outs_are_retried_ever_more_slowly_with_one_id_and_a_valid_signature(open_store):
    with Receiver(500, HANG, 503, 400) as receiver:
        desk = OnCall(open_store, webhook(receiver, timeout="2s"), clock=SimulatedClock(time.time_ns()))
        desk.find()
        run(desk, 60)

    (notification,) = outbox(desk.store)
    assert notification.state == "delivered"
    assert {request.headers["webhook-id"] for request in receiver.requests} == {notification.id}
    assert len({request.body for request in receiver.requests}) == 1
    for request in receiver.requests:
        assert Webhook(SECRET).verify(request.body, request.headers)["type"] == "incident.opened"
    with pytest.raises(WebhookVerificationError):
        Webhook(b"another key").verify(request.body, request.headers)
    waits = [b - a for a, b in pairwise(sent_at(receiver))]
    assert waits == sorted(set(waits))
    attempts = delivery_attempts.by_notification(desk.store, [notification.id])[notification.id]
    assert [each.status_code for each in attempts] == [500, None, 503, 400, 200]
    assert attempts[1].error == "no reply within 2 s"


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_holds_back_the_whole_destination(open_store, as_date):
    with Receiver() as receiver:
        desk = OnCall(open_store, webhook(receiver))
        desk.find()
        desk.find(subject="fetch")
        date = format_datetime(to_datetime(desk.clock.now() + 90 * SECOND), usegmt=True)
        receiver.script.append((429, {"retry-after": date if as_date else "90"}))
        run(desk, 120, every=10)
    first, *rest = sent_at(receiver)
    assert [at - first for at in rest] == [90, 90]


def test_a_resolution_never_overtakes_its_opening_and_both_survive_a_restart(open_store):
    with Receiver(status=500) as receiver:
        desk = OnCall(open_store, webhook(receiver))
        desk.find()
        record_action(desk.store, desk.incidents()[0].id, ActionKind.CLOSE)
        desk.advance(1)
        run(desk, 5)
        desk.restart()
        receiver.status = 200
        run(desk, 20)
    types = [request.json["type"] for request in receiver.requests]
    assert types == ["incident.opened"] * (len(types) - 1) + ["incident.resolved"]
    assert len(receiver.accepted) == 2


def test_a_redirect_is_not_followed(open_store):
    with Receiver() as elsewhere, Receiver(status=(307, {"location": elsewhere.url})) as receiver:
        desk = OnCall(open_store, webhook(receiver))
        desk.find()
        run(desk, 5)
    assert elsewhere.requests == []
    assert outbox(desk.store)[0].state == "pending"


def test_a_destination_that_hangs_delays_no_other(open_store):
    with Receiver(status=HANG) as dead, Receiver() as alive:
        desk = OnCall(open_store, webhook(dead, timeout="60s"), webhook(alive))
        for tools, subject in enumerate(("search", "fetch"), 1):
            desk.find(subject=subject)
            eventually(lambda n=tools: desk.notifier.tick() or len(alive.requests) == n, every=0.01)
        assert desk.notifier.busy
        assert len(dead.requests) <= 1


def test_a_message_that_keeps_failing_does_not_block_other_incidents(open_store):
    with Receiver(500) as receiver:
        desk = OnCall(open_store, webhook(receiver))
        desk.find()
        desk.find(subject="fetch")
        run(desk, 2, every=2)
        run(desk, 2, every=2)
    assert [request.json["data"]["subject"] for request in receiver.requests] == ["search", "fetch", "search"]


def test_410_disables_the_destination_until_a_restart_and_loses_nothing(open_store):
    with Receiver(410) as receiver:
        desk = OnCall(open_store, webhook(receiver))
        desk.find()
        run(desk, 900, every=300)
        assert len(receiver.requests) == 1
        desk.restart()
        run(desk, 1)
    assert outbox(desk.store)[0].state == "delivered"


def test_a_refused_connection_is_retried_for_three_days_and_its_url_is_never_shown(open_store, caplog):
    caplog.set_level(logging.DEBUG)
    with socket.socket() as unlistening, Receiver() as receiver:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://user:hunter2@127.0.0.1:{unlistening.getsockname()[1]}/hunter2"
        desk = OnCall(
            open_store, {"type": "slack", "url": url}, {"type": "slack", "url": f"{receiver.url}/hunter2"}
        )
        desk.find()
        run(desk, 4 * 86400, every=86400)
    failed, delivered = outbox(desk.store)
    assert (failed.state, failed.attempts, delivered.state) == ("failed", 4, "delivered")
    attempts = delivery_attempts.by_notification(desk.store, [failed.id])[failed.id]
    assert attempts[0].error == "the connection failed: Connection refused"
    assert "Gave up" in caplog.text
    assert "hunter2" not in f"{caplog.text} {attempts} {failed} {desk.settings!r}"


def test_a_second_notifier_that_fails_later_cannot_undo_a_delivery(open_store):
    with Receiver(500, 200) as receiver:
        desk = OnCall(open_store, webhook(receiver))
        desk.find()
        slow = Notifier(desk.settings, desk.store)
        slow._save_replies = lambda *_: None  # as if the reply came too late for this tick
        slow.tick()
        eventually(lambda: not slow.busy, every=0.01)
        desk.advance(1)
        deliver(desk.notifier)
        slow.tick()
    (notification,) = outbox(desk.store)
    assert notification.state == "delivered"
    assert len(delivery_attempts.by_notification(desk.store, [notification.id])[notification.id]) == 2
