"""CUSUMs over every cohort, to choose the few moments at which the full test is worth its cost.

The screen takes its baseline as exact and runs as they come, so it is too eager to be believed. It
only ever withholds a test, so it cannot add a false alarm.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fleetlens_analytics.cohorts.history import ABSENT, History
from fleetlens_analytics.cohorts.layout import NONE, Layout
from fleetlens_analytics.statistics import Floats, Ints

# Shifts in log odds or logarithms. A CUSUM is nearly as quick for half or twice the one it is set for.
_SHIFTS = np.array([0.27, 0.7, 1.8], np.float32)[:, None]
_WORTH_CARRYING = 1.5
_MOST_CARRIED = 2_000
_NEVER = 1e30

_Name = tuple[tuple[int, str], ...]


@dataclass(frozen=True)
class Steps:
    """Runs in the order of their looks."""

    look: Ints
    """Counts from 0."""
    cohorts: Ints
    excess: Floats
    variance: Floats
    """Both already divided by the inflation for sessions and dispersion."""


class Screen:
    def __init__(self, history: History, layout: Layout, bars: Floats, bounded: bool) -> None:
        self._layout = layout
        self._values = list(history.values)
        unnamed = (layout.parts[:, 1] == ABSENT) | (layout.parts[:, 3] == ABSENT)
        unnamed[NONE] = True
        self._lowest_bars = np.where(unnamed, _NEVER, bars).astype(np.float32)
        self._bars = self._lowest_bars.copy()
        self._sums = np.zeros((len(_SHIFTS), len(layout)), np.float32)
        self._drift = np.expm1(_SHIFTS) - _SHIFTS if bounded else _SHIFTS**2 / 2
        self._path = self._sums[None]

    def carry(self, earlier: "Screen") -> None:
        """Go on from where a screen with another layout had got to."""
        levels = earlier._sums.max(axis=0)
        busy = np.flatnonzero(levels > _WORTH_CARRYING)
        busy = busy[np.argsort(-levels[busy])[:_MOST_CARRIED]]
        numbers = dict(zip(earlier._names(busy.tolist()), busy.tolist(), strict=True))
        for number, name in enumerate(self._names(range(len(self._layout))) if numbers else ()):
            if (old := numbers.get(name)) is not None:
                self._sums[:, number] = earlier._sums[:, old]
                self._bars[number] += earlier._bars[old] - earlier._lowest_bars[old]

    def trace(self, steps: Steps, earliest: int) -> tuple[int, int] | None:
        """Work out every look. Gives the first from `earliest` at which a cohort passes, and the cohort."""
        looks, width = int(steps.look[-1]) + 1, len(self._layout)
        places = (steps.cohorts + (steps.look * width)[:, None]).ravel()
        excess, variance = (
            np.bincount(places, np.repeat(each, steps.cohorts.shape[1]), looks * width)
            .astype(np.float32)
            .reshape(looks, 1, width)
            for each in (steps.excess, steps.variance)
        )
        self._path = path = _SHIFTS * excess - self._drift * variance
        sums = self._sums
        for look in path:
            look += sums
            sums = np.maximum(look, 0, out=look)
        margins = path.max(axis=1) - self._bars
        passed = earliest + np.flatnonzero(margins[earliest:].max(axis=1) > 0)
        return (int(passed[0]), int(margins[passed[0]].argmax())) if len(passed) else None

    def move_to(self, look: int) -> None:
        """Take the last trace as far as this look."""
        self._sums = self._path[look].copy()
        self._path = self._sums[None]
        levels = self._sums.max(axis=0)
        self._bars = np.maximum(self._lowest_bars, np.minimum(self._bars, 2 * levels))

    @property
    def at_rest(self) -> bool:
        return not self._sums.any()

    def defer(self, gain: float) -> None:
        """Ask for this much more evidence of every cohort before the next test."""
        self._bars = np.maximum(self._bars, self._sums.max(axis=0) + np.float32(gain))

    def _names(self, numbers: Sequence[int]) -> list[_Name]:
        return [
            tuple((column, self._values[column][code]) for column, code in ((a, x), (b, y)) if column >= 0)
            for a, x, b, y in self._layout.parts[list(numbers)].tolist()
        ]
