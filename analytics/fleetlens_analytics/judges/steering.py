"""Chooses the runs that a judge reads. It does no I/O: frames of runs go in, and choices come out.

A run's chance depends only on its dimensions, and never on its symptoms, outcome or scores. So the judged
runs are a fair sample of similar runs, and weighting by one over the chance gives a fair mean of any
mix of cohorts. The frames need only `trace_id` and the `dimension:<name>` columns of `cohorts/frames.py`.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.frames import DIMENSION
from fleetlens_analytics.cohorts.releases import MIN_EARLIER_RUNS, is_release_dimension
from fleetlens_analytics.judges.pacing import Pacer
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_core.clock import DAY, MINUTE
from fleetlens_core.queries.summaries.judged_runs import SeenValue
from fleetlens_core.settings.analytics import CohortSettings

MAX_VALUES = 20_000
"""How many values of release dimensions are remembered. The most recently used ones stay."""

# How the budget is divided while there is a release. The rest is spread evenly over all runs. The scan needs
# about a third as many controls as runs of the release, and the even share adds to them.
_COHORT_SHARE = 0.75
_CONTROL_SHARE = 0.1
_SUSPECT_PRIORITY = 0.5  # relative to a release, because a finding may stay active for days

# Steering must begin with a value's first run, so it cannot wait for `evidence_of_new`. A mistake only wastes
# calls. A value is a release if it appears after `MIN_EARLIER_RUNS`, or this long after its agent's first
# run. It stays one for a day, or until enough of its runs are judged to show a loss of about 15 points.
_NEW_AFTER = 10 * MINUTE
_MAX_STEERED_AGE = DAY
_MAX_RELEASE_JUDGED = 300
_RELEASE_GAP = 15 * MINUTE  # without a run, after which no more calls are saved for a release

_MAX_WAITING = 20_000
_AGENT = DIMENSION + "agent"

_Key = tuple[str, str, str]
"""An agent, a release dimension and its value."""


class Choice(NamedTuple):
    trace_id: str
    chance: float


@dataclass(slots=True)
class _Value:
    first_at: int
    last_at: int
    came_late: bool
    judged: int = 0


@dataclass(slots=True)
class _Agent:
    first_at: int
    runs: int = 0
    """The runs that were offered since this process began."""


class Steering:
    """Holds the runs that wait for one judge's next draw, and the release values that each agent has used."""

    def __init__(
        self,
        pacer: Pacer,
        settings: CohortSettings,
        seen: Iterable[SeenValue] = (),
        seed: int | None = None,
    ) -> None:
        self._pacer, self._settings = pacer, settings
        self._rng = np.random.default_rng(seed)
        self._waiting = pl.DataFrame()
        self._kept_share = 1.0
        """If too many runs arrive between two draws, only this share of them waits."""
        self._values: dict[_Key, _Value] = {}
        self._agents: dict[str, _Agent] = {}
        self._release_seen_at = 0
        for each in sorted(seen, key=lambda each: each.first_at):
            value = self._remember((each.agent, each.dimension, each.value), each.first_at)
            value.last_at, value.judged = each.last_at, each.judged

    def offer(self, runs: pl.DataFrame, now: int) -> None:
        """Add runs that have just closed. Offer each run only once."""
        runs = runs.select("trace_id", pl.selectors.starts_with(DIMENSION))
        runs = runs if _AGENT in runs else runs.with_columns(pl.lit("").alias(_AGENT))
        runs = runs.with_columns(pl.col(_AGENT).fill_null(""))
        self._note_values(runs, now)
        if self._kept_share < 1:
            runs = runs.filter(self._rng.random(len(runs)) < self._kept_share)
        self._waiting = pl.concat([self._waiting, runs], how="diagonal", rechunk=True)
        while len(self._waiting) > _MAX_WAITING:
            self._waiting = self._waiting.filter(self._rng.random(len(self._waiting)) < 0.5)
            self._kept_share /= 2

    def draw(self, now: int, suspects: Sequence[Mapping[str, str]] = ()) -> list[Choice]:
        """Return the runs to judge now, in random order. `suspects` are the cohorts of active findings.

        If a draw is due, the runs that it does not choose are never judged.
        """
        runs = self._waiting
        least, count = self._pacer.allowance(len(runs), now)
        if not count:
            return []
        releases = {key: n for key, n in self._count_values(runs).items() if self._is_release(key, now)}
        if least < count and (releases or now - self._release_seen_at < _RELEASE_GAP):
            # A small release's runs come in clumps. Save calls in a round with few, for one with many.
            count = min(max(round(sum(releases.values()) / _COHORT_SHARE), least), count)
        if releases:
            self._release_seen_at = now
        self._pacer.spend(len(runs), count, now)
        chances = chances_for(_weights(runs, releases, suspects), count)
        rows = systematic_sample(chances, self._rng)
        for key, judged in self._count_values(runs[rows]).items():
            if key in self._values:
                self._values[key].judged += judged
        ids, kept_share = runs["trace_id"].gather(rows), self._kept_share
        self._waiting, self._kept_share = pl.DataFrame(), 1.0
        return list(map(Choice, ids, (chances[rows] * kept_share).tolist()))

    def _is_release(self, key: _Key, now: int) -> bool:
        value = self._values.get(key)
        return (
            value is not None
            and value.came_late
            and value.first_at > now - _MAX_STEERED_AGE
            and value.judged < _MAX_RELEASE_JUDGED
        )

    def _count_values(self, runs: pl.DataFrame) -> Counter[_Key]:
        counts: Counter[_Key] = Counter()
        agents = runs[_AGENT].to_list()
        for column in runs.columns:
            dimension = column.removeprefix(DIMENSION)
            if is_release_dimension(dimension, self._settings):
                pairs = zip(agents, runs[column].to_list(), strict=True)
                counts.update((agent, dimension, value) for agent, value in pairs if value)
        return counts

    def _note_values(self, runs: pl.DataFrame, now: int) -> None:
        for key in self._count_values(runs):
            self._remember(key, now).last_at = now
        for agent, count in Counter(runs[_AGENT]).items():
            if agent in self._agents:
                self._agents[agent].runs += count
        if len(self._values) > MAX_VALUES:
            recent = sorted(self._values.items(), key=lambda item: -item[1].last_at)[: MAX_VALUES * 3 // 4]
            self._values = dict(recent)
            self._agents = {agent: self._agents[agent] for agent, _, _ in self._values}

    def _remember(self, key: _Key, at: int) -> _Value:
        agent = self._agents.setdefault(key[0], _Agent(at))
        came_late = at > agent.first_at + _NEW_AFTER or agent.runs >= MIN_EARLIER_RUNS
        return self._values.setdefault(key, _Value(at, at, came_late))


def _weights(runs: pl.DataFrame, releases: Collection[_Key], suspects: Sequence[Mapping[str, str]]) -> Floats:
    """Return each run's share of the draw."""
    # Each dimension gets the same priority, so that many new nodes cannot crowd out one new prompt.
    per_dimension = Counter(dimension for _, dimension, _ in releases)
    cohorts: list[tuple[Mapping[str, str], float]] = [
        ({"agent": agent, dimension: value}, 1 / per_dimension[dimension])
        for agent, dimension, value in releases
    ]
    cohorts += [(cohort, _SUSPECT_PRIORITY / len(suspects)) for cohort in suspects]
    agents = runs[_AGENT].rank("dense").to_numpy()
    favoured, priorities = np.zeros(len(runs)), 0.0
    names = {name for cohort, _ in cohorts for name in cohort if DIMENSION + name in runs}
    columns = {name: runs[DIMENSION + name].to_numpy() for name in names}
    for cohort, priority in cohorts:
        inside = np.ones(len(runs), bool)
        for name, value in cohort.items():
            inside &= columns.get(name) == value
        if inside.any():
            controls = (np.bincount(agents, inside) > 0)[agents] & ~inside
            favoured += priority * (_COHORT_SHARE * _evenly(inside) + _CONTROL_SHARE * _evenly(controls))
            priorities += priority
    favoured /= max(priorities, 1)
    weights: Floats = favoured + (1 - favoured.sum()) / len(runs)
    return weights


def chances_for(weights: Floats, count: int) -> Floats:
    """Return chances that add up to `count`, and are proportional to the positive weights but at most 1."""
    certain = np.zeros(len(weights), bool)
    while not certain.all():
        scale = (count - certain.sum()) / weights[~certain].sum()
        if not (over := ~certain & (weights * scale >= 1 - 1e-9)).any():
            return np.where(certain, 1, weights * scale)
        certain |= over
    return np.ones(len(weights))


def systematic_sample(chances: Floats, rng: np.random.Generator) -> Ints:
    """Return as many rows as the chances add up to, in random order. Each row has exactly its own chance.

    Method: Madow's systematic sampling. The chances are laid end to end, and points one apart pick the rows.
    """
    order = rng.permutation(len(chances))
    ends = np.cumsum(chances[order])
    points = rng.random() + np.arange(round(ends[-1]))
    picked = np.minimum(np.searchsorted(ends, points, side="right"), len(order) - 1)
    return rng.permutation(order[np.unique(picked)])


def _evenly(rows: Mask) -> Floats:
    return rows / max(int(rows.sum()), 1)
