"""What the scan does differently for `prompt_variant`, the one dimension that Fleetlens works out itself."""

from collections.abc import Mapping

import polars as pl

from fleetlens_analytics.cohorts.scan.cohort_index import distinct_rows
from fleetlens_analytics.cohorts.scan.history import ABSENT, AGENT
from fleetlens_analytics.statistics import Ints
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.prompt import PROMPT_VARIANT

ROLES = "prompt roles"
"""A dimension that only the scan has: which of the agent's prompts ran. No finding names it.

If a critic runs only on hard tasks, so does its new version. Those runs must be compared with earlier runs
that had the critic too.
"""
UNANSWERED = "prompts unanswered"
"""The column that is 1 for a run whose prompts the variants job has not seen yet."""

_MAX_WAIT = 2 * MINUTE
_MAX_WAITING_RUNS = 100_000


class WaitingRuns:
    """Holds closed runs back until the variants job has seen their prompts, for two minutes at most.

    The job normally answers before a run closes. In a backfill it does not, and the scan would blame the
    whole agent before it knew the variants. Later runs wait too, so that the runs stay in order of time.
    Each run's two minutes begin when the scan first reads it.
    """

    def __init__(self) -> None:
        self._runs = pl.DataFrame()

    @property
    def durable_until(self) -> int | None:
        """A time just before the oldest waiting run was stored, or None if no run waits."""
        return None if self._runs.is_empty() else self._runs.select(pl.min("inserted_at")).item() - 1

    def pass_on(self, new: pl.DataFrame | None, now: int) -> pl.DataFrame:
        """Add a frame of runs, which may be revisions of waiting runs. Return those that need not wait."""
        runs = self._runs
        if new is not None:
            runs = pl.concat([runs, new.with_columns(waiting_since=pl.lit(now))], how="diagonal_relaxed")
            runs = runs.with_columns(pl.min("waiting_since", "inserted_at").over("trace_id"))
            runs = runs.unique("trace_id", keep="last", maintain_order=True)
        if runs.is_empty():
            return runs
        may_wait = pl.col("waiting_since") > now - _MAX_WAIT
        due = runs.filter(pl.col(UNANSWERED) == 1, may_wait)
        self._runs = pl.DataFrame()
        if not due.is_empty() and len(runs) <= _MAX_WAITING_RUNS:
            waits = may_wait & (pl.col("ended_at") >= due["ended_at"].min())
            self._runs, runs = runs.filter(waits), runs.filter(~waits)
        return runs.drop(UNANSWERED, "waiting_since", "inserted_at")


def count_releases(distinct_values: Mapping[str, int]) -> int:
    """Count the releases, given the number of values of each release dimension.

    A variant that came with a tag is not a second release.
    """
    changes = {name: values - 1 for name, values in distinct_values.items()}
    variants = changes.pop(PROMPT_VARIANT, 0)
    return max(sum(changes.values()), variants)


def adds_nothing(codes: Ints, column: int, tags: list[int]) -> bool:
    """Return True if each agent has one variant, or if one of the user's tags splits the runs as they do."""
    distinct = distinct_rows(codes[:, [AGENT, column, *tags]])[0]
    if not len(distinct := distinct[distinct[:, 1] != ABSENT]):
        return True

    def groups(*columns: int) -> int:
        return len(distinct_rows(distinct[:, [0, *columns]])[0])

    variants = groups(1)
    return variants == groups() or any(
        groups(tag) == groups(1, tag) == variants for tag in range(2, distinct.shape[1])
    )
