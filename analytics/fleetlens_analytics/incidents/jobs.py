"""The job that turns findings, and stops in traffic, into incidents and notifications."""

from fleetlens_analytics.incidents.actions import lately_acted_on
from fleetlens_analytics.incidents.claims import Claim, from_finding
from fleetlens_analytics.incidents.echoes import is_echo
from fleetlens_analytics.incidents.review import Outlook, Reviewer
from fleetlens_analytics.incidents.stops import Stops
from fleetlens_analytics.incidents.traffic import Traffic
from fleetlens_core.clock import MINUTE, nanoseconds
from fleetlens_core.jobs import JobFactory
from fleetlens_core.model.finding import Finding
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import LOOKBACK, Feed, Stream, TableFeed

_MOST_FINDINGS = 5000
_COUNT_EVERY = MINUTE


class Incidents:
    name = "incidents"
    interval = 1.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.FINDINGS, self.name)
        self._operators = TableFeed(store, "incident_actions", "silences")
        self._traffic = Traffic(store)
        self._stops = Stops(settings.alerts, store, self._traffic)
        self._reviewer = Reviewer(settings.alerts, store, self._traffic, self._stops)
        self._count_every = min(_COUNT_EVERY, nanoseconds(settings.alerts.resolve_after))
        self._outlook = Outlook(due=None, awaits_runs=False, looked=False)
        self._counted_at = self._actions_read_at = 0

    def tick(self) -> bool:
        now = self._store.clock.now()
        counts = now - self._counted_at >= self._count_every or self._traffic.behind
        new_runs = counts and self._traffic.count(now)
        stops = self._stops.look(now) if counts else []
        claims = [*self._findings(now), *stops]
        acted = self._operators.poll()
        due = self._outlook.due is not None and now >= self._outlook.due
        ends = counts and not self._feed.behind
        may_end = ends and self._outlook.awaits_runs and (new_runs or not self._outlook.looked)
        if claims or acted or due or may_end:
            read_at = self._store.now() if acted else self._actions_read_at
            acted_on = lately_acted_on(self._store, self._actions_read_at - LOOKBACK) if acted else {}
            self._outlook = self._reviewer.review(claims, acted_on, now, ends=ends)
            self._actions_read_at = read_at
        self._stops.commit(stops)
        self._operators.commit()
        self._feed.commit()
        if counts:
            self._counted_at = now
        return self._feed.behind or self._traffic.behind

    def _findings(self, now: int) -> list[Claim]:
        if not (manifests := self._feed.poll(_MOST_FINDINGS)):
            return []
        findings = self._store.select(
            Finding,
            "FROM findings WHERE batch_id IN {ids:Array(String)} ORDER BY version DESC LIMIT 1 BY id",
            {"ids": [manifest.batch_id for manifest in manifests]},
        )
        findings.sort(key=lambda finding: (finding.batch_id, finding.detected_at, finding.id))
        for finding in findings:
            finding.informational = finding.informational or is_echo(self._store, finding)
        return [from_finding(finding, now) for finding in findings]


JOBS: list[JobFactory] = [Incidents]
