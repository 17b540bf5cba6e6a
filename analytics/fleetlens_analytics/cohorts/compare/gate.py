"""Tests whether the candidate is worse than the baseline. This module does no I/O.

The input is a frame of runs as `frames.py` describes, except that an unknown dimension is "". It also has the
boolean columns `candidate` and `environment_failure`, and a column `label:<name>` for each label.
"""

import math
from collections.abc import Callable, Mapping, Sequence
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
from fleetlens_analytics.cohorts.compare.verdict import ERRORS_IN_MARGIN, set_verdict, worst_case_runs
from fleetlens_analytics.cohorts.frames import WEIGHT, to_badness
from fleetlens_analytics.cohorts.metrics import (
    ENVIRONMENT_FAILURE_RATE,
    FAILURE_RATE,
    METRICS,
    SCORE,
    SYMPTOM,
    SYMPTOM_RATE,
    Metric,
    Scale,
    metric_named,
)
from fleetlens_analytics.cohorts.score_units import ScoreUnit
from fleetlens_analytics.statistics.stratified import Difference, difference
from fleetlens_core.settings.analytics import CohortSettings

ENVIRONMENT_FAILURE = "environment_failure"
LEVEL = 0.05
"""The significance level of a whole comparison. It is divided evenly between the gating metrics that vary."""
MARGIN = 0.1
"""The default loss that a pass rules out. It needs about 250 runs a side, a usual evaluation set."""

_MAX_CATEGORIES = 50
_MIN_CATEGORY_RUNS = 5
# A category with fewer runs a side can show little but a collapse, so it gets less of the significance level.
_FULL_CATEGORY_RUNS = 30
_INCOMPLETE_RATE = "incomplete_rate"
# If one of these labels differs, the two sides were scored in different ways.
_SCORING_LABELS = {"grader_version": "grader", "dataset_hash": "data set", "dataset_split": "data set split"}


@dataclass(frozen=True)
class Question:
    """The two cohorts to compare, and what counts as worse."""

    baseline: Mapping[str, str]
    candidate: Mapping[str, str]
    gates: Sequence[str] = ()
    """The gating metrics, which decide the verdict. If empty, `_default_gates` chooses them."""
    margin: float = MARGIN
    settings: CohortSettings = field(default_factory=CohortSettings)


def compare(
    runs: pl.DataFrame,
    question: Question,
    warnings: Sequence[str] = (),
    unit_of: Callable[[str], ScoreUnit | None] = lambda _: None,
) -> Comparison:
    """Compare the two sides on every metric that has values.

    Method: a stratified, cluster-robust score test (see `statistics/stratified.py`) for each metric, overall
    and in each task category, with a Bonferroni correction. It assumes that different tasks or sessions are
    independent. Two sides that do not differ are then called a regression with a probability of up to about
    `LEVEL`.
    """
    runs = runs.with_columns(pl.lit("").alias(column) for column in (CATEGORY, TASK) if column not in runs)
    metrics = [name for name in runs.columns if name.startswith((SCORE, SYMPTOM)) or name in METRICS]
    with_values = [name for name in metrics if runs[name].null_count() < len(runs)]
    with_values.sort(key=lambda name: not name.startswith((SCORE, SYMPTOM, SYMPTOM_RATE)))
    gates = list(question.gates) or _default_gates(runs, with_values)
    runs = runs.with_columns(pl.lit(None, pl.Float64).alias(name) for name in gates if name not in runs)
    sides = [
        _side(runs, cohort, is_candidate)
        for cohort, is_candidate in ((question.baseline, False), (question.candidate, True))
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
        others = [name for name in with_values if name.startswith(SCORE) or runs[name].sum()]
        # A metric with one value in all runs cannot be called worse, so it needs no share of the level.
        tests = sum(runs[name].drop_nulls().n_unique() > 1 for name in set(gates))
        result.metrics = [
            _MetricTest(metric_named(name), question, tests, name in gates).run(strata.runs)
            for name in dict.fromkeys([*gates, *others])
        ]
        for metric in result.metrics:
            metric.unit = unit_of(metric.metric)
        result.candidate_failures = _candidate_failures(strata.runs, gates, question)
        result.also_differs = other_differences(runs, compared)
        result.warnings += [
            f"The {_SCORING_LABELS[other.name]} differs between the sides,"
            " so their scores may not be comparable."
            for other in result.also_differs
            if other.name in _SCORING_LABELS
        ]
    set_verdict(result, runs)
    return result


def _side(runs: pl.DataFrame, cohort: Mapping[str, str], candidate: bool) -> Side:
    own = runs.filter(pl.col(CANDIDATE) == candidate)
    scores = own.select(pl.col(f"^{SCORE}.*$").is_not_null())
    return Side(
        cohort=dict(cohort),
        runs=len(own),
        environment_failures=int(own[ENVIRONMENT_FAILURE].sum()),
        scored_runs=int(scores.to_numpy().any(axis=1).sum()),
    )


def _default_gates(runs: pl.DataFrame, with_values: Sequence[str]) -> list[str]:
    """Return the scores and the failure rate. Unless both sides have the same score, symptoms stand in.

    If a side cannot show symptoms either, failures alone decide, and the verdict says so.
    """
    gates = [name for name in with_values if name.startswith(SCORE) or name == FAILURE_RATE]
    shared = [
        name for name in with_values if runs[CANDIDATE].filter(runs[name].is_not_null()).n_unique() == 2
    ]
    stands_in = SYMPTOM_RATE in shared and not any(name.startswith(SCORE) for name in shared)
    return [SYMPTOM_RATE, *gates] if stands_in or not gates else gates


def _candidate_failures(runs: pl.DataFrame, gates: Sequence[str], question: Question) -> Estimate | None:
    """Compare the runs that failed unseen by the gating metrics. Return None unless the candidate has more.

    Those metrics describe only the runs that survived, and the cause of a time-out may be the candidate.
    """

    def is_set(name: str) -> pl.Expr:
        return pl.col(name).fill_null(0) == 1 if name in runs else pl.lit(False)

    # Every run that ends has a value for a symptom, but a failure need not be one.
    symptoms = SYMPTOM, SYMPTOM_RATE
    counted = [is_set(name) if name.startswith(symptoms) else pl.col(name).is_not_null() for name in gates]
    no_outcome = pl.col(FAILURE_RATE).is_null() if FAILURE_RATE in runs else pl.lit(True)
    unseen = (is_set(FAILURE_RATE) | (is_set(_INCOMPLETE_RATE) & no_outcome)) & ~pl.any_horizontal(counted)
    lost = pl.when(ENVIRONMENT_FAILURE).then(ENVIRONMENT_FAILURE_RATE not in gates).otherwise(unseen)
    runs = runs.with_columns(
        lost.cast(pl.Float64).alias(ENVIRONMENT_FAILURE_RATE), pl.lit("").alias(CATEGORY)
    )
    found = _MetricTest(metric_named(ENVIRONMENT_FAILURE_RATE), question, 1, False).run(runs).overall
    return found if found and found.direction is Direction.WORSE else None


class _MetricTest:
    """Tests one metric. The categories share up to half of its significance level, and the overall test
    gets the rest."""

    def __init__(self, metric: Metric, question: Question, gate_count: int, gating: bool) -> None:
        self._metric, self._gating, self._level = metric, gating, LEVEL / max(gate_count, 1)
        self._margin = question.margin if metric.bounded else math.log1p(question.margin)
        self._min_effect = min(metric.least_effect(question.settings), self._margin)
        self._limit = 1 if metric.bounded else 20  # the largest difference in badness that is shown

    def run(self, runs: pl.DataFrame) -> MetricComparison:
        name = self._metric.name
        runs = runs.select(
            CANDIDATE,
            CATEGORY,
            ENVIRONMENT_FAILURE,
            "stratum",
            "work",
            "cluster",
            value=to_badness(name, runs[name]),
            weight=pl.col(WEIGHT + name).fill_null(1) if WEIGHT + name in runs else pl.lit(1.0),
        )
        runs = runs.filter(pl.col("value").is_not_nan())
        # With environment failures included, use the coarser strata. If the node were part of the stratum,
        # a bad node that only one side used would be unmatched, and its failures would be left out.
        all_runs = runs.with_columns(stratum="work")
        runs = all_runs if name == ENVIRONMENT_FAILURE_RATE else runs.filter(~pl.col(ENVIRONMENT_FAILURE))
        groups = sorted(runs.partition_by(CATEGORY), key=lambda group: (-len(group), group[CATEGORY][0]))
        found = {group[CATEGORY][0]: self._difference(group) for group in groups[:_MAX_CATEGORIES]}
        by_category = {c: d for c, d in found.items() if c and d and min(d.rows) >= _MIN_CATEGORY_RUNS}
        level, levels = self._level, dict.fromkeys(by_category, self._level)
        if len(groups) > 1:
            for category, part in by_category.items():
                levels[category] *= min(min(part.rows) / _FULL_CATEGORY_RUNS, 1) / 2 / len(by_category)
            level -= sum(levels.values())
        whole = self._difference(runs)
        overall = self._estimate(whole, level) if whole else None
        categories = [
            CategoryEstimate(category=category, **self._estimate(part, levels[category]).model_dump())
            for category, part in sorted(by_category.items())
        ]
        with_failures = self._difference(all_runs) if len(all_runs) > len(runs) else None
        bound = whole.estimate + whole.half_width(LEVEL) if whole else math.inf
        unmatched = self._unmatched(runs) if whole else None
        hides_loss = unmatched is not None and unmatched.direction is Direction.WORSE
        verdict = GateVerdict.INCONCLUSIVE
        if any(each and each.direction is Direction.WORSE for each in (overall, *categories)):
            verdict = GateVerdict.REGRESSION
        elif bound < self._margin and not hides_loss:
            verdict = GateVerdict.PASS
        needs_runs = verdict is GateVerdict.INCONCLUSIVE and not hides_loss
        mean = pl.col("value").dot("weight") / pl.col("weight").sum()
        raw = dict(runs.group_by(CANDIDATE).agg(mean).iter_rows())
        return MetricComparison(
            metric=name,
            gates=self._gating,
            verdict=verdict,
            overall=overall,
            with_environment_failures=self._estimate(with_failures, level) if with_failures else None,
            raw_baseline=self._metric.natural(raw[False]) if False in raw else None,
            raw_candidate=self._metric.natural(raw[True]) if True in raw else None,
            categories=categories,
            runs_needed=self._runs_needed(whole) if needs_runs else None,
            possible_loss=self._metric.effect(max(bound, 0)) if bound < self._limit else None,
            unmatched=unmatched,
        )

    def _unmatched(self, runs: pl.DataFrame) -> Estimate | None:
        """Compare the candidate's runs that have no similar baseline run with all the baseline's runs.

        The candidate may be what sets them apart, for example by sending them to another model.
        """
        apart = runs.filter(~pl.col(CANDIDATE) | pl.col(CANDIDATE).all().over("stratum"))
        found = self._difference(apart.with_columns(stratum=0))
        if found is None:
            return None
        estimate = self._estimate(found, self._level)
        left_out, in_all = (float(each.filter(CANDIDATE)["weight"].sum()) for each in (apart, runs))
        if left_out / in_all * found.estimate < self._min_effect:
            estimate.direction = Direction.UNCLEAR
        return estimate

    def _difference(self, runs: pl.DataFrame) -> Difference | None:
        if runs.is_empty():
            return None
        values, second, strata, clusters, weights = (
            runs[c].to_numpy() for c in ("value", CANDIDATE, "stratum", "cluster", "weight")
        )
        return difference(values, second, strata, clusters, self._metric.bounded, weights)

    def _estimate(self, found: Difference, level: float) -> Estimate:
        """Convert a difference to the metric's own units, and decide whether it is significant at `level`."""
        metric, p_value, half_width = self._metric, found.p_value_of_rise(), found.half_width(0.025)
        direction = Direction.UNCLEAR
        if min(p_value, 1 - p_value) <= level and abs(found.estimate) >= self._min_effect:
            direction = Direction.WORSE if found.estimate > 0 else Direction.BETTER
        change = -found.estimate if metric.scale is Scale.SCORE else found.estimate
        limit = self._limit
        ends = [metric.effect(float(np.clip(change + side * half_width, -limit, limit))) for side in (-1, 1)]
        return Estimate(
            baseline=metric.natural(found.first),
            candidate=metric.natural(found.second),
            difference=metric.effect(change),
            low=ends[0] if math.isfinite(half_width) else None,
            high=ends[1] if math.isfinite(half_width) else None,
            baseline_runs=found.rows[0],
            candidate_runs=found.rows[1],
            p_value=p_value,
            direction=direction,
        )

    def _runs_needed(self, found: Difference | None) -> int:
        """Estimate the runs that each side needs, given that the error shrinks with the square root of the
        runs.

        The variance of very few runs is unreliable, so then the worst case is used.
        """
        if found is None or min(found.rows) < 20:
            return worst_case_runs(self._margin)
        runs_per_side = 2 / (1 / found.rows[0] + 1 / found.rows[1])
        return math.ceil(
            max(runs_per_side * (ERRORS_IN_MARGIN * found.error / self._margin) ** 2, 1.5 * min(found.rows))
        )
