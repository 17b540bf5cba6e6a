"""A leader that is paused at some point in a tick, and wakes after another has done its work."""

import itertools
import threading
from contextlib import suppress

import httpx
import pytest

from fleetlens_analytics.alerts.http_client import HttpClient
from fleetlens_analytics.alerts.notifier import Notifier
from fleetlens_analytics.incidents.job import Incidents
from fleetlens_core.clock import END_OF_TIME, SECOND, SteadyClock
from fleetlens_core.model.incident import Incident
from fleetlens_core.queries import incidents
from fleetlens_core.queries.findings import publish_findings
from fleetlens_core.store.errors import FencedError, HandedOverError
from fleetlens_core.store.fence import Fence, FencedStore
from tests.support.incidents import OnCall, deliver, outbox
from tests.support.receiver import Receiver


class LapsingFence(Fence):
    """The lease runs out just before its nth check, as if the process had been paused there."""

    def __init__(self, clock, checks):
        super().__init__(clock, until=END_OF_TIME)
        self._checks_left = checks

    def check(self):
        self._checks_left -= 1
        if self._checks_left == 0:
            self.extend(0)
        super().check()


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def on_call(open_store, receiver):
    return OnCall(open_store, {"type": "webhook", "url": receiver.url, "flood_after": 100})


def wait(on_call, seconds):
    on_call.clock.move_to(on_call.clock.now() + seconds * SECOND)


def alert(on_call, job, notifier):
    job.tick()
    wait(on_call, 6)
    job.tick()
    deliver(notifier)


def stored_incidents(store):
    return store.select(Incident, "FROM incidents FINAL ORDER BY id")


def test_a_fenced_store_works_until_the_lease_runs_out_and_again_after_a_renewal(store):
    fence = Fence(store.clock, until=store.clock.now() + SECOND)
    fenced = FencedStore(store, fence)
    assert fenced.scalar("SELECT 1") == 1
    store.clock.move_to(store.clock.now() + SECOND)
    with pytest.raises(FencedError, match="could not renew"):
        fenced.drop_partition("hot_spans", 1)
    fence.extend(store.clock.now() + SECOND)
    assert fenced.scalar("SELECT 1") == 1
    fence.close()
    fence.extend(store.clock.now() + SECOND)
    with pytest.raises(HandedOverError):
        fenced.scalar("SELECT 1")


def test_a_statement_waits_for_a_renewal_that_is_a_little_late(store):
    clock = SteadyClock()
    fence = Fence(clock, until=0)
    threading.Timer(0.05, fence.extend, [clock.now() + 600 * SECOND]).start()
    assert FencedStore(store, fence).scalar("SELECT 1") == 1


def test_wherever_the_leader_is_paused_one_page_is_sent_and_it_then_changes_nothing(on_call, receiver):
    settings, store = on_call.settings, on_call.store
    for checks in itertools.count(1, 21):
        receiver.requests.clear()
        publish_findings(store, [on_call.finding(agent=f"agent-{checks}")])
        fenced = FencedStore(store, LapsingFence(store.clock, checks))
        paused = Incidents(settings, fenced), Notifier(settings, fenced)
        with suppress(FencedError):
            alert(on_call, *paused)
        if receiver.requests:
            break

        on_call.restart()
        alert(on_call, on_call.job, on_call.notifier)
        stored = stored_incidents(store), outbox(store)
        wait(on_call, 2)
        for job in paused:
            with suppress(FencedError):
                job.tick()
        assert not paused[1].busy
        assert [each.json["data"]["agent"] for each in receiver.requests] == [f"agent-{checks}"]
        assert (stored_incidents(store), outbox(store)) == stored
    assert checks > 40


@pytest.mark.parametrize("checks", [1, 2], ids=["before the headers", "before the body"])
def test_a_request_is_dropped_if_the_lease_runs_out_while_it_connects(store, receiver, checks):
    client = HttpClient(fence=LapsingFence(store.clock, checks))
    with pytest.raises(FencedError):
        client.request("POST", httpx.URL(receiver.url), b"page", {}, 10, 0)
    assert b"page" not in [each.body for each in receiver.requests]


def test_the_next_leader_does_not_repeat_a_page_that_was_in_flight_at_a_handover(
    on_call, receiver, monkeypatch
):
    monkeypatch.setattr("fleetlens_analytics.alerts.notifier._WAIT_FOR_REPLIES_SECONDS", 0)
    on_call.find()
    on_call.notifier.tick()
    on_call.notifier.finish()
    on_call.restart()
    deliver(on_call.notifier)
    assert len(receiver.requests) == 1


def test_an_incident_that_a_paused_leader_writes_late_does_not_replace_a_newer_one(on_call, monkeypatch):
    on_call.find()
    late = []
    with monkeypatch.context() as patch:
        patch.setattr(incidents, "insert", lambda _, rows: late.extend(rows))
        on_call.publish([on_call.finding()])
    wait(on_call, 10)
    on_call.restart()
    on_call.publish([on_call.finding()])
    newer = stored_incidents(on_call.store)
    assert len(late) == 1
    assert late != newer

    incidents.insert(on_call.store, late)
    assert stored_incidents(on_call.store) == newer
