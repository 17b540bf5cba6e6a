"""Learns models' context limits from the limits that providers state in their errors."""

import zlib

import msgspec
import polars as pl

from fleetlens_analytics.baselines.learner import Learner
from fleetlens_core.queries.learned import learn, learned_in_topic
from fleetlens_core.queries.summaries.baselines import RecentRuns
from fleetlens_core.store import Store

LIMITS = "context_limits"
"""The topic under which each model's `StatedLimit` is learned."""

_MAX_REPORTS = 9
_MAX_MODELS = 50_000


class StatedLimit(msgspec.Struct, kw_only=True):
    """What providers' recent errors say about a model's limit."""

    reports: dict[int, int] = {}
    """The limit that each run's error stated, by a checksum of its trace id, oldest first."""
    accepted: int = 0
    """The largest prompt that the model is known to have accepted. It disproves any smaller limit."""

    def agreed(self) -> tuple[int, int]:
        """Return the credible limit that was stated most often, and how often. The larger wins a tie."""
        credible = [limit for limit in self.reports.values() if limit >= self.accepted]
        runs, limit = max(((credible.count(limit), limit) for limit in credible), default=(0, 0))
        return limit, runs


def _largest_and_refused(rows: pl.DataFrame) -> pl.DataFrame:
    """Return each batch's largest prompt for each model, and the threads whose error stated a limit."""
    threads = rows.lazy().filter("is_run").select("batch_id", "started_at", "trace_id", "version", "threads")
    threads = threads.explode("threads").unnest("threads").filter(pl.col("model") != "")
    is_largest = pl.int_range(pl.len()) == pl.col("peak_tokens").arg_max()
    return threads.filter(is_largest.over("batch_id", "model") | (pl.col("stated_limit") > 0)).collect()


def _prompts_by_model(threads: pl.DataFrame) -> list[tuple[str, int, list[str], list[int]]]:
    """Return each model's largest prompt, and the trace ids and limits of its errors, oldest run first."""
    threads = threads.sort("started_at", "trace_id", "version", "stated_limit")
    refused = pl.col("trace_id", "stated_limit").filter(pl.col("stated_limit") > 0)
    return threads.group_by("model").agg(pl.max("peak_tokens"), refused).rows()


class ModelLimits(Learner):
    """Saves a model's limit only when an error states one, or when a larger prompt disproves one."""

    name = "model_limits"
    selection = staticmethod(_largest_and_refused)

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._saved: dict[str, StatedLimit] | None = None
        self._largest_prompts: dict[str, int] = {}
        """The model that was used longest ago comes first."""

    def learn(self, recent: RecentRuns) -> int:
        if self._saved is None:
            self._saved = learned_in_topic(self.store, LIMITS, StatedLimit, _MAX_MODELS)
        changed = {}
        for model, prompt, trace_ids, limits in _prompts_by_model(recent.selected):
            errors = zip(trace_ids, limits, strict=True)
            largest = self._largest_prompts[model] = max(self._largest_prompts.pop(model, 0), prompt)
            known = self._saved.get(model) or StatedLimit()
            reports = known.reports | {zlib.crc32(trace_id.encode()): limit for trace_id, limit in errors}
            disproved = any(known.accepted <= limit < largest for limit in reports.values())
            if reports != known.reports or disproved:
                latest = dict(list(reports.items())[-_MAX_REPORTS:])
                changed[model] = StatedLimit(reports=latest, accepted=max(known.accepted, largest))
        learn(self.store, LIMITS, changed)
        self._saved |= changed
        for cache in (self._saved, self._largest_prompts):
            while len(cache) > _MAX_MODELS:
                del cache[next(iter(cache))]
        return 0
