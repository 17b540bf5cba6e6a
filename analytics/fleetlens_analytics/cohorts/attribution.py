"""The simplest cohort that explains the excess in a window of runs."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from fleetlens_analytics.cohorts.history import ABSENT, AGENT, members
from fleetlens_analytics.cohorts.layout import FEWEST_RUNS, FLEET, NONE, Layout, cells
from fleetlens_analytics.cohorts.releases import Release
from fleetlens_analytics.cohorts.sample import Sample
from fleetlens_analytics.statistics import Floats, Ints, Mask

_FINALISTS = 16
# In nats. A pair must earn its second dimension, and a release is the usual suspect.
_PAIR_PENALTY = 1.5
_RELEASE_BONUS = 3.0
_DRIFT_PENALTY = 1.0
_CLOSE = 2.0
_MOST_ALTERNATIVES = 6
_DRIFT = 1.5  # times the least effect
_DRIFT_ODDS = 0.5  # and at most this in log odds: for a rate near zero, a few points are no drift
_CLEAR = 3.0  # standard errors

Cohort = dict[int, int]


@dataclass(frozen=True)
class Attribution:
    cohort: Cohort
    """Empty for the whole fleet."""
    cost: float
    gain: float
    """Its log likelihood ratio, with the baseline taken as exact."""
    alternatives: list[Cohort]


def release_named(cohort: Cohort, releases: list[Release]) -> list[Release]:
    """The releases that the cohort is, where it names a value and at most its agent."""
    return [
        release
        for release in releases
        if cohort in ({release.column: release.code}, {release.column: release.code, AGENT: release.agent})
    ]


class Window:
    """Values and expectations are turned so that the change looked for is a rise."""

    def __init__(
        self, sample: Sample, rows: Mask, expected: Floats, sign: int, noise: float, releases: list[Release]
    ) -> None:
        self._bounded, self._least, self._noise = sample.metric.bounded, sample.least_effect, noise
        self._releases = releases
        self._values, self._expected = sample.values[rows], expected[rows]
        if sign < 0:
            self._values, self._expected = 1 - self._values, 1 - self._expected
        self._excess = self._values - self._expected
        self._variance = (
            self._expected * (1 - self._expected) if self._bounded else np.ones(len(self._values))
        )
        self._codes = sample.codes[rows]
        distinct, self._cell = cells(self._codes)
        varying = [c for c in sample.columns if (sample.codes[:, c] != sample.codes[0, c]).any()]
        self._layout = Layout(distinct, np.bincount(self._cell), varying)
        self._cohorts = self._layout.cohorts(distinct)
        self._runs = self._totals(np.ones(len(self._values)))
        parts = self._layout.parts
        self._eligible = (parts[:, 1] != ABSENT) & (parts[:, 3] != ABSENT) & (self._runs >= FEWEST_RUNS)
        self._eligible[NONE] = False
        self._costs = self._layout.costs + _PAIR_PENALTY * (parts[:, 2] >= 0)

    def attribute(self, incumbent: Cohort | None = None) -> Attribution | None:
        """An `incumbent` is kept unless another cohort is clearly better."""
        finalists = self._finalists()
        if not finalists:
            return None
        gains = {number: self._gain(self._inside(number)) for number in finalists}
        scores = {number: gains[number] - self._cost(number, finalists[number]) for number in finalists}
        for number in scores:
            scores[number] += self._drift_gain(~self._inside(number))
            scores[number] += _CLOSE * (self._layout.cohort(number) == incumbent)
        best = self._widened(self._narrowed(max(scores, key=scores.__getitem__), scores), finalists)
        close = [number for number in gains if number != best and gains[number] > gains[best] - _CLOSE]
        close.sort(key=lambda number: -scores[number])
        others = [self._layout.cohort(number) for number in (*finalists[best], *close) if number != FLEET]
        cohort = self._layout.cohort(best)
        others = [other for other in others if not cohort.items() <= other.items()]
        return Attribution(cohort, float(self._layout.costs[best]), gains[best], others[:_MOST_ALTERNATIVES])

    def _finalists(self) -> dict[int, list[int]]:
        """The likeliest cohorts and their parents, each with the other names that its runs have."""
        rough = self._rough(np.ones(len(self._values), bool))
        marks = self._totals(np.random.default_rng(0).integers(1 << 30, size=len(self._values)).astype(float))
        likely = np.flatnonzero(self._eligible & (rough > -self._costs))
        likely = likely[np.argsort(-rough[likely], kind="stable")]
        first = np.sort(np.unique(marks[likely], return_index=True)[1])[:_FINALISTS]
        wanted = {FLEET, *likely[first].tolist()}
        wanted.update(parent for number in list(wanted) for parent in self._parents(number))
        finalists = {}
        for number in wanted:
            names = np.flatnonzero(self._eligible & (marks == marks[number])).tolist()
            names.sort(key=lambda name: (not self._is_release(name), name))
            singles = [name for name in names if len(self._layout.cohort(name)) < 2]
            names = singles + [name for name in names if name not in singles]
            if names and len(likely):
                finalists[names[0]] = names[1:]
        return finalists

    def _narrowed(self, best: int, scores: dict[int, float]) -> int:
        """Two causes can look like one wide one. The sign of that is a healthy remainder."""
        inside = self._inside(best)
        smaller = [number for number in scores if self._runs[number] < 0.8 * self._runs[best]]
        if not smaller:
            return best
        first = max(smaller, key=scores.__getitem__)
        rest = ~self._inside(first)
        rough = np.where(self._eligible, self._rough(rest), -np.inf)
        second = int(rough.argmax())
        remainder = inside & rest & ~self._inside(second)
        together = self._gain(~rest) - self._costs[first] + rough[second]
        better = together > self._gain(inside) - self._costs[best] + 2 * _CLOSE
        healthy = remainder.sum() > 0.1 * inside.sum() and self._mean(remainder) < self._mean(inside) / 4
        return first if better and healthy else best

    def _widened(self, best: int, finalists: dict[int, list[int]]) -> int:
        """One cause can hit parts of a cohort unevenly. The sign of that is a remainder that is hit too."""
        inside = self._inside(best)
        for parent in self._parents(best):
            whole = self._inside(parent)
            remainder = whole & ~inside
            if parent in finalists and remainder.any():
                rise = self._mean(remainder) - max(self._mean(~whole), 0)
                error = np.sqrt(self._noise * self._variance[remainder].sum()) / remainder.sum()
                if rise > max(_CLEAR * error, self._least, self._mean(inside) / 4):
                    return parent
        return best

    def _gain(self, inside: Mask) -> float:
        """The better of a shift by so many points and a shift in the odds, since either may be the truth."""
        values, expected = self._values[inside], self._expected[inside]
        rise = float(self._excess[inside].mean())
        if rise <= 0 or not self._bounded:
            return max(rise, 0) ** 2 * len(values) / (2 * self._noise)
        odds, shift = logit(expected), 0.0
        for _ in range(4):
            moved = expit(odds + shift)
            shift += float(np.clip((values - moved).sum() / (moved @ (1 - moved) + 1e-9), -1.5, 1.5))
        gains = [
            values @ np.log(moved / expected) + (1 - values) @ np.log((1 - moved) / (1 - expected))
            for moved in (np.minimum(expected + rise, 0.999), np.minimum(expit(odds + shift), 1 - 1e-6))
        ]
        return float(max(gains)) / self._noise

    def _drift_gain(self, outside: Mask) -> float:
        """The rest of the fleet may have drifted a little, which must not make it the suspect."""
        if not outside.any():
            return 0
        mean, variance = self._mean(outside), float(self._variance[outside].mean())
        drift = min(max(mean, 0), _DRIFT * self._least, _DRIFT_ODDS * variance if self._bounded else np.inf)
        gain = drift * (mean - drift / 2) * outside.sum() / (variance * self._noise)
        return max(float(gain) - _DRIFT_PENALTY, 0)

    def _rough(self, rows: Mask) -> Floats:
        """Every cohort's gain on these rows, in a quadratic approximation, less its cost."""
        excess = np.maximum(self._totals(self._excess * rows), 0)
        variance = self._totals(self._variance * rows) + self._bounded * excess / 3
        rough: Floats = excess**2 / (2 * self._noise * variance + 1e-9) - self._costs
        return rough

    def _cost(self, number: int, synonyms: list[int]) -> float:
        return float(self._costs[[number, *synonyms]].min()) - _RELEASE_BONUS * self._is_release(number)

    def _is_release(self, number: int) -> bool:
        named = release_named(self._layout.cohort(number), self._releases)
        return sum(int(r.members(self._codes).sum()) for r in named) > 0.9 * float(self._runs[number])

    def _parents(self, number: int) -> list[int]:
        parts = self._layout.parts
        if parts[number, 2] < 0:
            return []
        halves = parts[number].reshape(2, 1, 2)
        found: Ints = np.flatnonzero((parts[:, :2] == halves).all(axis=2).any(axis=0) & (parts[:, 2] < 0))
        return [int(parent) for parent in found]

    def _inside(self, number: int) -> Mask:
        return members(self._codes, self._layout.cohort(number))

    def _mean(self, rows: Mask) -> float:
        return float(self._excess[rows].mean()) if rows.any() else 0.0

    def _totals(self, values: Floats) -> Floats:
        by_cell = np.repeat(np.bincount(self._cell, values), self._cohorts.shape[1])
        return np.bincount(self._cohorts.ravel(), by_cell, len(self._layout)).astype(np.float64)
