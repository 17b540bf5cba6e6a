"""Reads the runs of both sides of a comparison from the store, and passes them to the gate."""

from collections.abc import Iterable, Mapping
from functools import partial

import polars as pl

from fleetlens_analytics.cohorts.compare.gate import ENVIRONMENT_FAILURE, Question, compare
from fleetlens_analytics.cohorts.compare.report import Comparison
from fleetlens_analytics.cohorts.compare.strata import CANDIDATE, LABEL
from fleetlens_analytics.cohorts.frames import DIMENSION, map_columns, metric_columns, score_columns
from fleetlens_analytics.cohorts.judged import of_shared_graders, weight_columns
from fleetlens_analytics.cohorts.metrics import SYMPTOM, configured_metrics, metric_named
from fleetlens_analytics.cohorts.score_units import score_unit
from fleetlens_analytics.cohorts.selection import check_dimensions
from fleetlens_core.clock import END_OF_TIME
from fleetlens_core.errors import FleetlensError
from fleetlens_core.queries.summaries import cohort_runs
from fleetlens_core.queries.summaries.cohorts import Selection
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, Values

MAX_RUNS_PER_SIDE = 50_000
"""With this many runs, the standard error of a difference is under half a percentage point."""

_SUGGESTED_VALUES = 8


def check_question(question: Question, where: Mapping[str, str], settings: Settings) -> None:
    """Raise FleetlensError if a dimension or metric is unknown, or if the two sides are the same."""
    check_dimensions([*question.baseline, *question.candidate, *where], settings)
    check_gates(question.gates, settings)
    if question.baseline == question.candidate:
        raise FleetlensError("The baseline and the candidate are the same cohort.")


def check_gates(gates: Iterable[str], settings: Settings) -> None:
    for name in gates:
        metric_named(name)
        if name.startswith(SYMPTOM) and name not in configured_metrics(settings):
            names = ", ".join(settings.symptoms.names) or "none"
            raise FleetlensError(f"{name[:80]!r} is not a symptom that is switched on. Those are: {names}.")


def compare_stored(
    store: Store,
    settings: Settings,
    question: Question,
    *,
    where: Mapping[str, str],
    since: int = 0,
    until: int = END_OF_TIME,
    limits: Values = None,
    max_runs: int = MAX_RUNS_PER_SIDE,
) -> Comparison:
    """Compare the closed runs that match `where` and started between `since` and `until`."""
    check_question(question, where, settings)
    selection = Selection(since, until, where)
    runs = cohort_runs.of_two_cohorts(
        store,
        selection,
        question.baseline,
        question.candidate,
        {name: metric.sql for name, metric in configured_metrics(settings).items()},
        max_runs=max_runs,
        limits=limits,
    )
    rows, warnings = of_shared_graders(runs.rows, CANDIDATE)
    if runs.on_both_sides:
        warnings.append(f"{runs.on_both_sides:,} runs match both sides and are left out.")
    if runs.model_changed:
        warnings.append(f"{runs.model_changed:,} runs changed model part way through and are left out.")
    if max(runs.sizes) > max_runs:
        warnings.append(f"A side has more than {max_runs:,} runs, so about that many were drawn at random.")
    for size, cohort in zip(runs.sizes, (question.baseline, question.candidate), strict=True):
        if not size:
            warnings += [_suggest_values(store, selection, dimension, limits) for dimension in cohort]
    return compare(
        _to_frame(rows), question, list(dict.fromkeys(warnings)), partial(score_unit, settings=settings)
    )


def _suggest_values(store: Store, selection: Selection, dimension: str, limits: Values) -> str:
    """Return a hint for a side that matched no runs."""
    values = cohort_runs.common_values(store, selection, dimension, _SUGGESTED_VALUES, limits)
    if not values:
        return f"No closed run has a value for {dimension}."
    return f"The commonest values of {dimension} are {', '.join(values)}."


def _to_frame(rows: pl.DataFrame) -> pl.DataFrame:
    if rows.is_empty():
        return pl.DataFrame(schema={CANDIDATE: pl.Boolean, ENVIRONMENT_FAILURE: pl.Boolean})
    texts = *map_columns(rows, "dimension", DIMENSION), *map_columns(rows, "label", LABEL)
    return rows.select(
        "trace_id",
        "session_id",
        CANDIDATE,
        ENVIRONMENT_FAILURE,
        *(column.fill_null("") for column in texts),
        *score_columns(rows),
        *weight_columns(rows),
        *metric_columns(rows),
    )
