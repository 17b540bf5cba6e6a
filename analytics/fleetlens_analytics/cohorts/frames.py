"""The data frame of runs that the scan and comparisons take, and rules that both apply to it.

The frame has one row for each run, and these columns. Null means unknown.

- `trace_id`, `session_id`, `started_at` and `ended_at`.
- `dimension:<name>` for each dimension.
- One column for each metric, named after the metric and in its own units.
- `known:<metric>` for each score: when the score was given, which may be long after the run ended.
- `weight:<metric>` for each judge's score: how many runs the judged run stands for (see `judged.py`).
"""

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.metrics import SCORE, Scale, metric_named
from fleetlens_analytics.statistics import Floats
from fleetlens_core.queries.summaries.cohort_runs import METRIC

DIMENSION = "dimension:"
KNOWN = "known:"
WEIGHT = "weight:"

MAX_SCANNED_SCORES = 24

_MAX_SESSION_SHARE = 0.05
_MAX_SESSION_RUNS = 500


def metric_columns(rows: pl.DataFrame) -> list[pl.Series]:
    """Return a column for each metric, except the scores, in the result of a `cohort_runs` query."""
    return [rows[name].alias(name.removeprefix(METRIC)) for name in rows.columns if name.startswith(METRIC)]


def score_columns(rows: pl.DataFrame) -> list[pl.Series]:
    """Return a column for each of the most common scores in the result of a `cohort_runs` query."""
    return map_columns(rows, "score", SCORE, max_keys=4 * MAX_SCANNED_SCORES)


def map_columns(rows: pl.DataFrame, stem: str, prefix: str, max_keys: int | None = None) -> list[pl.Series]:
    """Turn the list columns `<stem>_names` and `<stem>_values` into one column for each name.

    The new columns are called `<prefix><name>`. With `max_keys`, only the most common names get a column.
    """
    entries = rows.select(pl.int_range(pl.len()).alias("row"), name=f"{stem}_names", value=f"{stem}_values")
    entries = entries.explode("name", "value").drop_nulls("name")
    groups = sorted(entries.partition_by("name"), key=lambda group: (-len(group), group["name"][0]))
    nulls = pl.repeat(None, len(rows), dtype=entries["value"].dtype, eager=True)
    return [
        nulls.clone().scatter(group["row"], group["value"]).alias(prefix + group["name"][0])
        for group in groups[:max_keys]
    ]


def to_badness(metric_name: str, column: pl.Series) -> Floats:
    """Convert a metric's values to their badness, which the statistical tests use. Higher is always worse.

    A rate stays as it is, a score becomes 1 - score, and an amount such as cost becomes its logarithm.
    Unknown values become NaN.
    """
    values: Floats = column.cast(pl.Float64).to_numpy()
    scale = metric_named(metric_name).scale
    if scale is Scale.AMOUNT:
        return np.log(np.where(np.isfinite(values) & (values > 0), values, np.nan))
    return np.clip(1 - values if scale is Scale.SCORE else values, 0, 1)


def max_session_runs(total_runs: int) -> float:
    """Return how many runs can share a session id and still count as one conversation.

    An id on more runs than this is probably a constant, so its runs are treated as independent.
    """
    return max(_MAX_SESSION_SHARE * total_runs, _MAX_SESSION_RUNS)
