"""Closed runs as frames with one row for each run, for the cohort scan and for comparisons.

`metrics` maps each metric's name to its SQL expression, and the result has a column `metric:<name>` for
each. A map such as `dimensions` is returned as two list columns: `dimension_names` and `dimension_values`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.score import JUDGE_CHANCE, JUDGE_GRADER
from fleetlens_core.queries.common import IN_BATCHES
from fleetlens_core.queries.summaries import CLOSED_RUN, newest_hour
from fleetlens_core.queries.summaries.cohorts import Selection, in_cohort
from fleetlens_core.store import Store, Values

METRIC = "metric:"

ENVIRONMENT_FAILED = "measures['environment_failure'] = 1"
MODEL_CHANGED = "measures['model_changed'] = 1"
EXCLUDED = f"{ENVIRONMENT_FAILED} OR {MODEL_CHANGED}"
"""True for a run whose results say nothing about its cohort's quality."""

_RESTORED_DAYS = 30
# To take a random sample, each run is hashed to one of this many buckets and the lowest buckets are read.
_HASH_BUCKETS = 1 << 20
# Two lists that run parallel to `score_names`. They are NULL where no judge gave the score.
_JUDGE_COLUMNS = ", ".join(
    f"arrayMap(n -> if(mapContains(measures, '{key}' || n), to{kind}(measures['{key}' || n]), NULL),"
    f" score_names) AS {name}"
    for name, key, kind in (
        ("score_graders", JUDGE_GRADER, "UInt32"),
        ("score_chances", JUDGE_CHANCE, "Float64"),
    )
)
_IS_JUDGED = f"arrayExists(key -> startsWith(key, '{JUDGE_CHANCE}'), mapKeys(measures))"


def map_as_lists(stem: str) -> str:
    return (
        f"CAST(mapKeys({stem}s), 'Array(String)') AS {stem}_names,"
        f" CAST(mapValues({stem}s), 'Array(String)') AS {stem}_values"
    )


def _scan_columns(metrics: Mapping[str, str]) -> str:
    """A run that is `EXCLUDED` is returned without metrics or scores."""
    metric_columns = (
        f"toFloat64(if({EXCLUDED}, NULL, {sql})) AS `{METRIC}{name}`" for name, sql in metrics.items()
    )
    return f"""
        trace_id, session_id, version, started_at, ended_at, first_closed, last_seen, inserted_at,
        {map_as_lists("dimension")},
        CAST(if({EXCLUDED}, [], mapKeys(scores)), 'Array(String)') AS score_names,
        if({EXCLUDED}, [], mapValues(scores)) AS score_values, {_JUDGE_COLUMNS},
        arrayMax(JSONExtract(score_details, 'Array(Tuple(scored_at Int64))').1) AS scored_at,
        {", ".join(metric_columns)}
    """


def in_batches(store: Store, batch_ids: Sequence[str], metrics: Mapping[str, str]) -> pl.DataFrame:
    """Return the closed runs in these batches. A run may appear in several versions."""
    return store.frame(
        f"SELECT {_scan_columns(metrics)} FROM summaries WHERE {IN_BATCHES} AND {CLOSED_RUN}",
        {"ids": list(batch_ids)},
    )


def closed_before(store: Store, instant: int, max_runs: int, metrics: Mapping[str, str]) -> pl.DataFrame:
    """Return the runs that closed by `instant`, or a random sample of about `max_runs` of them.

    The runs are split into age bands, which get equal shares of `max_runs`. Whole sessions are sampled.
    Judged runs are few and were paid for, so the newest of them are returned as well.
    """
    newest = newest_hour(store)
    band = "roundDown(greatest(toInt64({newest:UInt32}) - hour, 0), [0, 2, 12, 72])"
    where = f"hour >= {{oldest:UInt32}} AND {CLOSED_RUN} AND first_closed <= {{instant:Int64}}"
    oldest = max(newest - _RESTORED_DAYS * DAY // HOUR, 0)
    values: dict[str, Any] = {"newest": newest, "oldest": oldest, "instant": instant}
    sizes = store.rows(
        f"SELECT {band} AS b, count() AS n FROM runs WHERE {where} GROUP BY b ORDER BY n", values
    )
    # The smallest band comes first, so that what it does not use goes to the larger bands.
    bands, shares, remaining = [-1], [0], max_runs
    for done, (age, size) in enumerate(sizes):
        quota = min(size, remaining // (len(sizes) - done))
        bands.append(age)
        shares.append(_HASH_BUCKETS * quota // size)
        remaining -= quota
    sampled = (
        f"halfMD5(if(session_id = '', trace_id, concat(session_id, toString(hour)))) % {_HASH_BUCKETS}"
        f" < {{shares:Array(UInt32)}}[indexOf({{bands:Array(Int64)}}, {band})]"
    )
    select = f"SELECT {_scan_columns(metrics)} FROM runs WHERE {where}"
    values |= {"bands": bands, "shares": shares}
    runs = store.frame(f"{select} AND {sampled} LIMIT {2 * max_runs:d}", values)
    if sum(size for _, size in sizes) <= max_runs:
        return runs
    newest_judged = f"{_IS_JUDGED} ORDER BY hour DESC LIMIT {max_runs // 5:d}"
    judged = store.frame(f"{select} AND NOT ({sampled}) AND {newest_judged}", values)
    return runs if judged.is_empty() else pl.concat([runs, judged])


class ComparedRuns(NamedTuple):
    rows: pl.DataFrame
    """Includes the boolean columns `candidate` and `environment_failure`."""
    sizes: list[int]
    """The number of usable runs of the baseline and of the candidate, before sampling."""
    on_both_sides: int
    model_changed: int
    """These two count the runs that were left out, by reason."""


def of_two_cohorts(
    store: Store,
    selection: Selection,
    baseline: Mapping[str, str],
    candidate: Mapping[str, str],
    metrics: Mapping[str, str],
    *,
    max_runs: int,
    limits: Values,
) -> ComparedRuns:
    """Return the runs of both sides of a comparison. A side with over `max_runs` runs is sampled."""
    values: dict[str, Any] = {}
    selected = selection.condition(values)
    first, second = in_cohort(baseline, "a", values), in_cohort(candidate, "b", values)
    usable = f"{first} != {second} AND NOT {MODEL_CHANGED}"
    [(*sizes, on_both_sides, model_changed)] = store.rows(
        f"SELECT countIf({usable} AND {first}), countIf({usable} AND {second}),"
        f" countIf({first} AND {second}), countIf({first} != {second} AND {MODEL_CHANGED})"
        f" FROM runs WHERE {selected}",
        values,
        limits,
    )
    # Sample by task, so that both sides keep the same tasks. If there are too few tasks, sample by run.
    few_tasks = False
    if max(sizes) > max_runs:
        count_tasks = f"SELECT uniq(labels['task_id']) FROM runs WHERE {selected} AND {usable}"
        few_tasks = store.scalar(count_tasks, values, limits) < max_runs // 5
    unit = "if(labels['task_id'] = '', trace_id, concat(labels['task_id'], if({few:Bool}, trace_id, '')))"
    shares = [_HASH_BUCKETS * max_runs // max(size, max_runs) for size in sizes]
    rows = store.frame(
        f"""SELECT trace_id, session_id, toBool({second}) AS candidate,
            toBool({ENVIRONMENT_FAILED}) AS environment_failure,
            {map_as_lists("dimension")}, {map_as_lists("label")},
            CAST(mapKeys(scores), 'Array(String)') AS score_names, mapValues(scores) AS score_values,
            {_JUDGE_COLUMNS},
            {", ".join(f"toFloat64({sql}) AS `{METRIC}{name}`" for name, sql in metrics.items())}
        FROM runs WHERE {selected} AND {usable}
            AND halfMD5({unit}) % {_HASH_BUCKETS} < {{shares:Array(UInt32)}}[1 + {second}]
        LIMIT {4 * max_runs}""",
        {**values, "shares": shares, "few": few_tasks},
        limits,
    )
    return ComparedRuns(rows, sizes, on_both_sides, model_changed)


def common_values(
    store: Store, selection: Selection, dimension: str, count: int, limits: Values
) -> list[str]:
    """Return the `count` most common values of a dimension among the selected runs."""
    values: dict[str, Any] = {"name": dimension}
    rows = store.rows(
        f"SELECT dimensions[{{name:String}}] AS value FROM runs WHERE {selection.condition(values)}"
        f" AND value != '' GROUP BY value ORDER BY count() DESC, value LIMIT {count:d}",
        values,
        limits,
    )
    return [value for (value,) in rows]
