"""Decides which incident each finding belongs to.

Findings share an incident if they have the same cause, agent and environment. Some frameworks name the agent
only on the span that ends last, so an open run may have only a service. A finding or an incident whose agent
is still unknown therefore matches any agent of the same service.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec

from fleetlens_analytics.incidents.findings import IncomingFinding, cause_of
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import Incident, IncidentFinding, Resolution, Severity, stable_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.symptom import is_symptom_metric
from fleetlens_core.queries import incidents
from fleetlens_core.store import Store, in_chunks

# Once an agent has this many open incidents of one kind, findings with a new subject share one more
# incident. Otherwise tool names that contain an id would open an incident each.
_MAX_SUBJECTS = 10
_OVERFLOW_SUBJECT = "further subjects"
_SAME_ONSET = HOUR
_FINDINGS_PER_QUERY = 500


def latest_occurrences(store: Store, findings: Sequence[IncomingFinding]) -> list[Incident]:
    """Read the latest incidents, open or ended, that these findings could join or be a recurrence of."""
    distinct = {(each.cause, each.service, each.agent, each.row.environment): each for each in findings}
    found = []
    for chunk in in_chunks(distinct.values(), _FINDINGS_PER_QUERY):
        found += incidents.latest_occurrences(
            store,
            causes={cause for each in chunk for cause in (each.cause, _as_overflow(each).cause)},
            services={each.service for each in chunk},
            agents={each.agent for each in chunk},
            environments={"", *(each.row.environment for each in chunk)},
        )
    return found


class Grouping:
    """Assigns findings to incidents during one update, and opens incidents as needed. It does no I/O.

    `loaded` must hold the open incidents and the findings' `latest_occurrences`.
    """

    def __init__(self, loaded: Iterable[Incident], now: int, grace_after_close: int) -> None:
        self.incidents: dict[str, Incident] = {}
        self._now = now
        self._grace_after_close = grace_after_close
        # One cause can have thousands of incidents, so `_candidates` finds the possible matches by key.
        self._index: dict[tuple[str, ...], list[Incident]] = defaultdict(list)
        # A finding with no agent has many candidates, so the choice is reused for similar findings.
        self._chosen: dict[tuple[str, ...], Incident] = {}
        self._last_sequence: Counter[tuple[str, str]] = Counter()  # by cause and service
        self._open_count: Counter[tuple[str, str]] = Counter()  # by kind and agent
        for incident in loaded:
            self._add(incident)

    def assign(self, finding: IncomingFinding, stored: IncidentFinding | None) -> IncidentFinding | None:
        """Return the finding's row with its incident filled in, or None if there is nothing to store.

        `stored` is the row of an earlier version of the same finding. The finding stays in that row's
        incident, unless the incident has ended and the finding has become active again.
        """
        row = finding.row
        if stored and (incident := self.incidents.get(stored.incident_id)):
            if row.version < stored.version:
                return None
            reactivated = row.status is FindingStatus.ACTIVE and stored.status is not FindingStatus.ACTIVE
            if not (reactivated and incident.ended_at is not None):
                return _revised_row(stored, finding)
        if row.status is FindingStatus.WITHDRAWN:
            return None
        key = finding.cause, finding.service, finding.agent, row.environment
        incident = self._chosen.get(key) or self._find_or_open(finding)
        if finding.agent_unknown and incident.ended_at is None:
            self._chosen[key] = incident
        return msgspec.structs.replace(row, incident_id=incident.id)

    def _find_or_open(self, finding: IncomingFinding) -> Incident:
        latest = max(
            (incident for incident in self._candidates(finding) if _matches(incident, finding)),
            key=lambda each: (each.ended_at is None, each.agent == finding.agent, each.opened_at),
            default=None,
        )
        if latest and (latest.ended_at is None or self._was_in_flight(finding, latest)):
            return latest
        if related := self._same_change(finding):
            return related
        too_many = self._open_count[finding.kind, finding.agent] >= _MAX_SUBJECTS
        if too_many and not finding.standing and finding.subject not in ("", _OVERFLOW_SUBJECT):
            return self._find_or_open(_as_overflow(finding))
        return self._open(finding, previous=latest)

    def _same_change(self, finding: IncomingFinding) -> Incident | None:
        """Return the open regression that a rise in symptoms is another view of, if there is one.

        Each symptom is located on its own few runs, so one change may be given a wider or a narrower cohort.
        """
        row = finding.row
        if finding.kind is not Kind.COHORT_REGRESSION or not is_symptom_metric(row.metric):
            return None
        whole_agent = {("agent", finding.agent), ("environment", row.environment)}
        ours = row.cohort.items() - whole_agent
        for each in self.incidents.values():
            if each.kind is finding.kind and each.ended_at is None and each.agent == finding.agent:
                theirs = each.cohort.items() - whole_agent
                nested = ours <= theirs or theirs <= ours
                together = abs(each.started_at - row.onset) <= _SAME_ONSET
                if nested and together and each.environment == row.environment:
                    return each
        return None

    def _candidates(self, finding: IncomingFinding) -> list[Incident]:
        cause, environment = finding.cause, finding.row.environment
        if finding.agent_unknown and not environment:
            return self._index["service", cause, finding.service]
        same_names = (
            self._index["service", cause, finding.service, environment]
            if finding.agent_unknown
            else self._index["agent", cause, finding.agent, environment]
        )
        without_agent = (self._index["agent", cause, finding.service, each] for each in {environment, ""})
        return [*same_names, *(incident for found in without_agent for incident in found)]

    def _was_in_flight(self, finding: IncomingFinding, incident: Incident) -> bool:
        """Return True if the finding was still on its way when an operator ended the incident.

        Such a finding joins the ended incident. It does not mean that the problem has come back.
        """
        if incident.resolution not in (Resolution.CLOSED, Resolution.ACCEPTED) or incident.ended_at is None:
            return False
        ended_recently = incident.ended_at > self._now - self._grace_after_close
        return ended_recently and finding.row.detected_at <= incident.ended_at

    def _open(self, finding: IncomingFinding, previous: Incident | None) -> Incident:
        cause = finding.cause
        sequence = self._last_sequence[cause, finding.service] + 1
        incident = Incident(
            id=stable_id(cause, finding.service, sequence),
            kind=finding.kind,
            cause=cause,
            sequence=sequence,
            subject=finding.subject,
            cohort=finding.row.cohort,
            metric=finding.row.metric,
            standing=finding.standing,
            agent=finding.agent,
            service=finding.service,
            environment=finding.row.environment,
            started_at=finding.row.onset,
            opened_at=self._now,
            last_seen=self._now,
        )
        if previous:
            incident.occurrence, incident.previous_id = previous.occurrence + 1, previous.id
            if previous.severity is not Severity.INFO and self._now - (previous.ended_at or 0) < DAY:
                incident.relapses = previous.relapses + 1
        self._add(incident)
        return incident

    def _add(self, incident: Incident) -> None:
        self.incidents[incident.id] = incident
        # The scan may narrow a cohort after its incident has opened. Both cohorts then lead to the incident.
        for cause in {incident.cause, cause_of(incident.kind, incident.subject, incident.cohort)}:
            self._index["agent", cause, incident.agent, incident.environment].append(incident)
            self._index["service", cause, incident.service, incident.environment].append(incident)
            self._index["service", cause, incident.service].append(incident)
            key = cause, incident.service
            self._last_sequence[key] = max(self._last_sequence[key], incident.sequence)
        self._open_count[incident.kind, incident.agent] += incident.ended_at is None


def _as_overflow(finding: IncomingFinding) -> IncomingFinding:
    return replace(finding, subject=_OVERFLOW_SUBJECT)


def _matches(incident: Incident, finding: IncomingFinding) -> bool:
    same_environment = incident.environment == finding.row.environment
    if not (finding.agent_unknown or incident.agent_unknown):
        return incident.agent == finding.agent and same_environment
    # The root span that names the agent may also be the only span that names the environment.
    environment_unknown = (finding.agent_unknown and not finding.row.environment) or (
        incident.agent_unknown and not incident.environment
    )
    return incident.service == finding.service and (same_environment or environment_unknown)


def _revised_row(stored: IncidentFinding, finding: IncomingFinding) -> IncidentFinding:
    """Return the new version of a stored row.

    A newer `seen_at` keeps the incident open. So `seen_at` moves when the run gets worse or the finding's
    status changes, but not when the finding is delivered again or the run's root span arrives.
    """
    row = finding.row
    got_worse = not finding.standing and (row.summary, row.wasted_usd) != (stored.summary, stored.wasted_usd)
    return msgspec.structs.replace(
        row,
        incident_id=stored.incident_id,
        joined_at=stored.joined_at,
        late=stored.late and row.late,
        seen_at=row.seen_at if got_worse or row.status is not stored.status else stored.seen_at,
    )
