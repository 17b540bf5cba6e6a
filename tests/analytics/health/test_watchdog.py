import re
from contextlib import suppress

import pytest

from fleetlens_analytics.health.heartbeat import Heartbeat
from fleetlens_analytics.health.own_alerts import OwnAlerts
from fleetlens_analytics.health.reporter import Reporter
from fleetlens_analytics.health.watchdog import Watchdog
from fleetlens_analytics.incidents.actions import add_silence
from fleetlens_analytics.leases.keeper import Part
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.health import Damage, Stall
from fleetlens_core.queries import damage, process_health
from fleetlens_core.settings.alerts import HealthSettings
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.fence import FencedStore
from testkit.api import api_client
from tests.support.incidents import deliver
from tests.support.receiver import Receiver
from tests.support.replicas import Replica


def stalled(job, *, process="Fleetlens", stops_alerts=True):
    return Stall(process=process, job=job, problem="has been failing", seconds=200, stops_alerts=stops_alerts)


class Process:
    """The health jobs of one process. With a `replica`, it leads only while that replica's lease does."""

    def __init__(self, settings, store, replica=None):
        self.settings, self.store, self.replica, self.stalls = settings, store, replica, []
        self.restart()

    def restart(self):
        self.reporter = Reporter(self.settings, self.store, lambda: self.stalls)
        self.own_alerts = None if self.replica else OwnAlerts(self.store)
        self.watchdog = Watchdog(
            self.settings,
            self.store.clock,
            self.reporter,
            lambda: self.stalls,
            lambda: self.own_alerts,
            lambda: not self.replica or self.replica.keeper.should_lead,
        )

    def renew(self):
        self.replica.renew()
        if not (lead := self.replica.holding(Part.LEAD)):
            self.own_alerts = None
        elif not self.own_alerts or self.own_alerts.fence is not lead.fence:
            self.own_alerts = OwnAlerts(FencedStore(self.store, lead.fence))

    def tick(self):
        if self.replica:
            self.renew()
        try:
            self.reporter.tick()
        except StoreError:
            assert not self.reporter.store_works
        self._save_alerts()
        deliver(self.watchdog)
        self._save_alerts()

    def _save_alerts(self):
        with suppress(StoreError):
            if self.own_alerts:
                self.own_alerts.tick()

    def run(self, seconds, *others, every=10):
        for _ in range(seconds // every):
            for process in (self, *others):
                process.tick()
            self.store.clock.move_to(self.store.clock.now() + every * SECOND)


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def open_process(open_store, receiver):
    def open_(destination=(), **settings):
        destinations = [{"type": "webhook", "url": receiver.url, **dict(destination)}]
        return Process(*open_store(alerts={"destinations": destinations}, **settings))

    return open_


def told(receiver):
    return [(each.json["type"], each.json["data"]["severity"]) for each in receiver.accepted]


def test_many_stalled_jobs_alert_once_even_when_the_store_fails_and_resolve_once(open_process, receiver):
    process = open_process({"agents": ["support"]})
    process.run(20)
    process.store.command("RENAME TABLE process_health TO away")
    process.stalls = [stalled(f"job{n}") for n in range(15)]
    process.run(120)

    (alert,) = (each.json["data"] for each in receiver.accepted)
    assert (alert["kind"], alert["severity"]) == ("pipeline_fault", "critical")
    assert alert["summary"].startswith("ClickHouse does not answer")
    assert "The job0 job has been failing for 3 minutes." in alert["summary"]
    assert "7 more" in alert["summary"]
    assert alert["url"] == "http://127.0.0.1:8420/"

    process.store.command("RENAME TABLE away TO process_health")
    for process.stalls in ([], [stalled("tracker")], []):
        process.run(60)
    assert len(receiver.accepted) == 1
    process.run(180)
    assert told(receiver) == [("incident.opened", "critical"), ("incident.resolved", "critical")]


def test_a_stall_of_a_moment_alerts_nobody(open_process, receiver):
    process = open_process()
    process.stalls = [stalled("tracker")]
    process.run(3, every=1)
    process.stalls = []
    process.run(30)
    assert told(receiver) == []


def test_a_warning_escalates_and_a_restart_neither_repeats_it_nor_leaves_it_open(open_process, receiver):
    process = open_process()
    process.stalls = [stalled("norms", stops_alerts=False)]
    process.run(30)
    process.stalls = [stalled("incidents")]
    process.run(30)
    process.restart()
    process.run(30)
    process.stalls = []
    process.restart()
    process.run(420, every=60)

    assert [kind for kind, _ in told(receiver)] == [
        "incident.opened",
        "incident.escalated",
        "incident.resolved",
    ]
    assert len({each.json["data"]["id"] for each in receiver.accepted}) == 1


def test_a_destination_for_other_kinds_hears_nothing(open_process, receiver):
    process = open_process({"kinds": ["loop"]})
    process.stalls = [stalled("tracker")]
    process.run(30)
    assert told(receiver) == []


def test_a_silence_holds_the_alert_back_until_it_ends(open_process, receiver):
    process = open_process()
    add_silence(process.store, MINUTE, kind="pipeline_fault")
    process.stalls = [stalled("tracker")]
    process.run(50)
    assert told(receiver) == []
    process.run(30)
    assert told(receiver) == [("incident.opened", "critical")]


def test_all_the_damage_of_an_hour_is_one_alert_that_says_how_much(open_process, receiver):
    process = open_process()

    def find(name, place, rows):
        now = process.store.clock.now()
        damage.insert(
            process.store, [Damage(id=name, place=place, file=name, rows=rows, found_at=now, repaired=True)]
        )

    find("a", "spans", 1200)
    find("b", "spool", 7)
    find("c", "spool", None)
    process.run(30)
    find("d", "spans", 5)
    process.restart()
    process.run(4200, every=600)

    assert told(receiver) == [("incident.opened", "warning"), ("incident.resolved", "warning")]
    summary = receiver.accepted[0].json["data"]["summary"]
    assert "The table spans had 1 damaged part, with 1,200 rows." in summary
    assert "could not load at least 7 spans, in 2 spool files" in summary


@pytest.fixture
def open_replicas(open_process):
    def open_(count=2, **abilities):
        base = open_process(roles=["analytics"], analytics={"takeover_after": "80s"})
        base.store.embedded = False  # as if it were a server that the processes share
        replicas = [
            Replica(base.settings, base.store, n, count, **(abilities if n else {})) for n in range(count)
        ]
        processes = [Process(each.settings, base.store, each) for each in replicas]
        processes[0].run(90, *processes[1:], every=30)
        return processes

    return open_


def front_page(process):
    """As the API's pods, which do not know the number of analytics replicas."""
    analytics = process.settings.analytics.model_copy(update={"replica": 0, "replicas": 1})
    settings = process.settings.model_copy(update={"roles": ["api"], "analytics": analytics})
    return " ".join(api_client(settings, process.store).get("/").text.split())


def test_faults_of_other_processes_are_sent_once_and_shown(open_replicas, receiver):
    leader, second = open_replicas()
    process_health.insert(leader.store, "collector a", [stalled("spool", process="collector a")])
    leader.run(60, second, every=30)
    page = front_page(leader)
    assert "The spool job in collector a has been failing" in page
    assert re.search("Replica 0.*Slots 0-127 .*Leader.*Replica 1.*Slots 128-255", page)
    leader.run(420, second, every=30)
    assert [kind for kind, _ in told(receiver)] == ["incident.opened", "incident.resolved"]


def test_a_dead_replica_whose_work_was_taken_over_is_only_a_warning(open_replicas, receiver):
    leader, second = open_replicas()
    second.run(300, every=30)
    assert told(receiver) == [("incident.opened", "warning")]
    sentence = (
        r"Analytics replica 0 has not reported for \d minutes. The other replicas have taken over its work."
    )
    assert re.search(sentence, receiver.accepted[0].json["data"]["summary"])
    assert re.search(sentence, page := front_page(second))
    assert "stopped working" not in page

    second.run(270, leader, every=30)
    assert told(receiver) == [("incident.opened", "warning"), ("incident.resolved", "warning")]


def test_the_front_page_says_when_no_replica_that_is_left_can_lead(open_replicas):
    _, second = open_replicas(can_lead=False)
    second.run(210, every=30)
    page = front_page(second)
    assert "Part of Fleetlens has stopped working" in page
    assert "Cannot lead" in page


def test_the_next_leader_resolves_an_open_alert_and_the_paused_one_sends_nothing(open_replicas, receiver):
    leader, second = open_replicas()
    leader.stalls = second.stalls = [stalled("drift", stops_alerts=False)]
    leader.run(60, second, every=30)
    leader.stalls = second.stalls = []
    second.run(150, every=30)
    leader.stalls = [stalled("tracker")]  # every job looks stuck to a process that has just woken
    deliver(leader.watchdog)
    leader.stalls = []
    second.run(300, leader, every=30)
    assert told(receiver) == [("incident.opened", "warning"), ("incident.resolved", "warning")]
    assert len({each.json["data"]["id"] for each in receiver.accepted}) == 1


@pytest.mark.parametrize("restarted", [False, True])
def test_when_no_lease_can_be_written_one_replica_says_so(open_replicas, receiver, restarted):
    processes = open_replicas()
    store = processes[0].store
    store.command("RENAME TABLE leases TO away")
    if restarted:
        processes = [
            Process(p.settings, store, Replica(p.settings, store, n, 2)) for n, p in enumerate(processes)
        ]
    for each in processes:
        each.stalls = [stalled("lease")]
    processes[0].run(180, processes[1], every=30)
    assert told(receiver) == [("incident.opened", "critical")]

    store.command("RENAME TABLE away TO leases")
    for each in processes:
        each.stalls = []
    processes[0].run(510, processes[1], every=30)
    assert told(receiver) == [("incident.opened", "critical"), ("incident.resolved", "critical")]


def test_the_heartbeat_stops_while_alerts_cannot_flow(store, receiver):
    found = []
    heartbeat = Heartbeat(HealthSettings(heartbeat_url=f"{receiver.url}/ping"), store.clock, lambda: found)
    for found[:] in ([], [], [stalled("norms", stops_alerts=False)], [stalled("notifier")], []):
        heartbeat.tick()
    assert [each.path for each in receiver.requests] == ["/ping"] * 3


def test_a_heartbeat_url_that_is_no_address_stops_the_start(store):
    with pytest.raises(FleetlensError, match="heartbeat_url"):
        Heartbeat(HealthSettings(heartbeat_url="example"), store.clock, list)


def test_a_process_that_keeps_dying_soon_after_its_start_sends_no_heartbeat(store, receiver):
    for _ in range(3):
        Heartbeat(HealthSettings(heartbeat_url=receiver.url), store.clock, list).tick()
    assert receiver.requests == []


def test_spool_damage_found_early_in_a_long_outage_is_sent_afterwards(open_process, receiver):
    process = open_process()
    store = process.store
    found = [Damage(id="a", place="spool", file="a", rows=7, found_at=store.clock.now(), repaired=True)]
    collector = Reporter(process.settings, store, list, lambda: [found.pop()] if found else [])
    store.command("RENAME TABLE damage TO away")
    with pytest.raises(StoreError):
        collector.tick()
    store.clock.move_to(store.clock.now() + 90 * MINUTE)
    store.command("RENAME TABLE away TO damage")
    collector.tick()
    process.run(30)
    assert told(receiver) == [("incident.opened", "warning")]
