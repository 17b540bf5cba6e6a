"""Is the candidate worse? A pure function of a frame of runs.

The frame has the columns that `history.py` describes, with "" for a dimension that is not known,
and also `candidate`, `environment_failure` and a column `label:<name>` for each label.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.compare.report import (
    CategoryEstimate,
    Comparison,
    Direction,
    Estimate,
    GateVerdict,
    MetricComparison,
    Side,
)
from fleetlens_analytics.cohorts.compare.strata import CANDIDATE, CATEGORY, TASK, other_differences, stratify
from fleetlens_analytics.cohorts.history import badness
from fleetlens_analytics.cohorts.metrics import (
    ENVIRONMENT_FAILURE_RATE,
    FAILURE_RATE,
    METRICS,
    SCORE,
    Metric,
    Scale,
    metric_named,
)
from fleetlens_analytics.statistics.stratified import Difference, difference
from fleetlens_core.settings.cohorts import CohortSettings

ENVIRONMENT_FAILURE = "environment_failure"
LEVEL = 0.05
MARGIN = 0.1  # about what 250 runs a side can rule out, which is a usual size for an evaluation set

_MOST_CATEGORIES = 50
_FEWEST_CATEGORY_RUNS = 5
_POWER = 1.645 + 0.84  # standard errors in the margin, for four passes in five when nothing has changed
_MEASURING = {"grader_version": "grader", "dataset_hash": "data set", "dataset_split": "data set split"}


@dataclass(frozen=True)
class Question:
    baseline: Mapping[str, str]
    candidate: Mapping[str, str]
    gates: Sequence[str] = ()
    """The metrics that decide. None given: the scores and the failure rate."""
    margin: float = MARGIN
    settings: CohortSettings = field(default_factory=CohortSettings)


def compare(runs: pl.DataFrame, question: Question, warnings: Sequence[str] = ()) -> Comparison:
    runs = runs.with_columns(pl.lit("").alias(column) for column in (CATEGORY, TASK) if column not in runs)
    shown = [
        c for c in runs.columns if (c.startswith(SCORE) or c in METRICS) and runs[c].null_count() < len(runs)
    ]
    gates = list(question.gates) or [name for name in shown if name.startswith(SCORE) or name == FAILURE_RATE]
    runs = runs.with_columns(pl.lit(None, pl.Float64).alias(name) for name in gates if name not in runs)
    sides = [
        _side(runs, cohort, is_it)
        for cohort, is_it in ((question.baseline, False), (question.candidate, True))
    ]
    result = Comparison(
        verdict=GateVerdict.INCONCLUSIVE,
        summary="",
        baseline=sides[0],
        candidate=sides[1],
        level=LEVEL,
        margin=question.margin,
        paired_tasks=0,
        stratified_by=[],
        runs_needed=None,
        metrics=[],
        also_differs=[],
        warnings=list(warnings),
    )
    if sides[0].runs and sides[1].runs:
        compared = {*question.baseline, *question.candidate}
        strata = stratify(runs, compared, question.settings)
        result.paired_tasks, result.stratified_by = strata.paired_tasks, strata.dimensions
        others = [name for name in shown if name.startswith(SCORE) or runs[name].sum()]
        result.metrics = [
            _Test(metric_named(name), question, len(gates), name in gates).on(strata.runs)
            for name in dict.fromkeys([*gates, *others])
        ]
        result.also_differs = other_differences(runs, compared)
        result.warnings += [
            f"The {_MEASURING[other.name]} differs between the sides, so their scores may not be comparable."
            for other in result.also_differs
            if other.name in _MEASURING
        ]
    _conclude(result)
    return result


def _side(runs: pl.DataFrame, cohort: Mapping[str, str], candidate: bool) -> Side:
    own = runs.filter(pl.col(CANDIDATE) == candidate)
    return Side(cohort=dict(cohort), runs=len(own), environment_failures=int(own[ENVIRONMENT_FAILURE].sum()))


def _conclude(result: Comparison) -> None:
    gates = [metric for metric in result.metrics if metric.gates]
    worse = [metric for metric in gates if metric.verdict is GateVerdict.REGRESSION]
    unsure = [metric for metric in gates if metric.verdict is GateVerdict.INCONCLUSIVE]
    if worse:
        result.verdict = GateVerdict.REGRESSION
        result.summary = f"The candidate is worse: {'; '.join(_where_worse(metric) for metric in worse)}."
    elif gates and not unsure:
        result.verdict = GateVerdict.PASS
        result.summary = f"No regression found; an overall loss of {result.margin:.0%} or more is ruled out."
    else:
        result.runs_needed = max((m.runs_needed or 0 for m in unsure), default=_runs_for(result.margin))
        if not (result.baseline.runs and result.candidate.runs):
            reason = f"no closed run matches the {'candidate' if result.baseline.runs else 'baseline'}"
        elif not gates:
            reason = "the runs have no score and no outcome"
        elif lacking := [metric.metric for metric in unsure if metric.overall is None]:
            reason = f"the sides have no runs of the same kind with {', '.join(lacking)}"
        else:
            reason = (
                f"a loss of {result.margin:.0%} in {', '.join(m.metric for m in unsure)} cannot be ruled out"
            )
        result.summary = f"Too little data: {reason}. About {result.runs_needed:,} runs a side are needed."


def _where_worse(metric: MetricComparison) -> str:
    overall = metric.overall and metric.overall.direction is Direction.WORSE
    categories = [each.category for each in metric.categories if each.direction is Direction.WORSE]
    places = ["overall"] * bool(overall) + [f"on {', '.join(categories)}"] * bool(categories)
    return f"{metric.metric} {' and '.join(places)}"


def _runs_for(margin: float) -> int:
    """For independent runs that fail half of the time, the hardest case."""
    return math.ceil(_POWER**2 / 2 / margin**2)


class _Test:
    """One metric. Its share of the level goes half to the overall test and half to the categories."""

    def __init__(self, metric: Metric, question: Question, gates: int, gating: bool) -> None:
        self._metric, self._gating, self._level = metric, gating, LEVEL / max(gates, 1)
        self._margin = question.margin if metric.bounded else math.log1p(question.margin)
        self._least = min(metric.least_effect(question.settings), self._margin)

    def on(self, runs: pl.DataFrame) -> MetricComparison:
        name = self._metric.name
        runs = runs.select(
            CANDIDATE,
            CATEGORY,
            ENVIRONMENT_FAILURE,
            "stratum",
            "work",
            "cluster",
            value=badness(name, runs[name]),
        )
        runs = runs.filter(pl.col("value").is_not_nan())
        # Within nodes, a bad one that only one side met would drop out, and its failures with it.
        everything = runs.with_columns(stratum="work")
        runs = everything if name == ENVIRONMENT_FAILURE_RATE else runs.filter(~pl.col(ENVIRONMENT_FAILURE))
        groups = sorted(runs.partition_by(CATEGORY), key=lambda group: (-len(group), group[CATEGORY][0]))
        found = {group[CATEGORY][0]: self._difference(group) for group in groups[:_MOST_CATEGORIES]}
        parts = {c: d for c, d in found.items() if c and d and min(d.rows) >= _FEWEST_CATEGORY_RUNS}
        level = self._level / 2 if parts and len(groups) > 1 else self._level
        whole = self._difference(runs)
        overall = self._estimate(whole, level) if whole else None
        categories = [
            CategoryEstimate(category=category, **self._estimate(part, level / len(parts)).model_dump())
            for category, part in sorted(parts.items())
        ]
        with_failures = self._difference(everything) if len(everything) > len(runs) else None
        verdict = GateVerdict.INCONCLUSIVE
        if any(each and each.direction is Direction.WORSE for each in (overall, *categories)):
            verdict = GateVerdict.REGRESSION
        elif whole and whole.estimate + whole.reach(LEVEL) < self._margin:
            verdict = GateVerdict.PASS
        raw = dict(runs.group_by(CANDIDATE).agg(pl.col("value").mean()).iter_rows())
        return MetricComparison(
            metric=name,
            gates=self._gating,
            verdict=verdict,
            overall=overall,
            with_environment_failures=self._estimate(with_failures, level) if with_failures else None,
            raw_baseline=self._metric.natural(raw[False]) if False in raw else None,
            raw_candidate=self._metric.natural(raw[True]) if True in raw else None,
            categories=categories,
            runs_needed=self._runs_needed(whole) if verdict is GateVerdict.INCONCLUSIVE else None,
        )

    def _difference(self, runs: pl.DataFrame) -> Difference | None:
        if runs.is_empty():
            return None
        values, second, strata, clusters = (
            runs[c].to_numpy() for c in ("value", CANDIDATE, "stratum", "cluster")
        )
        return difference(values, second, strata, clusters, self._metric.bounded)

    def _estimate(self, found: Difference, level: float) -> Estimate:
        metric, chance, reach = self._metric, found.chance_of_rise(), found.reach(0.025)
        direction = Direction.UNCLEAR
        if min(chance, 1 - chance) <= level and abs(found.estimate) >= self._least:
            direction = Direction.WORSE if found.estimate > 0 else Direction.BETTER
        change = -found.estimate if metric.scale is Scale.SCORE else found.estimate
        limit = 1 if metric.bounded else 20
        ends = [metric.effect(float(np.clip(change + way * reach, -limit, limit))) for way in (-1, 1)]
        return Estimate(
            baseline=metric.natural(found.first),
            candidate=metric.natural(found.second),
            difference=metric.effect(change),
            low=ends[0] if math.isfinite(reach) else None,
            high=ends[1] if math.isfinite(reach) else None,
            baseline_runs=found.rows[0],
            candidate_runs=found.rows[1],
            p_value=chance,
            direction=direction,
        )

    def _runs_needed(self, found: Difference | None) -> int:
        """Errors shrink with the root of the runs. A handful of runs say too little about their spread."""
        if found is None or min(found.rows) < 20:
            return _runs_for(self._margin)
        each = 2 / (1 / found.rows[0] + 1 / found.rows[1])
        return math.ceil(max(each * (_POWER * found.error / self._margin) ** 2, 1.5 * min(found.rows)))
