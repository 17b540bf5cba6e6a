"""The job that turns findings and traffic stops into incidents and notifications."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from fleetlens_analytics.incidents.actions import (
    apply_actions,
    drop_lapsed_acknowledgement,
    read_actions,
    silenced_until,
)
from fleetlens_analytics.incidents.findings import IncomingFinding, read_findings
from fleetlens_analytics.incidents.floods import FloodSummaries
from fleetlens_analytics.incidents.grouping import Grouping, latest_occurrences
from fleetlens_analytics.incidents.impact import ImpactAssessor
from fleetlens_analytics.incidents.outbox import Outbox
from fleetlens_analytics.incidents.pacing import WaitingFindings
from fleetlens_analytics.incidents.rate_limits import RateLimiter
from fleetlens_analytics.incidents.regressions import Regressions
from fleetlens_analytics.incidents.resolution import Resolver, mark_resolved
from fleetlens_analytics.incidents.same_run import CHECK_WAITING_EVERY, SameRun, unexplained
from fleetlens_analytics.incidents.traffic import Traffic
from fleetlens_analytics.incidents.traffic_stops import TrafficStops
from fleetlens_core.clock import HOUR, MINUTE, SECOND, nanoseconds
from fleetlens_core.model.incident import Incident, IncidentFinding, Resolution, Silence
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries import (
    alert_decisions,
    incident_actions,
    incident_findings,
    incidents,
    notifications,
    silences,
)
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import LOOKBACK, Feed, Stream, TableFeed

_FINDINGS_PER_TICK = 5000
_COUNT_TRAFFIC_EVERY = MINUTE
_MAX_OPEN_INCIDENTS = 20_000
# This bit is set in the version of an incident that has ended. The row with the highest version wins, so
# a second copy of the job that has older data cannot reopen the incident.
_ENDED_BIT = 1 << 48
_VERSION_UNIT = SECOND // 1000


@dataclass
class _FollowUp:
    """What an update left unfinished. It tells the job when to update again even if no finding arrives."""

    due_at: int | None = None
    """The next time at which a delayed notification must be queued, or an incident may end."""
    waiting_for_recovery: bool = False
    """True if an incident has no recent findings, and needs only a healthy run to be resolved."""
    checked_recovery: bool = False
    """True if the update looked for such runs."""
    some_ended: bool = False
    """True if the update ended an incident."""

    def schedule(self, *times: int) -> None:
        self.due_at = min(times if self.due_at is None else (self.due_at, *times), default=None)


class Incidents:
    """Reads new findings, run summaries, and operators' actions and silences.

    Writes incidents, their findings, notifications, rate limit decisions and traffic counts.

    Holds in memory only traffic counts, cached figures, the findings that wait for the next update, and its
    time. Each update reads the incidents from the store again, so two copies of the job that overlap build on
    each other's work.
    """

    name = "incidents"
    interval = 1.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings, self._store = settings, store
        self._destinations = settings.alerts.named_destinations()
        self._resolve_after = nanoseconds(settings.alerts.resolve_after)
        self._count_traffic_every = min(_COUNT_TRAFFIC_EVERY, self._resolve_after)
        self._findings_feed = Feed(store, Stream.FINDINGS, self.name)
        self._operator_feed = TableFeed(store, incident_actions.TABLE, silences.TABLE)
        self._traffic = Traffic(store)
        self._stops = TrafficStops(settings.alerts, store, self._traffic)
        self._assessor = ImpactAssessor(settings, store, self._traffic)
        self._resolver = Resolver(settings.alerts, store, self._stops)
        self._follow_up = _FollowUp()
        self._waiting = WaitingFindings()
        self._traffic_counted_at = self._actions_read_at = 0

    def tick(self) -> bool:
        store, follow_up, now = self._store, self._follow_up, self._store.clock.now()
        waiting = self._waiting
        count_traffic = now - self._traffic_counted_at >= self._count_traffic_every or self._traffic.behind
        has_new_runs = count_traffic and self._traffic.count(now)
        stops = self._stops.detect(now) if count_traffic else []
        batches = self._findings_feed.poll(_FINDINGS_PER_TICK)
        if batches:
            waiting.add(read_findings(self._settings, store, batches.ids, now), batches[0].published_at, now)
        operators_acted = self._operator_feed.poll()

        # A recovery can be trusted only when the traffic counts are fresh and no finding is still unread.
        check_recovery = count_traffic and not self._findings_feed.behind
        may_have_recovered = (
            check_recovery
            and follow_up.waiting_for_recovery
            and (has_new_runs or not follow_up.checked_recovery)
        )
        something_is_due = follow_up.due_at is not None and now >= follow_up.due_at
        if waiting.are_due(now) or stops or operators_acted or something_is_due or may_have_recovered:
            findings = [*waiting.findings.values(), *stops]
            read_at = store.now() if operators_acted else self._actions_read_at
            since = self._actions_read_at - LOOKBACK
            acted_on = incident_actions.resulting_statuses(store, since) if operators_acted else {}
            self._follow_up = self._update(findings, acted_on, now, check_recovery=check_recovery)
            self._actions_read_at = read_at
            waiting.placed(now)
            if self._follow_up.some_ended:
                waiting.forget_known()

        self._stops.commit(stops)
        self._operator_feed.commit()
        self._findings_feed.commit(durable_until=waiting.published_since)
        if count_traffic:
            self._traffic_counted_at = now
        return self._findings_feed.behind or self._traffic.behind

    def _update(
        self, findings: Sequence[IncomingFinding], acted_on: Iterable[str], now: int, *, check_recovery: bool
    ) -> _FollowUp:
        store, follow_up = self._store, _FollowUp(checked_recovery=check_recovery)

        # 1. Load the incidents that may change, and apply what operators have done to them.
        stored_rows = incident_findings.latest_by_finding(store, [each.row.finding_id for each in findings])
        loaded = self._load({*acted_on, *(row.incident_id for row in stored_rows.values())}, findings)
        as_loaded = {incident.id: msgspec.json.encode(incident) for incident in loaded}
        were_open = [incident for incident in loaded if incident.ended_at is None]
        actions = read_actions(store, as_loaded.keys())
        for incident in loaded:
            apply_actions(incident, actions.get(incident.id, ()))
        if len(loaded) >= _MAX_OPEN_INCIDENTS:  # older incidents are loaded as newer ones end
            follow_up.schedule(now + MINUTE)

        # 2. Add each finding to an incident, and update the figures and severities of those incidents.
        grouping = Grouping([each for each in loaded if not each.is_flood], now, self._resolve_after)
        self._group(grouping, findings, stored_rows, now)

        # 3. Do the same for the related findings that turned out to have a cause of their own.
        leaving, waiting = unexplained(store, grouping.incidents, now)
        if leaving:
            again = [finding for _, finding in leaving]
            grouping.include(i for i in latest_occurrences(store, again) if i.id not in grouping.incidents)
            self._group(grouping, again, {}, now)
        if waiting:
            follow_up.schedule(now + CHECK_WAITING_EVERY)

        # 4. Queue notifications, and resolve the incidents that are over.
        grouped = grouping.incidents.values()
        for incident in grouped:
            drop_lapsed_acknowledgement(incident, actions.get(incident.id, ()))
        active_silences = silences.active(store) if self._destinations and (grouped or loaded) else []
        floods = FloodSummaries(store, [each for each in loaded if each.is_flood], self._resolve_after, now)
        rate_limiter = RateLimiter(self._destinations, store, grouped, floods.flood_id_for, now)
        outbox = Outbox(self._destinations, store, rate_limiter, actions, now)
        self._notify_and_resolve(grouped, outbox, active_silences, follow_up, now)
        alert_decisions.insert(store, rate_limiter.decisions)
        self._save(grouped, as_loaded, outbox, now)
        # No feed delivers these findings again, so they leave only once their new incidents are saved.
        for row, _ in leaving:
            grouping.remove(row)
        incident_findings.insert(store, grouping.take_rows())

        # 5. Do the same for flood summaries. They come last because they count the rows that were just saved.
        self._update_floods(floods, outbox, active_silences, follow_up)
        self._save(floods.by_id.values(), as_loaded, outbox, now)
        follow_up.some_ended = any(incident.ended_at is not None for incident in were_open)
        return follow_up

    def _group(
        self,
        grouping: Grouping,
        findings: Sequence[IncomingFinding],
        stored: Mapping[str, IncidentFinding],
        now: int,
    ) -> None:
        store = self._store
        regressions = [each for each in findings if each.kind is Kind.COHORT_REGRESSION]
        SameRun(store, grouping).place([each for each in findings if each.row.stage], stored)
        for each in findings:
            if not each.row.stage and each.kind is not Kind.COHORT_REGRESSION:
                grouping.assign(each, stored.get(each.row.finding_id))
        incident_findings.insert(store, rows := grouping.take_rows())
        Regressions(self._settings, store, grouping, now).place(regressions, stored)
        incident_findings.insert(store, more_rows := grouping.take_rows())

        totals = incident_findings.totals(store, {row.incident_id for row in (*rows, *more_rows)}, now)
        self._assessor.update([(grouping.incidents[key], total) for key, total in totals.items()], now)
        for key in grouping.left & totals.keys():
            if grouping.is_open(key) and not totals[key].kinds:
                mark_resolved(grouping.incidents[key], Resolution.WITHDRAWN, now)

    def _load(self, ids: set[str], findings: Sequence[IncomingFinding]) -> list[Incident]:
        """Return the open incidents, the incidents in `ids`, and earlier occurrences of the findings."""
        found = incidents.newest_open(self._store, _MAX_OPEN_INCIDENTS)
        if len(found) == _MAX_OPEN_INCIDENTS:  # a flood must not displace incidents that were already sent
            found += incidents.newest_open(self._store, _MAX_OPEN_INCIDENTS, notified_only=True)
        found += incidents.by_ids(self._store, ids - {incident.id for incident in found})
        found += latest_occurrences(self._store, findings)
        return list({incident.id: incident for incident in found}.values())

    def _notify_and_resolve(
        self,
        grouped: Collection[Incident],
        outbox: Outbox,
        active_silences: list[Silence],
        follow_up: _FollowUp,
        now: int,
    ) -> None:
        outbox.load([incident.id for incident in grouped])
        quiet = []
        # The most severe and the oldest go first, so that they are the ones that fit within the rate limits.
        for incident in sorted(grouped, key=lambda each: (-each.severity.rank, each.opened_at)):
            # Queue before resolving, so that a problem that came and went during a restart is still sent.
            follow_up.schedule(*outbox.queue(incident, silenced_until(incident, active_silences) or 0))
            if incident.ended_at is not None or (earliest := self._resolver.earliest_end(incident)) is None:
                continue
            if earliest > now:
                follow_up.schedule(earliest)
            else:
                quiet.append(incident)
        self._resolver.resolve([each for each in quiet if follow_up.checked_recovery or each.background], now)
        for incident in quiet:
            if incident.ended_at is None:
                follow_up.waiting_for_recovery = True
                follow_up.schedule(max(self._resolver.lapses_at(incident), now + HOUR))
            else:
                outbox.queue(incident, silenced_until=0)

    def _update_floods(
        self, floods: FloodSummaries, outbox: Outbox, active_silences: list[Silence], follow_up: _FollowUp
    ) -> None:
        outbox.load(floods.by_id)
        for flood in floods.by_id.values():
            by_destination = floods.recount(flood)
            muted_until = silenced_until(flood, active_silences) or 0
            follow_up.schedule(*outbox.queue(flood, muted_until, by_destination))
            if flood.ended_at is None and (end := floods.earliest_end(flood)):
                follow_up.schedule(end)

    def _save(
        self, current: Iterable[Incident], as_loaded: Mapping[str, bytes], outbox: Outbox, now: int
    ) -> None:
        changed = [each for each in current if msgspec.json.encode(each) != as_loaded.get(each.id)]
        for incident in changed:
            # With the time in the version, a write that a paused leader finishes late loses to newer ones.
            version = max(incident.version + 1, now // _VERSION_UNIT)
            incident.version = version | (0 if incident.ended_at is None else _ENDED_BIT)
        # Write the notifications first. An incident that is saved as ended is not loaded again, so in the
        # other order a crash between the two writes would lose its last notification.
        notifications.insert(self._store, outbox.queued)
        incidents.insert(self._store, changed)
