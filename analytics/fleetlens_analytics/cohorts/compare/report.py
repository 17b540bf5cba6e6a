"""The answer of a comparison, as the API serves it and `fleetlens compare --json` prints it."""

from enum import StrEnum

from fleetlens_analytics.cohorts.selection import Answer


class GateVerdict(StrEnum):
    PASS = "pass"
    REGRESSION = "regression"
    INCONCLUSIVE = "inconclusive"


class Direction(StrEnum):
    WORSE = "worse"
    BETTER = "better"
    UNCLEAR = "unclear"


class Side(Answer):
    cohort: dict[str, str]
    runs: int
    environment_failures: int
    """Of `runs`, those that a tool, node or provider failed. The gate leaves them out."""


class Estimate(Answer):
    baseline: float
    candidate: float
    """Means over the same mix of work. For tokens, cost and latency, geometric means."""
    difference: float
    """Candidate minus baseline. For tokens, cost and latency, as a share of the baseline."""
    low: float | None
    high: float | None
    """Its 95% interval; null with too few runs."""
    baseline_runs: int
    candidate_runs: int
    """The runs that had a counterpart on the other side."""
    p_value: float
    """One-sided, for the candidate being worse, before the correction for many tests."""
    direction: Direction
    """Worse or better only where that holds after the correction and is large enough to matter."""


class CategoryEstimate(Estimate):
    category: str


class MetricComparison(Answer):
    metric: str
    gates: bool
    verdict: GateVerdict
    overall: Estimate | None
    """Null if no runs of the two sides can be set against each other."""
    with_environment_failures: Estimate | None
    """Null if there were none."""
    raw_baseline: float | None
    raw_candidate: float | None
    """Each side's mean over its own mix of work."""
    categories: list[CategoryEstimate]
    runs_needed: int | None
    """If inconclusive, about how many runs on each side would settle it."""


class OtherDifference(Answer):
    name: str
    """A dimension, or a lineage label such as `grader_version`."""
    baseline: dict[str, float]
    candidate: dict[str, float]
    """The commonest values, with their shares of the side's runs."""


class Comparison(Answer):
    verdict: GateVerdict
    summary: str
    baseline: Side
    candidate: Side
    level: float
    """The most often that two sides which do not differ are called a regression."""
    margin: float
    """A pass rules out a loss of this size overall."""
    paired_tasks: int
    stratified_by: list[str]
    runs_needed: int | None
    metrics: list[MetricComparison]
    also_differs: list[OtherDifference]
    warnings: list[str]
