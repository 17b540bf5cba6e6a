"""Starting and stopping the jobs of the analytics role."""

import threading
import time

import pytest
from prometheus_client import REGISTRY

from fleetlens.runtime.analytics import Analytics
from fleetlens.runtime.handover import Handover
from fleetlens.runtime.runner import Supervisor
from fleetlens_analytics.health.reporter import Reporter
from fleetlens_analytics.leases.keeper import Claim, Holding, Part
from fleetlens_core.clock import END_OF_TIME, SteadyClock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.job_gauges import JobGauge
from fleetlens_core.model.slots import Slots
from fleetlens_core.queries.leases import leases_renewed_after
from fleetlens_core.settings import Settings
from fleetlens_core.store.fence import Fence
from testkit.server import eventually

SEEN = JobGauge("test_slots_seen", "The slots of the running test jobs.")


def value(name):
    return REGISTRY.get_sample_value(name)


class SlotJob:
    name = "tracker"
    interval = 0.01

    def __init__(self, holding):
        self.free, self.ticking, self.finished = threading.Event(), threading.Event(), False
        self.free.set()
        self._slots = holding.claim.slots

    def tick(self):
        SEEN.set(len(self._slots))
        self.ticking.set()
        self.free.wait()
        return False

    def finish(self):
        self.finished = True


def test_jobs_and_their_gauges_follow_the_holdings_and_the_others_keep_running():
    own, taken = (
        Holding(Claim(part, Slots(slots)), Fence(SteadyClock(), END_OF_TIME))
        for part, slots in ((Part.OWN, range(100)), (Part.TAKEN_OVER, range(100, 120)))
    )
    supervisor = Supervisor(Settings())
    handover = Handover(lambda: [own, taken], lambda holding: [SlotJob(holding)], supervisor)
    handover.tick()
    kept, leaving = handover.running(SlotJob)
    try:
        eventually(lambda: value("test_slots_seen") == 120, every=0.01)
        leaving.free.clear()
        leaving.ticking.clear()
        leaving.ticking.wait(1)
        taken.give_up_by = END_OF_TIME
        handover.tick()
        assert not taken.fence.closed  # its last tick may still write
        assert handover.running(SlotJob) == [kept]  # or the watchdog would alert for a leader that is leaving

        leaving.free.set()
        eventually(lambda: handover.tick() or taken.fence.closed, every=0.01)
        assert leaving.finished
        assert (handover.running(SlotJob), len(supervisor.runners)) == ([kept], 1)
        assert value("test_slots_seen") == 100
    finally:
        leaving.free.set()
        own.fence.close()
        handover.tick()
    assert value("test_slots_seen") == 0


@pytest.fixture
def open_replica(open_store):
    def open_(number, **values):
        settings, store = open_store(analytics={"replicas": 2, "replica": number}, **values)
        store.embedded = False  # as if it were a server
        supervisor = Supervisor(settings)
        return store, Analytics(settings, store, supervisor, Reporter(settings, store, list), None)

    return open_


MISSING = {"env": "NO_SUCH_VARIABLE"}
ALERTS = {"alerts": {"destinations": [{"type": "webhook", "url": MISSING}]}}
JUDGES = {
    "judges": [
        {"name": "j", "question": "Good?", "url": "http://127.0.0.1/v1", "model": "m", "api_key": MISSING}
    ]
}
FORWARDING = {
    "forwarding": {
        "destinations": [
            {"name": "d", "endpoint": "http://127.0.0.1:1", "headers_env": {"key": MISSING["env"]}}
        ]
    }
}


@pytest.mark.parametrize(
    ("values", "cannot"),
    [
        (ALERTS, "lead"),
        (JUDGES, "lead"),
        ({"health": {"heartbeat_url": MISSING}}, "lead"),
        (FORWARDING, "hold slots"),
    ],
)
def test_only_replica_0_must_have_every_secret_and_another_says_what_it_cannot_do(
    open_replica, caplog, values, cannot
):
    with pytest.raises(FleetlensError, match="NO_SUCH_VARIABLE"):
        open_replica(0, **values)

    store, analytics = open_replica(1, **values)
    assert f"This replica cannot {cannot}" in caplog.text
    analytics.end_lease(time.monotonic())
    (lease,) = leases_renewed_after(store, 0)
    assert (lease.can_lead, lease.can_hold_slots) == (cannot != "lead", cannot == "lead")
