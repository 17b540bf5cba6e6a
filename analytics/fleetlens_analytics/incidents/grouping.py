"""Which incident a claim belongs to. Pure.

The signature is the cause, the agent and the environment. An open run may know only its service,
so a claim or an incident with no agent yet matches any other of that service.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import msgspec

from fleetlens_analytics.incidents.claims import Claim, cause_of, stable_id
from fleetlens_core.clock import DAY
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import Incident, Member, Resolution, Severity

# Tool names that hold an id would otherwise make an incident each.
_MOST_SUBJECTS = 10
_FURTHER_SUBJECTS = "further subjects"


def overflowed(claim: Claim) -> Claim:
    """The claim as it is filed once its agent has too many open incidents of its kind."""
    return replace(claim, subject=_FURTHER_SUBJECTS)


def _matches(incident: Incident, claim: Claim) -> bool:
    same_environment = incident.environment == claim.member.environment
    if not (claim.provisional or incident.provisional):
        return incident.agent == claim.agent and same_environment
    # The root may bring the environment as well as the agent.
    unknown = (claim.provisional and not claim.member.environment) or (
        incident.provisional and not incident.environment
    )
    return incident.service == claim.service and (same_environment or unknown)


class Grouping:
    """Starts from the open incidents and the latest occurrences of the claims' causes."""

    def __init__(self, incidents: Iterable[Incident], now: int, closing_grace: int) -> None:
        self.incidents: dict[str, Incident] = {}
        # One cause can have thousands of incidents, so a claim is compared only with likely ones.
        self._index: dict[tuple[str, ...], list[Incident]] = defaultdict(list)
        self._sequences: Counter[tuple[str, str]] = Counter()
        self._joined: dict[tuple[str, ...], Incident] = {}
        self._open: Counter[tuple[str, str]] = Counter()
        self._now = now
        self._closing_grace = closing_grace
        for incident in incidents:
            self._add(incident)

    def place(self, claim: Claim, known: Member | None) -> Member | None:
        """The claim as a member of its incident, or None if it changes nothing."""
        member = claim.member
        if known and (incident := self.incidents.get(known.incident_id)):
            if member.version < known.version:
                return None
            relapsed = member.status is FindingStatus.ACTIVE and known.status is not FindingStatus.ACTIVE
            if not (relapsed and incident.ended_at is not None):
                return _revised(known, member, standing=claim.standing)
        if member.status is FindingStatus.WITHDRAWN:
            return None
        signature = claim.cause, claim.service, claim.agent, member.environment
        incident = self._joined.get(signature) or self._incident_for(claim)
        if claim.provisional and incident.ended_at is None:
            self._joined[signature] = incident
        return msgspec.structs.replace(member, incident_id=incident.id)

    def _candidates(self, claim: Claim) -> list[Incident]:
        cause, environment = claim.cause, claim.member.environment
        if claim.provisional and not environment:
            return self._index["service", cause, claim.service]
        same = (
            self._index["service", cause, claim.service, environment]
            if claim.provisional
            else self._index["agent", cause, claim.agent, environment]
        )
        unnamed = (self._index["agent", cause, claim.service, each] for each in {environment, ""})
        return [*same, *(incident for found in unnamed for incident in found)]

    def _incident_for(self, claim: Claim) -> Incident:
        cause = claim.cause
        latest = max(
            (incident for incident in self._candidates(claim) if _matches(incident, claim)),
            key=lambda each: (each.ended_at is None, each.agent == claim.agent, each.opened_at),
            default=None,
        )
        if latest and (latest.ended_at is None or self._closed_over(latest, claim)):
            return latest
        crowded = self._open[claim.kind, claim.agent] >= _MOST_SUBJECTS
        if crowded and not claim.standing and claim.subject not in ("", _FURTHER_SUBJECTS):
            return self._incident_for(overflowed(claim))
        sequence = self._sequences[cause, claim.service] + 1
        incident = Incident(
            id=stable_id(cause, claim.service, sequence),
            kind=claim.kind,
            cause=cause,
            sequence=sequence,
            subject=claim.subject,
            cohort=claim.member.cohort,
            metric=claim.member.metric,
            standing=claim.standing,
            agent=claim.agent,
            service=claim.service,
            environment=claim.member.environment,
            started_at=claim.member.onset,
            opened_at=self._now,
            last_seen=self._now,
        )
        if latest:
            incident.occurrence, incident.previous_id = latest.occurrence + 1, latest.id
            if latest.severity is not Severity.INFO and self._now - (latest.ended_at or 0) < DAY:
                incident.relapses = latest.relapses + 1
        self._add(incident)
        return incident

    def _closed_over(self, incident: Incident, claim: Claim) -> bool:
        """Evidence that was still on its way when an operator ended the incident is no recurrence."""
        if incident.resolution not in (Resolution.CLOSED, Resolution.ACCEPTED) or incident.ended_at is None:
            return False
        return claim.member.detected_at <= incident.ended_at > self._now - self._closing_grace

    def _add(self, incident: Incident) -> None:
        self.incidents[incident.id] = incident
        # A cohort may be named more exactly later, and is then known by both names.
        for cause in {incident.cause, cause_of(incident.kind, incident.subject, incident.cohort)}:
            self._index["agent", cause, incident.agent, incident.environment].append(incident)
            self._index["service", cause, incident.service, incident.environment].append(incident)
            self._index["service", cause, incident.service].append(incident)
            key = cause, incident.service
            self._sequences[key] = max(self._sequences[key], incident.sequence)
        self._open[incident.kind, incident.agent] += incident.ended_at is None


def _revised(known: Member, member: Member, *, standing: bool) -> Member:
    """A run that goes on wasting keeps its incident open; a redelivery or the root's arrival does not."""
    grew = not standing and (member.summary, member.wasted_usd) != (known.summary, known.wasted_usd)
    return msgspec.structs.replace(
        member,
        incident_id=known.incident_id,
        joined_at=known.joined_at,
        late=known.late and member.late,
        seen_at=member.seen_at if grew or member.status is not known.status else known.seen_at,
    )
