"""Tests which parts of an agent's behaviour differ between a release and its control.

Method: for each feature, the cluster-robust test of `statistics/stratified.py`, converted to the sequential
evidence of `statistics/sequential.py`. The features share the error rate equally (Bonferroni).

Assumptions: sessions are independent, and the strata hold what else affects behaviour.

Guarantee: a release that changes nothing is reported with a chance of at most about `FALSE_ALARM_CHANCE`,
however often it is tested. This rests on a normal approximation, and `benchmarks/drift.py` measures it.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import polars as pl
import scipy

from fleetlens_analytics.cohorts.frames import max_session_runs
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_analytics.statistics.sequential import shift_evidence
from fleetlens_analytics.statistics.stratified import difference

FALSE_ALARM_CHANCE = 0.01
MIN_SESSIONS = 30
"""On each side. With fewer, the normal approximation is poor."""

# The smallest changes that a person would notice in the traces. An amount must pass both of its limits.
_MIN_RATIO = 1.25
_MIN_CALLS, _MIN_CHARS, _MIN_TOKENS = 0.3, 20, 5
_MIN_TOOL_SHARE, _MIN_FINISH_SHARE = 0.1, 0.05
_MAX_TOOLS, _MAX_FINISH_REASONS = 20, 5
_CAP_QUANTILE = 0.99  # so that one runaway run cannot move a mean


@dataclass(frozen=True)
class _Feature:
    name: str
    subject: str
    """Of the features with one subject, only the first that moved is reported."""
    values: Floats
    min_change: float
    is_share: bool = False


@dataclass(frozen=True)
class Move:
    what: str
    before: float
    after: float
    is_share: bool
    runs: int
    control_runs: int

    def __str__(self) -> str:
        before, after = (
            f"{each:.0%}" if self.is_share else f"{each:,.{int(each < 100)}f}"
            for each in (self.before, self.after)
        )
        return f"{self.what} {'rose' if self.after > self.before else 'fell'} from {before} to {after}"


def what_moved(runs: pl.DataFrame, reported: Collection[str] = ()) -> list[Move]:
    """`runs` has the columns of `queries.summaries.drift`, `is_new`, `is_earlier`, `stratum` and `cluster`.

    A feature in `reported` needs no new evidence. It stays while it has half the minimum effect.
    """
    is_new: Mask = runs["is_new"].to_numpy()
    is_earlier: Mask = runs["is_earlier"].to_numpy()
    strata: Ints = runs["stratum"].rank("dense").to_numpy().astype(np.int64)
    clusters: Ints = runs["cluster"].rank("dense").to_numpy().astype(np.int64)
    is_constant_id = np.bincount(clusters)[clusters] > max_session_runs(len(runs))
    clusters = np.where(is_constant_id, -1 - np.arange(len(runs)), clusters)
    features = list(_features(runs))
    threshold = math.log(len(features) / FALSE_ALARM_CHANCE)
    moves: dict[str, Move] = {}
    for feature in features:
        rows = ~np.isnan(feature.values)
        rows &= np.isin(strata, strata[rows & is_new]) & np.isin(strata, strata[rows & ~is_new])
        new, old = (len(np.unique(clusters[rows & side])) for side in (is_new, ~is_new))
        if feature.subject in moves or min(new, old) < MIN_SESSIONS:
            continue
        values = feature.values[rows]
        if not feature.is_share:
            values = np.minimum(values, np.quantile(values, _CAP_QUANTILE))
        found = difference(values, is_new[rows], strata[rows], clusters[rows], feature.is_share)
        if found is None:
            continue
        before, after = max(found.first, 0), max(found.second, 0)
        needed = max(feature.min_change, 0 if feature.is_share else (_MIN_RATIO - 1) * min(before, after))
        shift = float(scipy.special.ndtri(found.p_value_of_rise())) * math.sqrt(1 / new + 1 / old)
        if feature.name in reported:
            needed /= 2
        elif shift_evidence(shift, new, 0, old, bounded=False) < threshold:
            continue
        if abs(after - before) < needed:
            continue
        # If the control still runs and has moved most of the way too, the release is not the cause.
        since = rows & ~is_earlier
        if len(np.unique(clusters[since & ~is_new])) >= MIN_SESSIONS:
            gap = difference(values[since[rows]], is_new[since], strata[since], clusters[since], False)
            if gap and gap.estimate / found.estimate < 0.5:
                continue
        moves[feature.subject] = Move(feature.name, before, after, feature.is_share, *found.rows[::-1])
    return list(moves.values())


def _features(runs: pl.DataFrame) -> Iterator[_Feature]:
    facts = [msgspec.json.decode(each or "{}") for each in runs["behaviour"]]

    def column(key: str, convert: Callable[[Any], float] = float) -> Floats:
        return np.array([convert(each[key]) if key in each else np.nan for each in facts], float)

    def tool_features(tool: str) -> Iterator[_Feature]:
        used = column("tools", lambda calls: tool in calls)
        share = column("tools", lambda calls: calls.get(tool, 0) / sum(calls.values()) if calls else np.nan)
        yield _Feature(f"runs that call {tool}", f"tool {tool}", used, _MIN_TOOL_SHARE, True)
        yield _Feature(f"{tool}'s share of a run's tool calls", f"tool {tool}", share, _MIN_TOOL_SHARE, True)

    yield _Feature("model calls per run", "model", runs["model_count"].to_numpy(), _MIN_CALLS)
    yield _Feature("tool calls per run", "tools", runs["tool_count"].to_numpy(), _MIN_CALLS)
    yield _Feature("characters in the final reply", "reply", column("reply_chars"), _MIN_CHARS)
    yield _Feature("output tokens of the last model call", "reply", column("reply_tokens"), _MIN_TOKENS)
    reasons = Counter(each["finish_reason"] for each in facts if "finish_reason" in each)
    for reason, _ in reasons.most_common(_MAX_FINISH_REASONS):
        ended = column("finish_reason", reason.__eq__)
        yield _Feature(f"runs with finish reason {reason}", f"end {reason}", ended, _MIN_FINISH_SHARE, True)
    for tool, _ in Counter(tool for each in facts for tool in each.get("tools", ())).most_common(_MAX_TOOLS):
        yield from tool_features(tool)
