"""Noticing that runs have values which the standing baseline has not seen."""

from collections import Counter

import numpy as np

from fleetlens_analytics.cohorts.history import AGENT
from fleetlens_analytics.cohorts.layout import FEWEST_RUNS
from fleetlens_analytics.cohorts.sample import Sample
from fleetlens_analytics.statistics import Ints

_SLOTS = 1 << 18  # two values in one slot only put off a refit
_NOTICED_RUNS = 2 * FEWEST_RUNS
_NOTICED_SHARE = 0.004
_MOST_COUNTED = 20_000


class Novelty:
    """A release is new to an agent; any other value is new to the fleet."""

    def __init__(self, sample: Sample) -> None:
        self._by_agent = np.isin(np.arange(sample.codes.shape[1]), sample.release_columns)
        self._familiar = np.bincount(self._slots(sample.codes).ravel(), minlength=_SLOTS) >= FEWEST_RUNS
        self._counts: Counter[int] = Counter()
        self._runs = 0

    def first_noticed(self, codes: Ints) -> int | None:
        """The first row by which some new value has become common enough to matter."""
        slots = self._slots(codes)
        rows, columns = np.nonzero(~self._familiar[slots])
        counts: Counter[int] = Counter()
        for row, slot in zip(rows.tolist(), slots[rows, columns].tolist(), strict=True):
            counts[slot] += 1
            if counts[slot] + self._counts[slot] >= max(_NOTICED_RUNS, _NOTICED_SHARE * (self._runs + row)):
                return int(row)
        return None

    def count(self, codes: Ints) -> None:
        slots = self._slots(codes)
        self._counts.update(slots[~self._familiar[slots]].tolist())
        self._runs += len(codes)
        if len(self._counts) > _MOST_COUNTED:
            self._counts = Counter(dict(self._counts.most_common(_MOST_COUNTED // 4)))

    def _slots(self, codes: Ints) -> Ints:
        width = len(self._by_agent)
        codes = codes[:, :width].astype(np.int64)
        slots: Ints = (
            codes * width + np.arange(width) + 40_503 * (codes[:, [AGENT]] * self._by_agent)
        ) % _SLOTS
        return slots
