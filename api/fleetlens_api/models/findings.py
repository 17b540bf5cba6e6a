"""Findings, as the API and `analyze --json` show them."""

from datetime import datetime
from typing import Any, Literal

from fleetlens_api.models.base import FindingKind, ListQuery, Model, TraceId
from fleetlens_core.clock import to_datetime
from fleetlens_core.model import finding as stored
from fleetlens_core.model.finding import Confidence, EvidenceProperties, FindingStatus

FindingSort = Literal["detected_at", "-detected_at", "wasted_usd", "-wasted_usd"]


class FindingQuery(ListQuery):
    """`since` and `until` apply to `detected_at`. A dimension filter matches the run or the cohort."""

    trace_id: TraceId | None = None
    status: Literal["active", "resolved"] | None = None
    sort: FindingSort = "-detected_at"
    """A leading `-` sorts in descending order. Unknown values come last in both orders."""


class Finding(Model, EvidenceProperties):
    """A problem that one detector found in a run (see `trace_id`) or a cohort (see `cohort` and `metric`)."""

    id: str
    kind: FindingKind
    summary: str
    evidence: dict[str, Any]
    detected_at: datetime
    """When there was first enough evidence: the end of a span, or the time of a cohort scan."""
    onset: datetime | None
    """When the problem began."""
    status: FindingStatus
    """`active` or `resolved`. A withdrawn finding is never shown."""
    confidence: Confidence
    informational: bool
    """If true, the finding is shown but nobody is alerted."""
    subject: str | None
    """The tool, model or rule that the finding is about."""
    wasted_usd: float | None
    dimensions: dict[str, str]
    """The run's dimensions. For a cohort, the dimensions that all of its runs share."""
    trace_id: str | None
    span_id: str | None
    """The span to read first."""
    session_id: str | None
    cohort: dict[str, str] | None
    metric: str | None
    """The metric that changed. A score is written `score:<name>`."""
    effect: float | None
    """How much worse the metric is. For a score or a rate, 0.1 means 10 percentage points. For other metrics,
    0.1 means 10% more than expected."""
    session_share: float | None
    examples: list[str]
    """Trace ids of bad runs in the cohort."""
    controls: list[str]
    """Trace ids of healthy runs to compare with the examples."""


def finding_model(finding: stored.Finding) -> Finding:
    return Finding(
        id=finding.id,
        kind=finding.kind,
        summary=finding.summary,
        evidence=finding.evidence,
        detected_at=to_datetime(finding.detected_at),
        onset=None if finding.onset is None else to_datetime(finding.onset),
        status=finding.status,
        confidence=finding.confidence,
        informational=finding.informational,
        subject=finding.subject or None,
        wasted_usd=finding.wasted_usd,
        dimensions=finding.dimensions,
        trace_id=finding.trace_id or None,
        span_id=finding.span_id or None,
        session_id=finding.session_id or None,
        # A finding with no trace and an empty cohort is about the whole fleet.
        cohort=finding.cohort or (None if finding.trace_id else {}),
        metric=finding.metric or None,
        effect=finding.effect,
        session_share=finding.session_share,
        examples=finding.examples,
        controls=finding.controls,
    )
