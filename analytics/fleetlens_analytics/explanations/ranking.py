"""Finds the traits that explain an incident's loss, and ranks them.

The *loss* is the affected runs' share of bad runs, minus the compared runs'. A trait explains the part of the
loss that goes away when the runs with that trait are left out on both sides. So an error that has always
failed a few runs explains nothing, and neither does a harmless step that came with the same release.

A trait is a cause if it passes two tests. In both, the runs of one session count as one.

1. It is more common in the bad affected runs than in healthy runs: Fisher's exact test, with Bonferroni's
   correction for all the traits tried.
2. The loss that it explains is above zero: a z-test on the difference of differences, corrected for the
   number of traits that passed the first test.

These are associations. A trait that passes may itself follow from something that the spans do not show.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import scipy

from fleetlens_analytics.explanations.report import TraitKind
from fleetlens_analytics.explanations.sample import Sample
from fleetlens_analytics.explanations.traits import AFTER_THE_END, INPUT, LAST, Key
from fleetlens_analytics.statistics import Floats, Mask

MIN_BAD_RUNS = 3

_FIRST_LEVEL, _SECOND_LEVEL = 0.02, 0.01
_MAX_TRAITS = 3000
_MIN_SHARE = 0.15
# Any loss falls mostly on the hardest tasks. So a trait that is no more common than before must explain most.
_MIN_SHARE_IF_NOT_NEW = 0.6
_NEARLY_ALL = 0.95
_MIN_RUNS_WITHOUT = 5
_SAME_RUNS = 0.7  # two traits go together if this share of the rarer one's bad runs have the other
_SAME_RUNS_IF_ENDED_EARLY = 0.5  # any early end leaves steps out, and each task loses different ones
_CONTENDER = 0.5  # an earlier trait of the same runs leads if it explains this much of what the best one does
_CLOSE_FIT = 0.75
_MAX_SHOWN = 5
# A trait that all the affected runs have is a cause only if it is a fault in itself.
_FAULTS = (TraitKind.ERROR, TraitKind.SYMPTOM, TraitKind.MISSING_STEP, TraitKind.REPEATED_STEP)


@dataclass(eq=False)
class Evidence:
    key: Key
    has: Mask
    shows: Mask
    """The runs in which the trait would be seen."""
    p_value: float
    position: float
    is_new: bool = True
    """True if it is clearly more common than in the compared runs, or there are none."""
    share: float | None = None
    z: float = 0
    fit: float = 0
    """The share of the variance in the affected runs' outcomes that the trait accounts for."""
    goes_with: "list[Evidence]" = field(default_factory=list)


@dataclass(frozen=True)
class Ranking:
    causes: list[Evidence]
    also_changed: list[Evidence]
    tried: int


def rank(sample: Sample, ignored: set[Key], named: set[Key]) -> Ranking:
    """`ignored` holds the traits that are true by the incident's definition.

    `named` holds the other values of its cohort. The scan has already corrected for its choice of those.
    """
    counts = Counter(key for own in sample.traits for key in own if key not in ignored)
    # Traits are chosen without looking at the outcomes, so that the correction covers every choice.
    keys = [key for key, runs in counts.most_common(_MAX_TRAITS) if MIN_BAD_RUNS <= runs < len(sample.runs)]
    columns = {key: column for column, key in enumerate(keys)}
    table = np.zeros((len(keys), len(sample.runs)), bool)
    for row, own in enumerate(sample.traits):
        table[[columns[key] for key in own if key in columns], row] = True
    tests = _Tests(sample)
    passed = []
    for key, has in zip(keys, table, strict=True):
        p_value = tests.more_common(has, sample.shows(key.kind)) * (1 if key in named else len(keys))
        if p_value <= _FIRST_LEVEL and not tests.records_outcome(key, has):
            passed.append(tests.measure(key, has, p_value))
    z = float(scipy.special.ndtri(1 - _SECOND_LEVEL / max(len(passed), 1)))
    causes = [each for each in passed if _is_cause(each, z)]
    others = [each for each in passed if each.is_new and each not in causes and tests.mostly_in_bad(each)]
    return Ranking(
        _grouped(causes, sample.affected & sample.bad)[:_MAX_SHOWN],
        sorted((each for each in others if each.key.kind is not TraitKind.DIMENSION), key=_order)[
            :_MAX_SHOWN
        ],
        len(keys),
    )


def _is_cause(trait: Evidence, z: float) -> bool:
    if trait.share is None:
        reads_badly = trait.key.kind is TraitKind.RESULT and bool(trait.key.value)
        return trait.is_new and (trait.key.kind in _FAULTS or reads_badly or trait.z >= z)
    return trait.z >= z and trait.share >= (_MIN_SHARE if trait.is_new else _MIN_SHARE_IF_NOT_NEW)


class _Tests:
    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._affected, self._bad = sample.affected, sample.bad
        group = sample.sessions * 4 + sample.affected * 2 + sample.bad
        self._units: Floats = 1 / np.bincount(group)[group]
        """A session's runs in one group add up to one."""

    def more_common(self, has: Mask, shows: Mask) -> float:
        """Return the p-value for the trait being more common in bad affected runs than in healthy runs."""
        bad = shows & self._affected & self._bad
        return self._fisher(has, bad, shows & ~self._bad) if (has & bad).sum() >= MIN_BAD_RUNS else 1.0

    def _fisher(self, has: Mask, more: Mask, fewer: Mask) -> float:
        a, b, c, d = (
            round(float(self._units @ (side & own))) for side in (more, fewer) for own in (has, ~has)
        )
        if not a or a * d <= b * c:
            return 1.0
        hits = np.arange(a, min(a + b, a + c) + 1)
        logs = _log_choose(a + b, hits) + _log_choose(c + d, a + c - hits) - _log_choose(a + b + c + d, a + c)
        return float(np.exp(logs).sum())

    def records_outcome(self, key: Key, has: Mask) -> bool:
        """Return True for an attribute that marked the bad runs, and only them, before the incident too."""
        earlier = self._sample.shows(key.kind) & ~self._affected
        bad, healthy = has[earlier & self._bad], has[earlier & ~self._bad]
        enough = min(len(bad), len(healthy)) >= _MIN_RUNS_WITHOUT
        return key.kind is TraitKind.ATTRIBUTE and enough and bad.mean() >= _NEARLY_ALL and not healthy.any()

    def mostly_in_bad(self, trait: Evidence) -> bool:
        return bool(trait.has[trait.shows & self._affected & self._bad].mean() >= _CONTENDER / 2)

    def measure(self, key: Key, has: Mask, p_value: float) -> Evidence:
        shows = self._sample.shows(key.kind)
        rows = np.flatnonzero(has & self._affected & self._bad)
        position = float(np.median([self._sample.traits[row][key].position for row in rows]))
        trait = Evidence(key, has, shows, p_value, position)
        weights = self._weights(shows)
        affected, compared = weights * self._affected, weights * ~self._affected
        common, common_error = self._mean(has, affected)
        if compared.any():
            before, before_error = self._mean(has, compared)
            trait.is_new = common - before > 3 * math.hypot(common_error, before_error)
        rate = self._mean(self._bad, affected)[0]
        loss = rate - self._mean(self._bad, compared)[0]
        if common > _NEARLY_ALL or (affected * ~has > 0).sum() < _MIN_RUNS_WITHOUT:
            # If healthy runs have it too, it may only come with the cohort, as a node's region does.
            is_unopposed = rate > _NEARLY_ALL and has[shows & ~self._bad].mean() < 1 - _NEARLY_ALL
            trait.z, trait.fit = math.inf if is_unopposed else 0, 1
            return trait
        now, now_error, now_gap = self._loss_from(has, affected)
        earlier, earlier_error, _ = self._loss_from(has, compared)
        trait.share = min((now - earlier) / loss, 1) if loss > 0 else 0
        trait.z = min(now / now_error, (now - earlier) / math.hypot(now_error, earlier_error))
        trait.fit = now_gap**2 * common * (1 - common) / max(rate * (1 - rate), 1e-9)
        return trait

    def _weights(self, shows: Mask) -> Floats:
        """Spread each group's weight over its runs that show the trait, as bad runs may be the older ones."""
        group, weights = self._affected * 2 + self._bad, self._sample.weights
        seen = np.bincount(group, weights * shows, 4)
        scaled: Floats = weights * shows * (np.bincount(group, weights, 4) / np.maximum(seen, 1e-12))[group]
        return scaled

    def _mean(self, values: Mask, weights: Floats) -> tuple[float, float]:
        """Return a weighted share and its standard error. Without runs, both are 0."""
        if not (total := weights.sum()):
            return 0.0, 0.0
        mean = float(weights @ values / total)
        return mean, self._error(weights * (values - mean) / total, weights)

    def _loss_from(self, has: Mask, weights: Floats) -> tuple[float, float, float]:
        """Return how far the share of bad runs falls without the trait's runs, and its standard error.

        The third value is the difference between the runs with and without the trait.
        """
        without = weights * ~has
        if not without.any() or not (weights * has).any():
            return 0.0, 0.0, 0.0
        rate, rate_without, rate_with = (
            self._mean(self._bad, w)[0] for w in (weights, without, weights * has)
        )
        # The error assumes no link, so that a few runs that all went well cannot shrink it.
        influence = (weights / weights.sum() - without / without.sum()) * (self._bad - rate)
        sizes = weights.sum() ** 2 / (weights @ weights), without.sum() ** 2 / (without @ without)
        floor = math.sqrt(rate * (1 - rate) * max(1 / sizes[1] - 1 / sizes[0], 0))
        return (
            rate - rate_without,
            max(self._error(influence, weights), floor, 1e-9),
            rate_with - rate_without,
        )

    def _error(self, influence: Floats, weights: Floats) -> float:
        by_session = np.bincount(self._sample.sessions[weights > 0], influence[weights > 0])
        return math.sqrt(by_session @ by_session)


def _log_choose(n: int, k: "int | np.ndarray") -> Floats:
    gammaln = scipy.special.gammaln
    return np.asarray(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1))


def _grouped(causes: list[Evidence], bad: Mask) -> list[Evidence]:
    """Put traits of the same bad runs together, under the one that most likely led to the others."""
    groups = []
    remaining = sorted(causes, key=lambda each: (each.share is None, -_size(each), -each.fit))
    while remaining:
        best = remaining[0]
        together = [each for each in remaining if each is best or _go_together(each, best, bad)]
        contenders = [each for each in together if _size(each) >= _CONTENDER * _size(best)]
        contenders = (
            [each for each in contenders if each.share is not None]
            or [each for each in contenders if each.position != INPUT]
            or contenders
        )
        best_fit = max(each.fit for each in contenders)
        # A task category that merely holds the runs with an error fits much less well than the error.
        leader = min((each for each in contenders if _may_lead(each, best_fit)), key=_order)
        members = [each for each in remaining if each is leader or _go_together(each, leader, bad)]
        followers = [each for each in members if each is not leader and not _says_less(each, members)]
        leader.goes_with = sorted(followers, key=_order)[:_MAX_SHOWN]
        groups.append(leader)
        remaining = [each for each in remaining if each not in members and each is not best]
    return sorted(groups, key=lambda each: (each.share is None, -_size(each)))


def _size(trait: Evidence) -> float:
    return 1.0 if trait.share is None else trait.share


def _go_together(one: Evidence, other: Evidence, bad: Mask) -> bool:
    seen = bad & one.shows & other.shows
    rarer = max(min((one.has & seen).sum(), (other.has & seen).sum()), 1)
    ended_early = AFTER_THE_END in (one.position, other.position)
    needed = _SAME_RUNS_IF_ENDED_EARLY if ended_early else _SAME_RUNS
    return bool((one.has & other.has & seen).sum() >= needed * rarer)


def _may_lead(trait: Evidence, best_fit: float) -> bool:
    is_behaviour = trait.is_new and trait.position != INPUT
    return is_behaviour or trait.fit >= _CLOSE_FIT * best_fit


def _order(trait: Evidence) -> tuple[float, float, bool, Key]:
    """A step or a task category that is as common as ever only marks where the problem is, so it is last."""
    is_source = trait.position == INPUT and trait.key[:2] != (TraitKind.DIMENSION, "task_category")
    position = trait.position if trait.is_new or is_source else 2 * LAST
    return position, -round(trait.fit, 2), trait.key.kind is not TraitKind.DIMENSION, trait.key


def _says_less(trait: Evidence, others: list[Evidence]) -> bool:
    """Return True if the trait is only a call or a type of error, and another says more about that step."""
    key = trait.key
    is_general = key.kind is TraitKind.STEP or (key.kind is TraitKind.ERROR and not key.text)
    return is_general and any(
        each is not trait and each.key.name == key.name and each.key.kind is not TraitKind.STEP
        for each in others
    )
