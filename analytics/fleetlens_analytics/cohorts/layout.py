"""Numbers for all the cohorts of one and two dimensions in a set of runs."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from fleetlens_analytics.statistics import Ints

NONE = 0
"""Stands for every cohort that is too small to have a number."""
FLEET = 1

FEWEST_RUNS = 8
_MOST_VALUES = 1_000
_MOST_PAIRS = 30_000
_SMALL_TERM = 100  # all of its pairs get a number, so that a new value's pairs have one from its first runs
_MIX = np.uint64(0x9E3779B97F4A7C15)


def cells(codes: Ints) -> tuple[Ints, Ints]:
    """The distinct rows of `codes`, and which of them each row is."""
    keys = np.zeros(len(codes), np.uint64)
    for column in codes.T:
        keys = (keys ^ (keys >> np.uint64(29))) * _MIX + column.astype(np.uint64)
    distinct, index = np.unique(keys, return_inverse=True)
    example = np.empty(len(distinct), np.intp)
    example[index] = np.arange(len(codes))
    return codes[example], index


def informative(codes: Ints, order: Sequence[int]) -> list[int]:
    """The columns that vary, without any that only renames an earlier one."""
    kept: list[int] = []
    sizes: dict[int, int] = {}
    for column in order:
        sizes[column] = int(np.count_nonzero(np.bincount(codes[:, column])))
        alike = (other for other in kept if sizes[other] == sizes[column])
        if sizes[column] > 1 and not any(_determines(codes[:, other], codes[:, column]) for other in alike):
            kept.append(column)
    return kept


def _determines(first: Ints, second: Ints) -> bool:
    image = np.zeros(int(first.max()) + 1, second.dtype)
    image[first] = second
    return bool((image[first] == second).all())


class Layout:
    """A term is the fleet, a dimension or a pair of dimensions. A run is in one cohort of each term."""

    def __init__(self, codes: Ints, counts: Ints, columns: Sequence[int]) -> None:
        """`codes` are distinct rows, and `counts` the runs of each."""
        self._ranks: dict[int, Ints] = {}
        common: dict[int, Ints] = {}
        for column in columns:
            runs = np.bincount(codes[:, column], counts)
            best = np.argsort(-runs, kind="stable")[:_MOST_VALUES]
            if len(best := best[runs[best] >= FEWEST_RUNS]):
                common[column] = np.append(-1, best)
                self._ranks[column] = np.zeros(len(runs) + 1, np.int32)
                self._ranks[column][best] = np.arange(1, len(best) + 1)
        self._pairs = list(itertools.combinations(common, 2))
        self.broad = 1 + len(common)
        """How many terms come before the pairs."""
        self._tables: list[Ints] = []
        parts = [np.full((2, 4), -1)]
        costs = [np.full(2, math.log(2 * self.broad))]
        size = 2
        for column, values in common.items():
            self._tables.append(np.append(NONE, size + np.arange(len(values) - 1)).astype(np.int32))
            parts.append(np.column_stack(np.broadcast_arrays(column, values[1:], -1, -1)))
            costs.append(np.full(len(values) - 1, math.log(2 * self.broad * (len(values) - 1))))
            size += len(values) - 1
        ranks = self._ranked(codes)
        for a, b in self._pairs:
            shape = len(common[a]), len(common[b])
            runs = np.bincount(ranks[a] * shape[1] + ranks[b], counts, shape[0] * shape[1]).reshape(shape)
            runs += FEWEST_RUNS * (runs.size <= _SMALL_TERM)
            runs[0, :] = runs[:, 0] = 0
            first, second = np.nonzero(runs >= FEWEST_RUNS)
            best = np.argsort(-runs[first, second], kind="stable")[: _MOST_PAIRS // min(len(self._pairs), 4)]
            first, second = first[best], second[best]
            self._tables.append(np.zeros(shape, np.int32))
            self._tables[-1][first, second] = size + np.arange(len(first))
            parts.append(np.column_stack(np.broadcast_arrays(a, common[a][first], b, common[b][second])))
            costs.append(np.full(len(first), math.log(2 * len(self._pairs) * max(len(first), 1))))
            size += len(first)
        self.parts: Ints = np.concatenate(parts)
        """For each cohort: a column, its code, a second column, its code; -1 where there is none."""
        self.costs = np.concatenate(costs)
        """Minus the log of each cohort's share of the false alarms: half go to pairs, and evenly to terms."""

    def __len__(self) -> int:
        return len(self.parts)

    def cohorts(self, codes: Ints) -> Ints:
        """For each row, the number of its cohort in each term."""
        ranks = self._ranked(codes)
        found = np.empty((1 + len(self._tables), len(codes)), np.int32)
        found[0] = FLEET
        places = [*((rank,) for rank in ranks.values()), *((ranks[a], ranks[b]) for a, b in self._pairs)]
        for term, (table, place) in enumerate(zip(self._tables, places, strict=True), start=1):
            found[term] = table[place]
        return np.ascontiguousarray(found.T)

    def cohort(self, number: int) -> dict[int, int]:
        a, first, b, second = self.parts[number].tolist()
        return {column: code for column, code in ((a, first), (b, second)) if column >= 0}

    def _ranked(self, codes: Ints) -> dict[int, Ints]:
        return {column: ranks.take(codes[:, column], mode="clip") for column, ranks in self._ranks.items()}
