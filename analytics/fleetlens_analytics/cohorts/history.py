"""The runs that the scan holds, one row a trace, as arrays.

A frame of runs has `trace_id`, `session_id`, `started_at` and `ended_at`, a column `dimension:<name>`
for each dimension and a column for each metric, in its own units. A score that came after the end
of its run has its time in `known:<metric>`. Null means not known.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.metrics import METRICS, SCORE, Scale, metric_named
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND

DIMENSION = "dimension:"
KNOWN = "known:"
AGENT = 0
"""The column of the agent among the dimensions."""
ABSENT = 0
"""The code of a dimension that a run does not have."""

MOST_SCORES = 24
# Each band of ages gets an equal part of the room, so a busy fleet still remembers last week.
_AGES = np.array([15 * MINUTE, 2 * HOUR, 12 * HOUR, 3 * DAY, 30 * DAY])
_THINNED_TO = 0.75
_HELD = 0.25


@dataclass
class Column:
    """One metric: higher is worse, amounts as logarithms, NaN where not known."""

    values: Floats
    lags: Floats
    """Seconds from the start of the run until the value was known."""


@dataclass(frozen=True)
class Arrivals:
    """Values that the history had not held before: a row of it, and when each became known."""

    rows: Ints
    known: Ints
    metrics: dict[str, Mask]


class History:
    def __init__(self, room: int) -> None:
        self._room = room
        self.trace_ids = pl.Series(dtype=pl.String)
        self._keys: Ints = np.empty(0, np.uint64)
        self.sessions: Ints = np.empty(0, np.uint64)
        self.started: Ints = np.empty(0, np.int64)
        self.codes: Ints = np.empty((0, 1), np.int32)
        self.dimensions = ["agent"]
        self.values: list[list[str]] = [[""]]
        """For each dimension, the value that each code stands for."""
        self._codes: list[dict[str, int]] = [{"": ABSENT}]
        self.columns: dict[str, Column] = {}

    def __len__(self) -> int:
        return len(self.started)

    def add(self, runs: pl.DataFrame) -> Arrivals:
        """Hold these runs, each in place of any earlier revision. A trace appears once in `runs`."""
        keys = runs["trace_id"].hash().to_numpy()
        codes = self._encode(runs)
        rows = self._rows_for(keys, runs["trace_id"])
        session = pl.col("session_id").fill_null("")
        sessions = runs.select(pl.when(session == "").then("trace_id").otherwise(session).hash())
        started, ended = runs["started_at"].to_numpy(), runs["ended_at"].to_numpy()
        self.sessions[rows], self.started[rows], self.codes[rows] = (
            sessions.to_series().to_numpy(),
            started,
            codes,
        )
        fresh: dict[str, Mask] = {}
        known = ended.copy()
        for name in self._metrics_in(runs):
            values = badness(name, runs[name]) if name in runs else np.full(len(runs), np.nan)
            column = self.columns[name]
            fresh[name] = np.isnan(column.values[rows]) & ~np.isnan(values)
            at = ended
            if KNOWN + name in runs:
                at = np.maximum(runs[KNOWN + name].fill_null(0).to_numpy(), ended)
                known = np.where(fresh[name], np.maximum(known, at), known)
            column.values[rows] = values
            column.lags[rows[fresh[name]]] = ((at - started) / SECOND)[fresh[name]]
        order = np.flatnonzero(np.any([*fresh.values(), np.zeros(len(runs), bool)], axis=0))
        order = order[np.argsort(known[order], kind="stable")]
        return Arrivals(rows[order], known[order], {name: mask[order] for name, mask in fresh.items()})

    def cohort(self, named: Mapping[str, str]) -> dict[int, int]:
        """A cohort as column: code. A value that no run has gets a code that matches none."""
        found = {}
        for name, value in named.items():
            if name not in self.dimensions:
                return {AGENT: -1}
            column = self.dimensions.index(name)
            found[column] = self._codes[column].get(value, -1)
        return found

    def named(self, cohort: Mapping[int, int]) -> dict[str, str]:
        return dict(
            sorted((self.dimensions[column], self.values[column][code]) for column, code in cohort.items())
        )

    def thin(self, now: int, onsets: Collection[int]) -> bool:
        """Make room if there is none, by whole sessions and blind to outcomes. True if codes have changed.

        The last runs before each of `onsets` stay: they are what a finding is measured against.
        """
        if len(self) <= self._room:
            return False
        keep = np.zeros(len(self), bool)
        for onset in onsets:
            before = np.flatnonzero(self.started < onset)
            keep[before[np.argsort(-self.started[before])[: int(self._room * _HELD / len(onsets))]]] = True
        bands = np.where(keep, -1, np.searchsorted(_AGES, now - self.started))
        sizes = np.bincount(bands[~keep], minlength=len(_AGES) + 1)
        room = int(self._room * _THINNED_TO) - int(keep.sum())
        for done, band in enumerate(np.argsort(sizes[:-1])):
            rows = np.flatnonzero(bands == band)
            quota = min(len(rows), room // (len(_AGES) - done))
            keep[rows[np.lexsort((self._keys[rows], self.sessions[rows]))[:quota]]] = True
            room -= quota
        oldest = np.flatnonzero(bands == len(_AGES))
        keep[oldest[np.argsort(-self.started[oldest])[:room]]] = True
        self._keep(keep)
        return True

    def _keep(self, keep: Mask) -> None:
        self.trace_ids = self.trace_ids.filter(pl.Series(keep)).rechunk()
        self._keys, self.sessions, self.started = self._keys[keep], self.sessions[keep], self.started[keep]
        self.codes = self.codes[keep]
        kept = {name: Column(column.values[keep], column.lags[keep]) for name, column in self.columns.items()}
        self.columns = {name: column for name, column in kept.items() if not np.isnan(column.values).all()}
        for column, values in enumerate(self.values):
            used = np.bincount(self.codes[:, column], minlength=len(values)) > 0
            used[ABSENT] = True
            self.codes[:, column] = (np.cumsum(used) - 1)[self.codes[:, column]]
            self.values[column] = [values[code] for code in np.flatnonzero(used)]
            self._codes[column] = {value: code for code, value in enumerate(self.values[column])}

    def _rows_for(self, keys: Ints, trace_ids: pl.Series) -> Ints:
        rows = np.full(len(keys), -1)
        held = np.flatnonzero(pl.Series(self._keys).is_in(pl.Series(keys).implode()).to_numpy())
        if len(held):
            order = np.argsort(keys)
            rows[order[np.searchsorted(keys[order], self._keys[held])]] = held
        new = rows < 0
        count = int(new.sum())
        rows[new] = len(self) + np.arange(count)
        self.trace_ids = pl.concat([self.trace_ids, trace_ids.filter(pl.Series(new))])
        if self.trace_ids.n_chunks() > 100:
            self.trace_ids = self.trace_ids.rechunk()
        self._keys = np.concatenate([self._keys, keys[new]])
        self.sessions, self.started = np.pad(self.sessions, (0, count)), np.pad(self.started, (0, count))
        self.codes = np.pad(self.codes, ((0, count), (0, len(self.dimensions) - self.codes.shape[1])))
        blank = np.full(count, np.nan, np.float32)
        for column in self.columns.values():
            column.values, column.lags = np.append(column.values, blank), np.append(column.lags, blank)
        return rows

    def _encode(self, runs: pl.DataFrame) -> Ints:
        for name in sorted(c.removeprefix(DIMENSION) for c in runs.columns if c.startswith(DIMENSION)):
            if name not in self.dimensions:
                self.dimensions.append(name)
                self.values.append([""])
                self._codes.append({"": ABSENT})
        codes = np.zeros((len(runs), len(self.dimensions)), np.int32)
        for column, name in enumerate(self.dimensions):
            if DIMENSION + name not in runs:
                continue
            texts = runs[DIMENSION + name].to_arrow().cast("large_string").dictionary_encode("encode")
            distinct, known = [value or "" for value in texts.dictionary.to_pylist()], self._codes[column]
            for value in distinct:
                if value not in known:
                    known[value] = len(known)
                    self.values[column].append(value)
            codes[:, column] = np.take(
                [known[value] for value in distinct], pl.Series(texts.indices).to_numpy()
            )
        return codes

    def _metrics_in(self, runs: pl.DataFrame) -> list[str]:
        for name in runs.columns:
            scores = sum(held.startswith(SCORE) for held in self.columns)
            wanted = name in METRICS or (name.startswith(SCORE) and scores < MOST_SCORES)
            if wanted and name not in self.columns and runs[name].null_count() < len(runs):
                blank = np.full(len(self), np.nan, np.float32)
                self.columns[name] = Column(blank, blank.copy())
        return list(self.columns)


def badness(name: str, column: pl.Series) -> Floats:
    values: Floats = column.cast(pl.Float64).to_numpy()
    scale = metric_named(name).scale
    if scale is Scale.AMOUNT:
        return np.log(np.where(np.isfinite(values) & (values > 0), values, np.nan))
    return np.clip(1 - values if scale is Scale.SCORE else values, 0, 1)


def members(codes: Ints, cohort: Mapping[int, int]) -> Mask:
    inside = np.ones(len(codes), bool)
    for column, code in cohort.items():
        inside &= codes[:, column] == code
    return inside
