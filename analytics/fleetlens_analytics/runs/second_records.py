"""Finds a coding agent's traces that only repeat another trace of the same session.

If an agent's log events name no trace, they get a trace of their own. Its spans then record the same work.
"""

import polars as pl

from fleetlens_core.clock import MINUTE
from fleetlens_core.conventions.registry import CODING_AGENTS

REMEMBERED = 10 * MINUTE  # events and spans are exported within seconds of each other
_SESSION = ("session_id", "coding_agent")
_MAX_ROWS = 100_000
_EVENTS_KNOW_MORE = [name for name, agent in CODING_AGENTS.items() if agent.events_know_more]


class SecondRecords:
    """Holds the recent rows of `coding_agent_traces`."""

    def __init__(self) -> None:
        self._recent: pl.DataFrame | None = None

    def remember(self, new: pl.DataFrame, now: int) -> None:
        if not new.height:
            return
        is_better = pl.col("from_events").cast(pl.Boolean) == pl.col("coding_agent").is_in(_EVENTS_KNOW_MORE)
        new = new.with_columns(is_better=is_better, seen_at=now)
        recent = new if self._recent is None else pl.concat([self._recent, new], rechunk=True)
        self._recent = recent.filter(pl.col("seen_at") >= now - REMEMBERED).tail(_MAX_ROWS)

    def find(self, new: pl.DataFrame, now: int) -> dict[str, str]:
        """Return the traces that overlap a better record of their session, each with that record."""
        self.remember(new, now)
        if not new.height or (recent := self._recent) is None:
            return {}
        traces = (
            recent.join(new, on="session_id", how="semi")
            .group_by(*_SESSION, "trace_id", "is_better")
            .agg(pl.min("first"), pl.max("last"))
        )
        better = (
            traces.filter("is_better")
            .sort("first")
            .select(
                *_SESSION, original="trace_id", since="first", until=pl.col("last").cum_max().over(_SESSION)
            )
        )
        repeated = (
            traces.filter(~pl.col("is_better"))
            .sort("last")
            .join_asof(better, left_on="last", right_on="since", by=_SESSION, check_sortedness=False)
            .filter(pl.col("first") <= pl.col("until"))
        )
        self._recent = recent.join(repeated, on="trace_id", how="anti")
        return dict(repeated.select("trace_id", "original").iter_rows())
