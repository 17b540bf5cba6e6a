"""Learns how an agent's runs end after they are forecast to fill their context window.

The context detector uses this to avoid warnings about an agent that routinely compacts or finishes in time.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum

import msgspec
import polars as pl

from fleetlens_analytics.baselines.learner import Learner
from fleetlens_core.queries.learned import learn, learned_in_topic
from fleetlens_core.queries.summaries.baselines import RecentRuns, context_endings

OVERFLOW_HISTORY = "context_habits"
"""The topic under which each agent's `OverflowHistory` is learned."""

_RUNS_TO_TRUST_COMPACTION = 3
# An agent starts with this many imagined runs of each ending, so that a few lucky runs change little.
_PRIOR_RUNS = 5
_TOLERATED_FAILURES = 0.1
# An agent checks its compaction trigger once per call, so the share at which it compacts varies a little.
_TRIGGER_SLACK = 0.05
_MAX_PAST_RUNS = 50
_MAX_AGENTS = 50_000


class Ending(StrEnum):
    FINISHED = "finished"
    COMPACTED = "compacted"
    FILLED = "filled"
    """The provider refused a call, or the run stopped with room for at most one more call."""


class PastRun(msgspec.Struct, array_like=True):
    run: int
    """A checksum of the trace id, so that a run counts once however often it is revised."""
    ended_at: int
    share: float
    """The run's largest prompt, as a share of the model's limit."""
    ending: Ending


class OverflowHistory(msgspec.Struct):
    """An agent's latest runs that were forecast to fill their context window."""

    precedents: list[PastRun] = []

    def adding(self, runs: Iterable[PastRun]) -> "OverflowHistory":
        by_id = {past.run: past for past in (*self.precedents, *runs)}
        return OverflowHistory(sorted(by_id.values(), key=lambda past: past.ended_at)[-_MAX_PAST_RUNS:])

    def before(self, instant: int) -> "OverflowHistory":
        """Keep only the runs that had ended by then, so that later runs cannot change an earlier verdict."""
        return OverflowHistory([past for past in self.precedents if past.ended_at < instant])

    def compacts_at(self) -> float | None:
        """Return the highest share at which the agent has compacted, if it compacts routinely."""
        shares = [past.share for past in self.precedents if past.ending is Ending.COMPACTED]
        filled = sum(past.ending is Ending.FILLED for past in self.precedents)
        routine = len(shares) >= _RUNS_TO_TRUST_COMPACTION
        return max(shares) if routine and filled <= _TOLERATED_FAILURES * (len(shares) + filled) else None

    def discount(self, share: float) -> float:
        """Return the odds that a run which got at least this full went on to overflow, up to 1.

        The odds at the default warning level are about 1, so this is the factor that corrects the forecast.
        """
        endings = [past.ending for past in self.precedents if past.share >= share - _TRIGGER_SLACK]
        filled, finished = endings.count(Ending.FILLED), endings.count(Ending.FINISHED)
        return min(1.0, (filled + _PRIOR_RUNS) / (finished + _PRIOR_RUNS))


def compaction_still_expected(share: float, compacts_at: float | None) -> bool:
    """Return True if a thread has not yet passed the share at which its agent compacts."""
    return compacts_at is not None and share <= compacts_at + _TRIGGER_SLACK


def _with_ending(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.select("batch_id", "context_ending").filter(pl.col("context_ending") != "")


class Overflows(Learner):
    name = "overflows"
    selection = staticmethod(_with_ending)

    def learn(self, recent: RecentRuns) -> int:
        if recent.selected.is_empty():
            return 0
        new: dict[str, list[PastRun]] = defaultdict(list)
        for run in context_endings(self.store, recent):
            # A trace that continues a session may have compacted from a share that an earlier trace reached.
            share = max(run.peak_share, run.compacted_from)
            past = PastRun(zlib.crc32(run.trace_id.encode()), run.ended_at, share, Ending(run.ending))
            # An open run is filed under its service until its agent is known, and it may alert in that time.
            for name in {run.agent, run.service}:
                new[name].append(past)
        if new:
            known = learned_in_topic(self.store, OVERFLOW_HISTORY, OverflowHistory, _MAX_AGENTS)
            updated = {name: known.get(name, OverflowHistory()).adding(runs) for name, runs in new.items()}
            learn(self.store, OVERFLOW_HISTORY, updated)
        return 0
