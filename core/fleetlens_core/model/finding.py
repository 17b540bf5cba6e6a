"""A finding: a problem that one detector has found in a run or in a cohort."""

import hashlib
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.kinds import COHORT_SCAN_KINDS, Kind
from fleetlens_core.model.owners import Owners


class FindingStatus(StrEnum):
    ACTIVE = "active"
    RESOLVED = "resolved"
    """The cohort has recovered, or a user has accepted its new level as normal."""
    WITHDRAWN = "withdrawn"
    """Later evidence showed that the finding was wrong. It is never shown or counted."""


class Confidence(StrEnum):
    HIGH = "high"
    LOW = "low"


class EvidenceProperties:
    """The parts of a finding's evidence that code outside its detector reads.

    Both the stored finding and the API's model of it inherit these properties.
    """

    __slots__ = ()

    if TYPE_CHECKING:
        kind: Kind
        evidence: dict[str, Any]

    @property
    def accepted(self) -> bool:
        """True if a user has accepted the cohort's new level as normal."""
        return self.evidence.get("resolution") == "accepted"

    @property
    def cohort_runs(self) -> int:
        """The number of runs that a cohort's finding is based on."""
        return int(self.evidence.get("runs", 0))

    @property
    def release(self) -> list[str]:
        """The dimensions of a finding's cohort whose values are a new release, such as `prompt_version`."""
        return list(self.evidence.get("compared_with") or ()) if self.kind in COHORT_SCAN_KINDS else []

    @property
    def metric_series(self) -> list[dict[str, Any]]:
        """The observed and expected values of the metric over time. Empty unless the cohort scan found it."""
        return self.evidence.get("series", []) if self.kind in COHORT_SCAN_KINDS else []

    @property
    def loop_rounds(self) -> int:
        """The number of rounds of a loop. It is 0 for a runaway, and for other kinds of finding."""
        return (self.evidence.get("rounds") or 0) if self.kind == Kind.LOOP else 0

    @property
    def confirmed_at(self) -> int | None:
        """When a loop that was suspected at `detected_at` reached high confidence."""
        return self.evidence.get("confirmed_at") if self.kind == Kind.LOOP else None

    @property
    def round_span_ids(self) -> list[list[str]]:
        """The span ids in each round of a loop. A long loop lists its first and last rounds, equally many."""
        return self.evidence.get("round_span_ids", []) if self.loop_rounds else []


class Finding(Row, EvidenceProperties, kw_only=True):
    """A row of the findings table.

    `summary` and `evidence` hold names and numbers. The only content is the diff in `evidence.prompt_change`.
    """

    json_fields = ("evidence",)

    id: str
    kind: Kind
    summary: str
    detected_at: int
    """When there was first enough evidence: the end time of a span, or the time of a scan."""
    evidence: dict[str, Any] = {}
    status: FindingStatus = FindingStatus.ACTIVE
    confidence: Confidence = Confidence.HIGH
    informational: bool = False
    """True if the finding is shown but sends no alert."""
    onset: int | None = None
    """When the problem began."""
    subject: str = ""
    """The tool, model or rule concerned. Findings are grouped into incidents by kind, agent and subject."""
    wasted_usd: float | None = None

    trace_id: str = ""
    span_id: str = ""
    """The step to read first."""
    session_id: str = ""
    dimensions: dict[str, str] = {}
    """The run's dimensions, or those that all of a cohort's runs share. Alert routes match on them."""
    owners: Owners = {}

    cohort: dict[str, str] = {}
    metric: str = ""
    effect: float | None = None
    """How much worse the metric is: a difference for a score or a rate, otherwise a relative increase."""
    session_share: float | None = None
    examples: list[str] = []
    """Trace ids of bad runs in the cohort."""
    controls: list[str] = []
    """Trace ids of healthy runs to compare with the examples."""

    version: int = 0
    """Among the rows with the same id, the one with the highest version is current."""
    batch_id: str = ""


def finding_id(kind: Kind, *identity: str | int) -> str:
    """Return an id that depends only on the arguments, so a finding keeps its id across processes."""
    return hashlib.sha256(msgspec.json.encode([kind, *identity])).hexdigest()[:32]
