"""The closed runs from which judges draw, and what the steering needs to know after a restart.

The frames have `trace_id`, `first_closed`, and the list columns `dimension_names` and `dimension_values`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.score import JUDGE_CHANCE
from fleetlens_core.queries.common import IN_BATCHES, SLOW_QUERY
from fleetlens_core.queries.summaries import CLOSED_RUN, SINCE_HOUR
from fleetlens_core.queries.summaries.cohort_runs import map_as_lists
from fleetlens_core.queries.summaries.cohorts import Selection, in_cohort
from fleetlens_core.store import Store

_COLUMNS = f"trace_id, first_closed, {map_as_lists('dimension')}"
_MAX_SUSPECTS = 25
_REMEMBERED = 3 * DAY


def closed_in_batches(store: Store, batch_ids: Sequence[str], closed_after: int) -> pl.DataFrame:
    """Return each run in these batches that first closed after a time, once."""
    return store.frame(
        f"SELECT {_COLUMNS} FROM summaries WHERE {IN_BATCHES} AND {CLOSED_RUN}"
        " AND first_closed > {after:Int64} ORDER BY trace_id, version DESC LIMIT 1 BY trace_id",
        {"ids": list(batch_ids), "after": closed_after},
    )


def in_task_order(
    store: Store, selection: Selection, cohort: Mapping[str, str], other: Mapping[str, str] | None, limit: int
) -> tuple[pl.DataFrame, int]:
    """Return up to `limit` runs that are in `cohort` and not in `other`, and the number of all such runs.

    The order is random, but tasks have the same order in every cohort, so that two samples share their tasks.
    Each task's first run comes before any task's second.
    """
    values: dict[str, Any] = {}
    where = f"{selection.condition(values)} AND {in_cohort(cohort, 'a', values)}"
    if other is not None:
        where += f" AND NOT {in_cohort(other, 'b', values)}"
    total = store.scalar(f"SELECT count() FROM runs WHERE {where}", values)
    task = "halfMD5(if(labels['task_id'] = '', trace_id, labels['task_id']))"
    # Dividing by the task's size gives every run the same chance, however often its task was run.
    position = (
        f"(row_number() OVER (PARTITION BY {task} ORDER BY halfMD5(trace_id)) - 1 + {task} / exp2(64))"
        f" / count() OVER (PARTITION BY {task})"
    )
    sql = f"SELECT {_COLUMNS} FROM runs WHERE {where} ORDER BY {position}, trace_id LIMIT {limit:d}"
    return store.frame(sql, values), int(total)


class SeenValue(NamedTuple):
    agent: str
    dimension: str
    value: str
    first_at: int
    last_at: int
    judged: int


def seen_values(store: Store, judge: str, dimensions: Sequence[str], now: int, limit: int) -> list[SeenValue]:
    """Return each agent's values of these dimensions in the last days, the most recently used first."""
    rows = store.rows(
        "SELECT agent, dimension, dimensions[dimension] AS value, min(first_closed),"
        " max(first_closed) AS last, uniqIf(trace_id, mapContains(measures, {chance:String}))"
        " FROM summaries ARRAY JOIN {names:Array(String)} AS dimension"
        f" WHERE {SINCE_HOUR} AND {CLOSED_RUN} AND value != ''"
        f" GROUP BY agent, dimension, value ORDER BY last DESC LIMIT {limit:d}",
        {
            "hour": max(now - _REMEMBERED, 0) // HOUR,
            "names": list(dimensions),
            "chance": JUDGE_CHANCE + judge,
        },
        SLOW_QUERY,
    )
    return [SeenValue(*row) for row in rows]


def suspect_cohorts(store: Store) -> list[dict[str, str]]:
    """Return the cohorts of the newest active findings, of any kind that is about the agent's own work."""
    rows = store.rows(
        "SELECT cohort FROM findings FINAL WHERE trace_id = '' AND status = 'active' AND notEmpty(cohort)"
        f" AND kind != {{fault:String}} ORDER BY detected_at DESC LIMIT {_MAX_SUSPECTS}",
        {"fault": Kind.ENVIRONMENT_FAULT.value},
    )
    return [dict(cohort) for (cohort,) in rows]
