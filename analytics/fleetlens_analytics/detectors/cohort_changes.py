"""The two kinds of finding that the cohort scan makes. The scan itself is in the `cohorts` package."""

from fleetlens_analytics.detectors.detector import Detector
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_core.model.incident import Severity
from fleetlens_core.model.kinds import Kind

REGRESSION = Detector(
    kind=Kind.COHORT_REGRESSION,
    title="Regression",
    blinded_by=(Gap.NO_SCORES, Gap.UNKNOWN_SCORE_SCALE, Gap.ORPHANS),
)

SUSPICIOUS_IMPROVEMENT = Detector(
    kind=Kind.SUSPICIOUS_IMPROVEMENT,
    title="Unexplained improvement",
    highest_severity=Severity.WARNING,
    blinded_by=(Gap.NO_SCORES, Gap.UNKNOWN_SCORE_SCALE),
)
