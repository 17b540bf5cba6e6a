"""The runs of a comparison's two sides, read from the store."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from fleetlens_analytics.cohorts.compare.gate import ENVIRONMENT_FAILURE, Question, compare
from fleetlens_analytics.cohorts.compare.report import Comparison
from fleetlens_analytics.cohorts.compare.strata import CANDIDATE, LABEL
from fleetlens_analytics.cohorts.history import DIMENSION, MOST_SCORES
from fleetlens_analytics.cohorts.metrics import (
    ENVIRONMENT_FAILED,
    METRICS,
    MODEL_CHANGED,
    SCORE,
    metric_named,
)
from fleetlens_analytics.cohorts.observations import spread
from fleetlens_analytics.cohorts.selection import LATEST, check_dimensions, closed_between, matching
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, Values

_MOST_RUNS = 50_000  # on a side; the error of a difference is then under half a point
_SHARES = 1 << 20
_SUGGESTED_VALUES = 8


def check_question(question: Question, where: Mapping[str, str], settings: Settings) -> None:
    check_dimensions([*question.baseline, *question.candidate, *where], settings)
    for name in question.gates:
        metric_named(name)
    if question.baseline == question.candidate:
        raise FleetlensError("The baseline and the candidate are the same cohort.")


def compare_stored(
    store: Store,
    settings: Settings,
    question: Question,
    *,
    where: Mapping[str, str],
    since: int = 0,
    until: int = LATEST,
    limits: Values = None,
) -> Comparison:
    check_question(question, where, settings)
    values: dict[str, Any] = {}
    scope = f"{closed_between(since, until, values)} AND {matching(where, 'where', values)}"
    first, second = matching(question.baseline, "a", values), matching(question.candidate, "b", values)
    usable = f"{first} != {second} AND NOT {MODEL_CHANGED}"
    [(*sizes, both, swapped)] = store.rows(
        f"SELECT countIf({usable} AND {first}), countIf({usable} AND {second}),"
        f" countIf({first} AND {second}), countIf({first} != {second} AND {MODEL_CHANGED})"
        f" FROM runs WHERE {scope}",
        values,
        limits,
    )
    warnings = [f"{both:,} runs match both sides and are left out."] * bool(both)
    warnings += [f"{swapped:,} runs whose model changed half way are credited to neither side."] * bool(
        swapped
    )
    if max(sizes) > _MOST_RUNS:
        warnings.append(f"A side has more than {_MOST_RUNS:,} runs, so about that many were drawn at random.")
    for size, cohort in zip(sizes, (question.baseline, question.candidate), strict=True):
        if not size:
            warnings += [_values_seen(store, name, scope, values, limits) for name in cohort]
    values["shares"] = [_SHARES * _MOST_RUNS // max(size, _MOST_RUNS) for size in sizes]
    # Both sides draw by one hash of the task, so that pairs stay together, unless tasks are too few.
    unit = "if(labels['task_id'] = '', trace_id, concat(labels['task_id'], if({few:Bool}, trace_id, '')))"
    values["few"] = max(sizes) > _MOST_RUNS and _few_tasks(store, f"{scope} AND {usable}", values, limits)
    rows = store.frame(
        f"""SELECT trace_id, session_id, toBool({second}) AS {CANDIDATE},
            toBool({ENVIRONMENT_FAILED}) AS {ENVIRONMENT_FAILURE},
            {", ".join(_entries(stem, f"{stem}s") for stem in ("dimension", "label"))},
            CAST(mapKeys(scores), 'Array(String)') AS score_names, mapValues(scores) AS score_values,
            {", ".join(f"toFloat64({metric.sql}) AS `metric:{name}`" for name, metric in METRICS.items())}
        FROM runs WHERE {scope} AND {usable}
            AND halfMD5({unit}) % {_SHARES} < {{shares:Array(UInt32)}}[1 + {second}]
        LIMIT {4 * _MOST_RUNS}""",
        values,
        limits,
    )
    return compare(_as_frame(rows), question, list(dict.fromkeys(warnings)))


def _entries(stem: str, column: str) -> str:
    return (
        f"CAST(mapKeys({column}), 'Array(String)') AS {stem}_names,"
        f" CAST(mapValues({column}), 'Array(String)') AS {stem}_values"
    )


def _few_tasks(store: Store, condition: str, values: Values, limits: Values) -> bool:
    tasks = store.scalar(f"SELECT uniq(labels['task_id']) FROM runs WHERE {condition}", values, limits)
    return bool(tasks < _MOST_RUNS // 5)


def _values_seen(store: Store, name: str, scope: str, values: dict[str, Any], limits: Values) -> str:
    seen = store.rows(
        f"SELECT dimensions[{{name:String}}] AS value FROM runs WHERE {scope} AND value != ''"
        f" GROUP BY value ORDER BY count() DESC, value LIMIT {_SUGGESTED_VALUES}",
        {**values, "name": name},
        limits,
    )
    if not seen:
        return f"No closed run has a value for {name}."
    return f"The commonest values of {name} are {', '.join(value for (value,) in seen)}."


def _as_frame(rows: pl.DataFrame) -> pl.DataFrame:
    if rows.is_empty():
        return pl.DataFrame(schema={CANDIDATE: pl.Boolean, ENVIRONMENT_FAILURE: pl.Boolean})
    texts = *spread(rows, "dimension", DIMENSION, None), *spread(rows, "label", LABEL, None)
    return rows.select(
        "trace_id",
        "session_id",
        CANDIDATE,
        ENVIRONMENT_FAILURE,
        *(column.fill_null("") for column in texts),
        *spread(rows, "score", SCORE, 4 * MOST_SCORES),
        *(pl.col(f"metric:{name}").alias(name) for name in METRICS),
    )
