"""Reads new findings, and converts them to the form in which they are grouped into incidents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import xxhash

from fleetlens_analytics.detectors.registry import DETECTORS
from fleetlens_analytics.incidents.kinds import headline
from fleetlens_analytics.incidents.severity import effect_size
from fleetlens_analytics.incidents.stages import WARNS_OF, stage_of
from fleetlens_core.clock import HOUR, plausible
from fleetlens_core.model.finding import Confidence, Finding, FindingStatus
from fleetlens_core.model.incident import MAX_EXAMPLES, Incident, IncidentFinding, stable_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.findings import findings_in_batches
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

# A finding that arrives this long after its spans comes from a backfill or a replay, because a live run
# does not wait this long for its root span. The tracker has already corrected senders' wrong clocks.
_LATE_AFTER = HOUR
# These lengths keep a notification within the size limit of every destination.
_MAX_NAME_LENGTH = 200
_MAX_HEADLINE_LENGTH = 400
_MAX_SUMMARY_LENGTH = 1000

_KINDS_ONLY_SHOWN = tuple(each.kind for each in DETECTORS if not each.joins_incidents)


def cause_of(kind: Kind, subject: str, cohort: Mapping[str, str]) -> str:
    """Return the hash that findings with one cause share.

    The metric is not part of the hash, because one bad release changes several metrics.
    """
    return stable_id(WARNS_OF.get(kind, kind), subject, cohort)


def earlier_cause_of(kind: Kind, subject: str) -> str:
    """Return the hash for findings about runs in an earlier release, in which a warning had its own."""
    return stable_id(kind, subject, {})


@dataclass(kw_only=True)
class IncomingFinding:
    """A detector's finding, or a traffic stop, that has not been assigned to an incident yet.

    The fields without a description mean the same as the fields of `Incident`.
    """

    kind: Kind
    row: IncidentFinding
    """The row to store. Its `incident_id` is still empty."""
    agent: str
    service: str = ""
    subject: str = ""
    standing: bool = False
    source: Finding | None = None
    """The detector's finding, if it has just been read."""

    @classmethod
    def from_row(cls, row: IncidentFinding, incident: Incident) -> Self:
        """Return a stored finding about a run, to be assigned again. `incident` is the one that it is in."""
        agent, service = row.agent or incident.service, incident.service
        return cls(kind=Kind(row.kind), row=row, agent=agent, service=service, subject=row.subject)

    @property
    def cause(self) -> str:
        return cause_of(self.kind, self.subject, self.row.cohort)

    @property
    def agent_unknown(self) -> bool:
        return bool(self.service) and self.agent == self.service


def read_findings(
    settings: Settings, store: Store, batch_ids: Sequence[str], now: int
) -> list[IncomingFinding]:
    """Return the latest version of each finding in these batches, oldest first."""
    if not batch_ids:
        return []
    found = [each for each in findings_in_batches(store, batch_ids) if each.kind not in _KINDS_ONLY_SHOWN]
    found.sort(key=lambda finding: (finding.batch_id, finding.detected_at, finding.id))
    for finding in found:
        if finding.kind is Kind.LOOP and finding.informational:
            finding.status = FindingStatus.WITHDRAWN  # a suspicion joins no incident until it is confirmed
        finding.detected_at = finding.confirmed_at or finding.detected_at
    return [_convert(finding, settings, now) for finding in found]


def _convert(finding: Finding, settings: Settings, now: int) -> IncomingFinding:
    standing = bool(finding.cohort or finding.metric) and not finding.trace_id
    dimensions = {
        name: value[:_MAX_NAME_LENGTH] for name, value in (finding.dimensions | finding.cohort).items()
    }
    agent = dimensions.get("agent", "")
    # The service is needed only while a run has not named its agent. A cohort's runs have all closed.
    service = "" if standing else dimensions.get("service", "")
    detected_at = min(finding.detected_at, now) if plausible(finding.detected_at, now) else now
    onset = finding.onset if finding.onset and plausible(finding.onset, now) else detected_at
    subject_is_redundant = finding.subject in (finding.metric, *finding.cohort.values())
    subject = "" if subject_is_redundant else finding.subject[:_MAX_NAME_LENGTH]
    environment = dimensions.get("environment", "")
    known = {"agent": agent, "environment": environment}
    row = IncidentFinding(
        incident_id="",
        finding_id=finding.id,
        kind=finding.kind,
        stage=stage_of(finding.kind, subject) if finding.trace_id else 0,
        trace_id=finding.trace_id,
        span_id=finding.span_id,
        session=xxhash.xxh3_64_intdigest((finding.session_id or finding.trace_id or finding.id).encode()),
        agent="" if agent == service else agent,
        environment=environment,
        owners=finding.owners,
        subject=subject,
        cohort={name: dimensions[name] for name in finding.cohort},
        release={name: dimensions[name] for name in finding.release if name in finding.cohort},
        metric=finding.metric[:_MAX_NAME_LENGTH],
        headline=headline(finding, settings, known)[:_MAX_HEADLINE_LENGTH],
        summary=finding.summary[:_MAX_SUMMARY_LENGTH],
        status=finding.status,
        accepted=finding.accepted,
        sure=finding.confidence is Confidence.HIGH,
        informational=finding.informational,
        late=not standing and now - detected_at > _LATE_AFTER,
        wasted_usd=finding.wasted_usd,
        effect=finding.effect,
        size=effect_size(finding.metric, finding.effect or 0),
        session_share=finding.session_share,
        examples=finding.examples[:MAX_EXAMPLES],
        onset=min(onset, detected_at),
        detected_at=detected_at,
        joined_at=now,
        seen_at=now,
        version=finding.version,
    )
    return IncomingFinding(
        kind=Kind(finding.kind),
        row=row,
        agent=agent,
        service=service,
        subject=subject,
        standing=standing,
        source=finding,
    )
