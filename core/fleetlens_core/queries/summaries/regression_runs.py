"""The runs of one regression, from which the incidents job works out whether it has a cause of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from fleetlens_core.queries.summaries.cohort_runs import EXCLUDED
from fleetlens_core.queries.summaries.cohorts import Selection, in_cohort
from fleetlens_core.store import Store


def newest(
    store: Store,
    selection: Selection,
    metric: str,
    metric_values: Mapping[str, str],
    *,
    ended_by: int,
    cohorts: Sequence[Mapping[str, str]],
    limit: int,
) -> pl.DataFrame:
    """Return the newest runs that have a value, newest first. `metric` is an expression as in `cohorts`.

    The columns are `trace_id`, `started_at`, `value`, and `in0`, `in1`, ... for each of `cohorts`.
    """
    values: dict[str, Any] = {**metric_values, "ended_by": ended_by}
    inside = (f", toBool({in_cohort(each, f'in{n}', values)}) AS in{n}" for n, each in enumerate(cohorts))
    return store.frame(
        f"SELECT trace_id, started_at, {metric} AS value{''.join(inside)} FROM runs"
        f" WHERE {selection.condition(values)} AND ended_at <= {{ended_by:Int64}}"
        f" AND isFinite(value) AND NOT ({EXCLUDED})"
        f" ORDER BY started_at DESC, cityHash64(trace_id) LIMIT {limit:d}",
        values,
    )
