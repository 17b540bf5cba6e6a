"""The result of a comparison, as the API serves it and as `fleetlens compare --json` prints it."""

from enum import StrEnum

from fleetlens_analytics.cohorts.score_units import ScoreUnit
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
    """How many of `runs` failed because of a tool, node or provider. They are left out of the metrics."""
    scored_runs: int | None = None
    """How many of `runs` have a score."""


class Estimate(Answer):
    baseline: float
    candidate: float
    """`baseline` and `candidate` are means over the same mix of work. For tokens, cost and latency they
    are geometric means. For a score they are qualities, from 0 (worst) to 1."""
    difference: float
    """Candidate minus baseline. For tokens, cost and latency, it is a share of the baseline."""
    low: float | None
    high: float | None
    """`low` to `high` is the 95% interval of `difference`. Both are null if there are too few runs."""
    baseline_runs: int
    candidate_runs: int
    """`baseline_runs` and `candidate_runs` count only runs that have similar runs on the other side."""
    p_value: float
    """The one-sided p-value for the candidate being worse, before the correction for multiple tests."""
    direction: Direction
    """`worse` or `better` only if the difference is significant after that correction and is large enough
    to matter. A fall in tokens, cost or latency is not `better` if the candidate may be doing less of its
    work."""


class CategoryEstimate(Estimate):
    category: str


class MetricComparison(Answer):
    metric: str
    gates: bool
    verdict: GateVerdict
    overall: Estimate | None
    """Null if the two sides have no similar runs to compare."""
    with_environment_failures: Estimate | None
    """The estimate with environment failures included. Null if there were none."""
    raw_baseline: float | None
    raw_candidate: float | None
    """`raw_baseline` and `raw_candidate` are each side's plain mean, not adjusted for the mix of work."""
    categories: list[CategoryEstimate]
    runs_needed: int | None
    """If the verdict is inconclusive, about how many runs with a value for this metric each side needs."""
    possible_loss: float | None = None
    """The largest overall loss that is not ruled out: a one-sided 95% bound, in the unit of `difference`.
    Null if no loss is ruled out."""
    unmatched: Estimate | None = None
    """The candidate's runs that `overall` leaves out because the baseline has no similar runs, against all
    the baseline's runs. It is `worse` only if they would also move the candidate's overall mean by enough to
    matter, and the verdict is then not a pass. Null if there are none, or if `overall` is null."""
    unit: ScoreUnit | None = None
    """For a score, the scale that converts its qualities back to the values that were sent."""


class OtherDifference(Answer):
    name: str
    """A dimension, or a lineage label such as `grader_version`."""
    baseline: dict[str, float]
    candidate: dict[str, float]
    """Each side's most common values, with the share of that side's runs that has each."""


class Comparison(Answer):
    verdict: GateVerdict
    summary: str
    baseline: Side
    candidate: Side
    level: float
    """The significance level: the highest probability of reporting a regression when the sides do not
    differ."""
    margin: float
    """A pass means that an overall loss of this size or more is ruled out."""
    paired_tasks: int
    stratified_by: list[str]
    runs_needed: int | None
    """The largest `runs_needed` of the gating metrics. For a score, it counts scored runs. Null if more runs
    would not help."""
    metrics: list[MetricComparison]
    candidate_failures: Estimate | None = None
    """The share of runs that failed or never finished and that no gating metric counts, if the candidate has
    significantly more of them. The verdict is then not a pass."""
    quality_measured: bool | None = None
    """False if the sides could be compared on neither a score nor `symptom_rate`. A pass then says nothing
    about the quality of the answers."""
    not_measured: list[str] = []
    """Sentences that say which kinds of loss the comparison could not have seen."""
    also_differs: list[OtherDifference]
    warnings: list[str]
