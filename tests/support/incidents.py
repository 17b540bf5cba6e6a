"""Runs the incidents job and the notifier by themselves, on findings and runs that a test makes up."""

import itertools
import time

import msgspec

from fleetlens_analytics.alerts.notifier import Notifier
from fleetlens_analytics.incidents.job import Incidents
from fleetlens_analytics.incidents.reads import list_incidents
from fleetlens_core.clock import SECOND
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.incident import IncidentFinding, stable_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.notification import Notification
from fleetlens_core.model.run import Run, State
from fleetlens_core.queries import incident_findings, incidents
from fleetlens_core.queries.findings import publish_findings
from fleetlens_core.queries.incidents import IncidentFilter
from fleetlens_core.queries.trace_index import index_traces
from fleetlens_core.store.feeds import Stream, write_batch
from testkit.traces import Trace

# For tests that read the outbox and never run the notifier.
UNSENT = {"type": "webhook", "url": "http://127.0.0.1/unsent"}

_NUMBERS = itertools.count(1)


def looping(at, *, agent="support", tool="search"):
    """An open run that repeats one failing call until the loop is confirmed. Its last span ends at `at`."""
    rounds = 12
    trace = Trace(agent, at=at - 2 * rounds * SECOND)
    for _ in range(rounds):
        trace.llm().tool(tool, {"q": "refund policy"}, "no results")
    return trace


def outbox(store):
    return store.select(Notification, "FROM notifications FINAL ORDER BY created_at, sequence, destination")


def deliver(notifier):
    """Send what is due, wait for the replies, and record them."""
    notifier.tick()
    while notifier.busy:
        time.sleep(0.005)
    notifier.tick()


class OnCall:
    """The two jobs on a simulated clock, and what a person on call would see of their work."""

    def __init__(self, open_store, *destinations, clock=None, **alerts):
        self.settings, self.store = open_store(
            clock, alerts={"destinations": list(destinations or [UNSENT]), **alerts}
        )
        self.clock = self.store.clock
        self.restart()

    def restart(self):
        self.job = Incidents(self.settings, self.store)
        self.notifier = Notifier(self.settings, self.store)

    def finding(self, kind="loop", *, agent="support", service="shop", environment="", **fields):
        number = f"{next(_NUMBERS):032x}"
        dimensions = {"agent": agent, "service": service, "environment": environment}
        usual = {
            "id": number,
            "trace_id": "" if "cohort" in fields else number,
            "subject": "" if "cohort" in fields else "search",
            "summary": "It went wrong.",
            "detected_at": self.clock.now(),
            "dimensions": {name: value for name, value in dimensions.items() if value},
        }
        return Finding(kind=Kind(kind), **{**usual, **fields})

    def find(self, count=1, kind="loop", **fields):
        return self.publish_with_runs([self.finding(kind, **fields) for _ in range(count)])

    def publish_with_runs(self, findings, **fields):
        """Store the findings and a run for each, and give the job time to queue its notifications."""
        by_run = {f.trace_id: f for f in findings if f.trace_id}
        runs = [self._run(key, f.dimensions, finding_kinds=[f.kind], **fields) for key, f in by_run.items()]
        index_traces(self.store, {run.trace_id: run.first_seen for run in runs})
        write_batch(self.store, Stream.RUNS, "summaries", runs)
        self.publish(findings)
        self.advance(5)
        return findings

    def revise(self, findings, **changes):
        revised = [msgspec.structs.replace(f, version=f.version + 1, **changes) for f in findings]
        self.publish(revised)
        return revised

    def publish(self, findings):
        publish_findings(self.store, findings)
        self.advance(1)

    def healthy(self, count=1, *, agents=("support",), service="shop", environment="", tags=None, **fields):
        """Store `count` runs without findings for each agent."""
        runs = [
            self._run(
                f"{next(_NUMBERS):032x}",
                {"agent": a, "service": service, "environment": environment, **(tags or {})},
                **fields,
            )
            for a in agents
            for _ in range(count)
        ]
        write_batch(self.store, Stream.RUNS, "summaries", runs)

    def advance(self, seconds, *, every=None):
        for step in [every] * int(seconds // every) if every else [seconds]:
            self.clock.move_to(self.clock.now() + int(step * SECOND))
            while self.job.tick():
                pass

    def store_as_released(self):
        """Remove from the incidents' rows what the last release did not write."""
        rows = self.store.select(IncidentFinding, "FROM incident_findings FINAL")
        incident_findings.insert(self.store, [msgspec.structs.replace(r, kind="", stage=0) for r in rows])
        stored = self.incidents()
        for each in stored:
            each.kinds, each.version = [], each.version + 1
            each.cause = stable_id(each.kind, each.subject, each.cohort)
        incidents.insert(self.store, stored)
        self.restart()

    def incidents(self, **wanted):
        """Oldest first."""
        return [view.incident for view in list_incidents(self.store, IncidentFilter(**wanted), limit=1000)][
            ::-1
        ]

    def told(self, destination=None):
        """Return the event of each queued notification, oldest first."""
        return [each.event for each in outbox(self.store) if destination in (None, each.destination)]

    def _run(self, trace_id, dimensions, **fields):
        now = self.clock.now()
        times = dict.fromkeys(("started_at", "ended_at", "first_seen", "last_seen", "first_closed"), now)
        return Run(
            trace_id=trace_id,
            is_run=True,
            owners={name: [value] for name, value in dimensions.items() if value},
            agent=dimensions.get("agent", ""),
            service=dimensions.get("service", ""),
            dimensions=dimensions,
            **{"state": State.COMPLETE, "version": next(_NUMBERS), **times, **fields},
        )
