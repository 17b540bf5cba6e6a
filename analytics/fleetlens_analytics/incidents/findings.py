"""Reads new findings, and converts them to the form in which they are grouped into incidents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import xxhash

from fleetlens_analytics.detectors.registry import DETECTORS
from fleetlens_analytics.incidents.severity import effect_size
from fleetlens_core.clock import HOUR, plausible
from fleetlens_core.model.finding import Confidence, Finding, FindingStatus
from fleetlens_core.model.incident import MAX_EXAMPLES, IncidentFinding, stable_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries import incident_findings, incidents
from fleetlens_core.queries.findings import findings_in_batches
from fleetlens_core.store import Store

# A finding that arrives this long after its spans comes from a backfill or a replay, because a live run
# does not wait this long for its root span. The tracker has already corrected senders' wrong clocks.
_LATE_AFTER = HOUR
# These lengths keep a notification within the size limit of every destination.
_MAX_NAME_LENGTH = 200
_MAX_SUMMARY_LENGTH = 1000

_KINDS_ONLY_SHOWN = tuple(each.kind for each in DETECTORS if not each.joins_incidents)
_KINDS_THAT_EXPLAIN_REGRESSIONS = tuple(each.kind for each in DETECTORS if each.explains_regressions)
# A regression in a cohort with any other dimension tells the operator where the problem is, so it is
# never treated as a duplicate.
_WHOLE_AGENT_DIMENSIONS = {"agent", "service", "environment"}
# The worst runs of any regression include a few loops, even when loops are not its cause. So other
# incidents explain a regression only if they hold at least this share of its runs.
_MIN_EXPLAINED_SHARE = 0.1


def cause_of(kind: Kind, subject: str, cohort: Mapping[str, str]) -> str:
    """Return the hash that findings with one cause share.

    The metric is not part of the hash, because one bad release changes several metrics.
    """
    return stable_id(kind, subject, cohort)


@dataclass(kw_only=True)
class IncomingFinding:
    """A detector's finding, or a traffic stop, that has not been assigned to an incident yet.

    The fields other than `row` mean the same as the fields of `Incident`.
    """

    kind: Kind
    row: IncidentFinding
    """The row to store. Its `incident_id` is still empty."""
    agent: str
    service: str = ""
    subject: str = ""
    standing: bool = False

    @property
    def cause(self) -> str:
        return cause_of(self.kind, self.subject, self.row.cohort)

    @property
    def agent_unknown(self) -> bool:
        return bool(self.service) and self.agent == self.service


def read_findings(store: Store, batch_ids: Sequence[str], now: int) -> list[IncomingFinding]:
    """Return the latest version of each finding in these batches, oldest first."""
    if not batch_ids:
        return []
    found = [each for each in findings_in_batches(store, batch_ids) if each.kind not in _KINDS_ONLY_SHOWN]
    found.sort(key=lambda finding: (finding.batch_id, finding.detected_at, finding.id))
    for finding in found:
        if finding.kind is Kind.LOOP and finding.informational:
            finding.status = FindingStatus.WITHDRAWN  # a suspicion joins no incident until it is confirmed
        finding.detected_at = finding.confirmed_at or finding.detected_at
        finding.informational = finding.informational or _duplicates_an_incident(store, finding)
    return [_convert(finding, now) for finding in found]


def _convert(finding: Finding, now: int) -> IncomingFinding:
    standing = bool(finding.cohort or finding.metric) and not finding.trace_id
    dimensions = {
        name: value[:_MAX_NAME_LENGTH] for name, value in (finding.dimensions | finding.cohort).items()
    }
    agent = dimensions.get("agent", "")
    # The service is needed only while a run has not named its agent. A cohort's runs have all closed.
    service = "" if standing else dimensions.get("service", "")
    detected_at = min(finding.detected_at, now) if plausible(finding.detected_at, now) else now
    onset = finding.onset if finding.onset and plausible(finding.onset, now) else detected_at
    row = IncidentFinding(
        incident_id="",
        finding_id=finding.id,
        trace_id=finding.trace_id,
        span_id=finding.span_id,
        session=xxhash.xxh3_64_intdigest((finding.session_id or finding.trace_id or finding.id).encode()),
        agent="" if agent == service else agent,
        environment=dimensions.get("environment", ""),
        cohort={name: dimensions[name] for name in finding.cohort},
        metric=finding.metric[:_MAX_NAME_LENGTH],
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
    subject_is_redundant = finding.subject in (finding.metric, *finding.cohort.values())
    return IncomingFinding(
        kind=Kind(finding.kind),
        row=row,
        agent=agent,
        service=service,
        subject="" if subject_is_redundant else finding.subject[:_MAX_NAME_LENGTH],
        standing=standing,
    )


def _duplicates_an_incident(store: Store, finding: Finding) -> bool:
    """Return True if the finding is a regression that only repeats what another incident reports.

    For example, looping runs are also slow and costly, so the cohort scan reports them a second time. A
    regression is a duplicate if all of its example runs, and enough of its other runs, are in such incidents.
    """
    whole_agent = finding.kind is Kind.COHORT_REGRESSION and finding.cohort.keys() <= _WHOLE_AGENT_DIMENSIONS
    if not (whole_agent and finding.examples):
        return False
    # If the metric is the rate of one detector's findings, this is that detector.
    counted = next((each for each in DETECTORS if each.rate and each.rate.name == finding.metric), None)
    if counted and counted.only_costs_money:
        return True  # the detector's own incident already gets its severity from the money wasted
    onset = finding.onset or finding.detected_at
    incident_ids = incidents.ids_above_info(store, _KINDS_THAT_EXPLAIN_REGRESSIONS, seen_since=onset)
    examples, runs = incident_findings.overlap(store, incident_ids, finding.examples)
    # Such a detector's own rate counts exactly the runs in its incidents, however few they are.
    is_own_rate = counted is not None and counted.explains_regressions
    min_runs = 0 if is_own_rate else _MIN_EXPLAINED_SHARE * finding.cohort_runs
    return examples >= len(finding.examples) and runs >= min_runs
