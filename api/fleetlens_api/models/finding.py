"""A finding as the API and `analyze --json` show it."""

from datetime import datetime
from typing import Any

from fleetlens_api.models.base import Model
from fleetlens_api.models.kinds import FindingKind
from fleetlens_core.clock import to_datetime
from fleetlens_core.model import finding as findings
from fleetlens_core.model.finding import Confidence, FindingStatus


class Finding(Model):
    """One detector's claim about a run (`trace_id`) or about a cohort (`cohort` and `metric`)."""

    id: str
    kind: FindingKind
    summary: str
    evidence: dict[str, Any]
    detected_at: datetime
    """The end of the span, or the time of the scan, at which the evidence first sufficed."""
    onset: datetime | None
    """When the trouble began."""
    status: FindingStatus
    """`active` or `resolved`. A withdrawn finding is never shown."""
    confidence: Confidence
    informational: bool
    """Shown, but pages nobody."""
    subject: str | None
    """The tool, model or rule that it is about."""
    wasted_usd: float | None
    dimensions: dict[str, str]
    """The run's, or those that all of the cohort's runs share."""
    trace_id: str | None
    span_id: str | None
    """The span to read first."""
    session_id: str | None
    cohort: dict[str, str] | None
    metric: str | None
    """A score is `score:<name>`."""
    effect: float | None
    """How much worse: in parts of the scale for a score or a rate, else as a share of the expected."""
    session_share: float | None
    examples: list[str]
    """Trace ids of bad runs in the cohort."""
    controls: list[str]
    """Trace ids of healthy runs to set beside them."""


def finding_model(finding: findings.Finding) -> Finding:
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
        # An empty cohort on a finding with no trace is the whole fleet.
        cohort=finding.cohort or (None if finding.trace_id else {}),
        metric=finding.metric or None,
        effect=finding.effect,
        session_share=finding.session_share,
        examples=finding.examples,
        controls=finding.controls,
    )
