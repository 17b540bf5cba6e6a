"""Decides which incident each finding belongs to.

Findings share an incident if they have the same cause, agent and environment. Some frameworks name the agent
only on the span that ends last, so an open run may have only a service. A finding or an incident whose agent
is still unknown therefore matches any agent of the same service.

`same_run` and `regressions` add findings to other incidents too, because of the runs that they share.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import msgspec

from fleetlens_analytics.incidents.findings import IncomingFinding, cause_of, earlier_cause_of
from fleetlens_analytics.incidents.resolution import mark_resolved
from fleetlens_core.clock import DAY
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import Incident, IncidentFinding, Resolution, Severity, stable_id
from fleetlens_core.model.owners import NOT_YET, is_inside
from fleetlens_core.queries import incidents
from fleetlens_core.store import Store, in_chunks

# Once an agent has this many open incidents of one kind, findings with a new subject share one more
# incident. Otherwise tool names that contain an id would open an incident each.
_MAX_SUBJECTS = 10
_OVERFLOW_SUBJECT = "further subjects"
_FINDINGS_PER_QUERY = 500


def latest_occurrences(store: Store, findings: Sequence[IncomingFinding]) -> list[Incident]:
    """Read the latest incidents, open or ended, that these findings could join or be a recurrence of."""
    distinct = {(each.cause, each.service, each.agent, each.row.environment): each for each in findings}
    found = []
    for chunk in in_chunks(distinct.values(), _FINDINGS_PER_QUERY):
        found += incidents.latest_occurrences(
            store,
            causes={
                cause
                for each in chunk
                for cause in (each.cause, _as_overflow(each).cause, earlier_cause_of(each.kind, each.subject))
            },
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
        self.left: set[str] = set()
        """The ids of the incidents from which a finding has moved to another."""
        self._rows: defaultdict[str, dict[str, IncidentFinding]] = defaultdict(dict)  # by incident, finding
        self._now = now
        self._grace_after_close = grace_after_close
        # One cause can have thousands of incidents, so `_candidates` finds the possible matches by key.
        self._index: dict[tuple[str, ...], list[Incident]] = defaultdict(list)
        # A finding with no agent has many candidates, so the choice is reused for similar findings.
        self._chosen: dict[tuple[str, ...], Incident] = {}
        self._last_sequence: Counter[tuple[str, str]] = Counter()  # by cause and service
        self._open_count: Counter[tuple[str, str]] = Counter()  # by kind and agent
        self.include(loaded)

    def include(self, loaded: Iterable[Incident]) -> None:
        for incident in loaded:
            self._add(incident)

    def take_rows(self) -> list[IncidentFinding]:
        """Return the rows that have changed since the last call. The caller stores them."""
        rows = [row for of_incident in self._rows.values() for row in of_incident.values()]
        self._rows.clear()
        return rows

    def rows_of(self, incident: Incident) -> list[IncidentFinding]:
        """Return the incident's rows that are not stored yet."""
        return list(self._rows[incident.id].values())

    def is_open(self, incident_id: str) -> bool:
        return incident_id in self.incidents and self.incidents[incident_id].ended_at is None

    def stays(self, finding: IncomingFinding, stored: IncidentFinding | None) -> bool:
        """Return True if the finding has an incident. `stored` is the row of an earlier version of it.

        It needs a new one if that incident has ended and the finding has become active again, or if a
        limited caller ended it and the finding has turned out to be another team's.
        """
        if not (stored and (incident := self.incidents.get(stored.incident_id))):
            return False
        row = finding.row
        reactivated = row.status is FindingStatus.ACTIVE and stored.status is not FindingStatus.ACTIVE
        known = {n: each for n, each in incident.ended_within.items() if n not in row.owners.get(NOT_YET, ())}
        is_anothers = NOT_YET in stored.owners and not is_inside(row.owners, known)
        leaves = reactivated or (is_anothers and row.status is FindingStatus.ACTIVE)
        return row.version < stored.version or not (leaves and incident.ended_at is not None)

    def assign(
        self,
        finding: IncomingFinding,
        stored: IncidentFinding | None,
        *,
        apart_from: Collection[str] = (),
        in_place_of: Incident | None = None,
    ) -> IncidentFinding | None:
        """Update the finding in its incident, or add it to the incident of its cause. Return any new row.

        It does not join the incidents in `apart_from`. With `in_place_of`, it takes over that incident.
        """
        row = finding.row
        if stored and self.stays(finding, stored):
            stored = self._rows[stored.incident_id].get(stored.finding_id, stored)
            return None if row.version < stored.version else self._keep(_revised_row(stored, finding))
        if row.status is FindingStatus.WITHDRAWN:
            return None
        if in_place_of:
            incident = self._open(finding, previous=self._latest(finding))
            self._exchange(in_place_of, incident)
            return self.add(finding, incident, related=False)
        key = finding.cause, finding.service, finding.agent, row.environment
        incident = self._chosen.get(key) or self._find_or_open(finding, apart_from)
        if finding.agent_unknown and incident.ended_at is None:
            self._chosen[key] = incident
        return self.add(finding, incident, related=False)

    def add(self, finding: IncomingFinding, incident: Incident, *, related: bool) -> IncidentFinding:
        return self._keep(msgspec.structs.replace(finding.row, incident_id=incident.id, related=related))

    def move(self, row: IncidentFinding, incident: Incident, *, related: bool) -> IncidentFinding:
        if row.incident_id != incident.id:
            self.remove(row)
            # A finding belongs to the incident that it joined last.
            row = msgspec.structs.replace(row, joined_at=max(self._now, row.joined_at + 1))
        return self._keep(msgspec.structs.replace(row, incident_id=incident.id, related=related))

    def remove(self, row: IncidentFinding) -> None:
        """The new row has the same version. Of two such rows, the table keeps the one inserted last."""
        self.left.add(row.incident_id)
        self._keep(msgspec.structs.replace(row, status=FindingStatus.WITHDRAWN))

    def open_incident_for(self, finding: IncomingFinding) -> Incident | None:
        latest = self._latest(finding)
        return latest if latest and latest.ended_at is None else None

    def with_related(self, finding: IncomingFinding) -> list[Incident]:
        """Return the open incidents of the finding's agent that have related findings with its cause."""
        found = self._index["related", finding.cause, finding.service]
        return [each for each in found if each.ended_at is None and each.sure and _matches(each, finding)]

    def _keep(self, row: IncidentFinding) -> IncidentFinding:
        self._rows[row.incident_id][row.finding_id] = row
        return row

    def _exchange(self, old: Incident, new: Incident) -> None:
        """Give `new` the id by which people know `old`, with its findings, alerts and actions.

        `old` ends unseen under the other id. Its row keeps its `sequence` from being used again.
        """
        for name in ("id", "opened_at", "status", "severity", "reasons", "version"):
            of_old, of_new = getattr(old, name), getattr(new, name)
            setattr(old, name, of_new)
            setattr(new, name, of_old)
        mark_resolved(old, Resolution.WITHDRAWN, self._now)
        self.incidents |= {old.id: old, new.id: new}
        self._chosen.clear()

    def _latest(self, finding: IncomingFinding, apart_from: Collection[str] = ()) -> Incident | None:
        return max(
            (
                each
                for each in self._candidates(finding)
                if _matches(each, finding)
                and each.id not in apart_from
                # An earlier release's warning cannot become a failure, because its rows have no stages.
                and (each.kind == finding.kind or each.cause == finding.cause)
            ),
            key=lambda each: (each.ended_at is None, each.agent == finding.agent, each.opened_at),
            default=None,
        )

    def _find_or_open(self, finding: IncomingFinding, apart_from: Collection[str]) -> Incident:
        latest = self._latest(finding, apart_from)
        if latest and (latest.ended_at is None or self._was_in_flight(finding, latest)):
            return latest
        too_many = self._open_count[finding.kind, finding.agent] >= _MAX_SUBJECTS
        if too_many and not finding.standing and finding.subject not in ("", _OVERFLOW_SUBJECT):
            return self._find_or_open(_as_overflow(finding), apart_from)
        return self._open(finding, previous=latest)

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
        if not is_inside(finding.row.owners, incident.ended_within):  # another team ended it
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
        if previous and previous.resolution == Resolution.WITHDRAWN and previous.severity is Severity.INFO:
            # Nobody was told of that one, so it is not an occurrence.
            incident.occurrence, incident.previous_id = previous.occurrence, previous.previous_id
        elif previous:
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
        for cause in incident.related_causes:
            self._index["related", cause, incident.service].append(incident)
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

    A newer `seen_at` keeps the incident open. So `seen_at` moves when an active finding has new figures or
    its status changes, but not when the finding is delivered again or the run's root span arrives.
    """
    row = finding.row
    changed = (row.summary, row.wasted_usd) != (stored.summary, stored.wasted_usd)
    got_worse = changed and row.status is FindingStatus.ACTIVE
    return msgspec.structs.replace(
        row,
        incident_id=stored.incident_id,
        related=stored.related,
        joined_at=stored.joined_at,
        late=stored.late and row.late,
        seen_at=row.seen_at if got_worse or row.status is not stored.status else stored.seen_at,
    )
