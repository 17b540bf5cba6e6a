"""One detector's claim about a run or a cohort."""

import hashlib
from enum import StrEnum
from typing import Any

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.kinds import Kind


class FindingStatus(StrEnum):
    ACTIVE = "active"
    RESOLVED = "resolved"
    """A cohort has been seen to recover, or its new level was accepted."""
    WITHDRAWN = "withdrawn"
    """Later evidence undid the claim. Nothing shows or counts such a finding."""


class Confidence(StrEnum):
    HIGH = "high"
    LOW = "low"


class Finding(Row, kw_only=True):
    """`summary` and `evidence` hold names and numbers, never prompt content."""

    json_fields = ("evidence",)

    id: str
    kind: Kind
    summary: str
    detected_at: int
    """The end of the span, or the time of the scan, at which the evidence first sufficed."""
    evidence: dict[str, Any] = {}
    status: FindingStatus = FindingStatus.ACTIVE
    confidence: Confidence = Confidence.HIGH
    informational: bool = False
    """Shown, but pages nobody."""
    onset: int | None = None
    subject: str = ""
    """What findings with one cause share besides kind and agent: a tool, a model, a rule."""
    wasted_usd: float | None = None

    trace_id: str = ""
    span_id: str = ""
    """The step to read first."""
    session_id: str = ""
    dimensions: dict[str, str] = {}
    """The run's; for a cohort, those that all of its runs share. Alerts are routed by them."""

    cohort: dict[str, str] = {}
    metric: str = ""
    effect: float | None = None
    """How much worse: in parts of the scale for a score or a rate, else as a share of the expected."""
    session_share: float | None = None
    examples: list[str] = []
    controls: list[str] = []
    """Trace ids of bad runs in the cohort, and of healthy ones to set beside them."""

    version: int = 0
    """The row with the highest is current."""
    batch_id: str = ""


def finding_id(kind: Kind, *identity: str | int) -> str:
    """The same claim gets the same id, whichever process makes it and however often."""
    return hashlib.sha256(msgspec.json.encode([kind, *identity])).hexdigest()[:32]
