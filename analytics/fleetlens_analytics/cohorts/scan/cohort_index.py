"""Numbers every cohort of one or two dimensions, so that figures for all cohorts can be held in arrays."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fleetlens_analytics.cohorts.scan.history import Cohort
from fleetlens_analytics.statistics import Ints

TOO_SMALL = 0
"""The number shared by all cohorts that have too few runs for a number of their own."""
FLEET = 1
"""The number of the cohort of all runs."""

MIN_COHORT_RUNS = 8
_MAX_VALUES = 1_000  # for each dimension
# The limit on cohorts of two values. Up to four pairs of dimensions share it equally. If there are more
# pairs, each still gets a quarter of it, so the total can be higher.
_MAX_PAIRS = 30_000
# If two dimensions have at most this many combinations, all of them get a number, even those without runs.
# A new value's pairs are then screened from their first runs.
_FEW_COMBINATIONS = 100
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def distinct_rows(codes: Ints) -> tuple[Ints, Ints]:
    """Return the distinct rows of `codes`, and for each original row its position among them."""
    hashes = np.zeros(len(codes), np.uint64)
    for column in codes.T:
        hashes ^= hashes >> np.uint64(29)
        hashes *= _HASH_MULTIPLIER
        hashes += column.astype(np.uint64)
    positions = dense_ranks(hashes)
    example = np.empty(positions.max(initial=-1) + 1, np.intp)
    example[positions] = np.arange(len(codes))
    return codes.take(example, axis=0), positions


def dense_ranks(values: Ints) -> Ints:
    """Return each value's position among the sorted distinct values. Unlike NumPy, it sorts only those."""
    encoded = pa.array(values).dictionary_encode()
    ranks = np.empty(len(encoded.dictionary), np.intp)
    ranks[np.argsort(encoded.dictionary.to_numpy())] = np.arange(len(ranks))
    result: Ints = ranks[encoded.indices.to_numpy()]
    return result


def informative_columns(codes: Ints, order: Sequence[int]) -> list[int]:
    """Return the columns that vary, except any that splits the runs exactly as an earlier column does."""
    kept: list[int] = []
    sizes: dict[int, int] = {}
    for column in order:
        sizes[column] = int(np.count_nonzero(np.bincount(codes[:, column])))
        same_size = (codes[:, other] for other in kept if sizes[other] == sizes[column])
        if sizes[column] > 1 and not any(_determines(other, codes[:, column]) for other in same_size):
            kept.append(column)
    return kept


def _determines(first: Ints, second: Ints) -> bool:
    """Return True if rows with the same value in `first` always have the same value in `second`."""
    mapping = np.zeros(int(first.max()) + 1, second.dtype)
    mapping[first] = second
    return bool((mapping[first] == second).all())


class CohortIndex:
    """Maps runs to cohort numbers, and cohort numbers to cohorts.

    A *grouping* is one way to split the runs: not at all, by one dimension, or by a pair of dimensions. Each
    run is in exactly one cohort of each grouping.
    """

    def __init__(self, codes: Ints, counts: Ints, columns: Sequence[int]) -> None:
        """`codes` holds distinct rows, and `counts` the number of runs that have each."""
        # In each column, the common values are ranked from 1. All other values have rank 0.
        self._rank_by_code: dict[int, Ints] = {}
        code_by_rank: dict[int, Ints] = {}
        for column in columns:
            runs = np.bincount(codes[:, column], counts)
            common = np.argsort(-runs, kind="stable")[:_MAX_VALUES]
            if len(common := common[runs[common] >= MIN_COHORT_RUNS]):
                code_by_rank[column] = np.append(-1, common)
                self._rank_by_code[column] = np.zeros(len(runs) + 1, np.int32)
                self._rank_by_code[column][common] = np.arange(1, len(common) + 1)
        self._pairs = list(itertools.combinations(code_by_rank, 2))
        self.broad_groupings = 1 + len(code_by_rank)
        """The number of groupings before the pairs: the fleet and the single dimensions."""
        self._number_by_rank: list[Ints] = []  # a table for each grouping except the fleet
        definitions = [np.full((2, 4), -1)]
        penalties = [np.full(2, math.log(2 * self.broad_groupings))]
        size = 2
        for column, values in code_by_rank.items():
            count = len(values) - 1
            self._number_by_rank.append(np.append(TOO_SMALL, size + np.arange(count)).astype(np.int32))
            definitions.append(np.column_stack(np.broadcast_arrays(column, values[1:], -1, -1)))
            penalties.append(np.full(count, math.log(2 * self.broad_groupings * count)))
            size += count
        ranks = self._ranks(codes)
        for a, b in self._pairs:
            shape = len(code_by_rank[a]), len(code_by_rank[b])
            runs = np.bincount(ranks[a] * shape[1] + ranks[b], counts, shape[0] * shape[1]).reshape(shape)
            runs += MIN_COHORT_RUNS * (runs.size <= _FEW_COMBINATIONS)
            runs[0, :] = runs[:, 0] = 0
            first, second = np.nonzero(runs >= MIN_COHORT_RUNS)
            common = np.argsort(-runs[first, second], kind="stable")[: _MAX_PAIRS // min(len(self._pairs), 4)]
            first, second = first[common], second[common]
            table = np.zeros(shape, np.int32)
            table[first, second] = size + np.arange(len(first))
            self._number_by_rank.append(table)
            pairs = np.broadcast_arrays(a, code_by_rank[a][first], b, code_by_rank[b][second])
            definitions.append(np.column_stack(pairs))
            penalties.append(np.full(len(first), math.log(2 * len(self._pairs) * max(len(first), 1))))
            size += len(first)
        self.definitions: Ints = np.concatenate(definitions)
        """For each cohort number: a column, its code, a second column and its code. Unused entries are -1."""
        self.penalties = np.concatenate(penalties)
        """For each cohort number, the nats that are added to its threshold because many cohorts are tested.

        A penalty is -log(the cohort's share of the allowed false alarms). Half of those go to the pairs and
        half to the other groupings. Each half is split evenly between groupings, and then between cohorts.
        """

    def __len__(self) -> int:
        return len(self.definitions)

    def numbers_for(self, codes: Ints) -> Ints:
        """Return, for each row of `codes`, the number of its cohort in each grouping."""
        ranks = self._ranks(codes)
        numbers = np.empty((1 + len(self._number_by_rank), len(codes)), np.int32)
        numbers[0] = FLEET
        keys = [*((column, None) for column in ranks), *self._pairs]
        for grouping, (table, (a, b)) in enumerate(zip(self._number_by_rank, keys, strict=True), start=1):
            # One flat index is much faster than a pair of indices.
            numbers[grouping] = table.take(ranks[a] if b is None else ranks[a] * table.shape[1] + ranks[b])
        return np.ascontiguousarray(numbers.T)

    def cohort(self, number: int) -> Cohort:
        a, first, b, second = self.definitions[number].tolist()
        return {column: code for column, code in ((a, first), (b, second)) if column >= 0}

    def _ranks(self, codes: Ints) -> dict[int, Ints]:
        # A code that is newer than this index is clipped to the last entry, whose rank is 0.
        return {
            column: ranks.take(codes[:, column], mode="clip") for column, ranks in self._rank_by_code.items()
        }
