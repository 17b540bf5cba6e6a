"""The runs that the scan holds in memory, as arrays with one row for each trace."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.frames import DIMENSION, KNOWN, MAX_SCANNED_SCORES, WEIGHT, to_badness
from fleetlens_analytics.cohorts.metrics import METRICS, SCORE, SYMPTOM
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND

AGENT = 0
"""The column of `codes` that holds the agent."""
ABSENT = 0
"""The code for a run that has no value for a dimension."""

# When the history is full, each age band gets an equal share of it, so a busy fleet still remembers last
# week.
_AGE_BANDS = np.array([15 * MINUTE, 2 * HOUR, 12 * HOUR, 3 * DAY, 30 * DAY])
_SHRINK_TO_SHARE = 0.75
_BEFORE_ONSETS_SHARE = 0.25  # of the capacity is reserved for the runs just before active findings began
_JUDGED_SHARE = 0.15  # of the capacity is reserved for the newest judged runs

Cohort = dict[int, int]
"""Maps columns of `codes` to the codes that the cohort's runs have. An empty cohort is the whole fleet."""


def members(codes: Ints, cohort: Cohort) -> Mask:
    """Return the rows of `codes` that are in the cohort."""
    inside = np.ones(len(codes), bool)
    for column, code in cohort.items():
        inside &= codes[:, column] == code
    return inside


@dataclass
class MetricColumn:
    values: Floats
    """Each run's badness. NaN means unknown."""
    delays: Floats
    """Seconds from the start of the run until the value became known."""


@dataclass(frozen=True)
class Arrivals:
    """The rows of the history that have just received a value, sorted by when it became known."""

    rows: Ints
    known_at: Ints
    is_new: dict[str, Mask]
    """For each metric, which of `rows` received a value for it."""


class History:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.trace_ids = pl.Series(dtype=pl.String)
        self._trace_hashes: Ints = np.empty(0, np.uint64)
        self.sessions: Ints = np.empty(0, np.uint64)
        """The hash of each run's session id, or of its trace id if it has no session."""
        self.started: Ints = np.empty(0, np.int64)
        self.codes: Ints = np.empty((0, 1), np.int32)
        self.dimensions = ["agent"]
        """The name of each column of `codes`."""
        self.value_by_code: list[list[str]] = [[""]]
        self._code_by_value: list[dict[str, int]] = [{"": ABSENT}]
        """These two have one entry for each dimension."""
        self.metrics: dict[str, MetricColumn] = {}
        self.judged_metrics: set[str] = set()
        """The metrics that a judge gives, to a steered sample of the runs."""

    def __len__(self) -> int:
        return len(self.started)

    def add(self, runs: pl.DataFrame) -> Arrivals:
        """Add runs, replacing any earlier version of each. A trace must appear only once in `runs`."""
        codes = self._encode(runs)
        rows = self._find_or_append_rows(runs["trace_id"])
        session = pl.col("session_id").fill_null("")
        sessions = runs.select(pl.when(session == "").then("trace_id").otherwise(session).hash())
        started, ended = runs["started_at"].to_numpy(), runs["ended_at"].to_numpy()
        self.sessions[rows] = sessions.to_series().to_numpy()
        self.started[rows], self.codes[rows] = started, codes
        self._add_metric_columns(runs)
        self.judged_metrics |= {name for name in self.metrics if WEIGHT + name in runs}
        is_new: dict[str, Mask] = {}
        known_at = ended.copy()
        for name, column in self.metrics.items():
            values = to_badness(name, runs[name]) if name in runs else np.full(len(runs), np.nan)
            new = is_new[name] = np.isnan(column.values[rows]) & ~np.isnan(values)
            value_known_at = ended
            if KNOWN + name in runs:
                value_known_at = np.maximum(runs[KNOWN + name].fill_null(0).to_numpy(), ended)
                known_at = np.where(new, np.maximum(known_at, value_known_at), known_at)
            column.values[rows] = values
            column.delays[rows[new]] = ((value_known_at - started) / SECOND)[new]
        order = np.flatnonzero(np.any([*is_new.values(), np.zeros(len(runs), bool)], axis=0))
        order = order[np.argsort(known_at[order], kind="stable")]
        return Arrivals(rows[order], known_at[order], {name: mask[order] for name, mask in is_new.items()})

    def encode_cohort(self, named: Mapping[str, str]) -> Cohort:
        """Convert names and values to columns and codes. An unknown value gets -1, which matches no run."""
        cohort = {}
        for name, value in named.items():
            if name not in self.dimensions:
                return {AGENT: -1}
            column = self.dimensions.index(name)
            cohort[column] = self._code_by_value[column].get(value, -1)
        return cohort

    def decode_cohort(self, cohort: Cohort) -> dict[str, str]:
        pairs = (
            (self.dimensions[column], self.value_by_code[column][code]) for column, code in cohort.items()
        )
        return dict(sorted(pairs))

    def shrink_if_full(self, now: int, onsets: Collection[int]) -> bool:
        """Drop runs if there are too many. Return True if so, because the rows have then changed.

        Whole sessions are dropped at random, whatever their outcomes, so the rest stay unbiased. The last
        runs before each of `onsets` are kept, because an active finding is measured against them. So are
        the newest judged runs. In a busy fleet they are so few that a random sample would have almost none.
        """
        if len(self) <= self._capacity:
            return False
        keep = np.zeros(len(self), bool)
        for onset in onsets:
            before = np.flatnonzero(self.started < onset)
            quota = int(self._capacity * _BEFORE_ONSETS_SHARE / len(onsets))
            keep[before[np.argsort(-self.started[before])[:quota]]] = True
        scored = [~np.isnan(self.metrics[name].values) for name in self.judged_metrics & self.metrics.keys()]
        if scored:
            judged = np.flatnonzero(np.any(scored, axis=0))
            keep[judged[np.argsort(-self.started[judged])[: int(self._capacity * _JUDGED_SHARE)]]] = True
        bands = np.where(keep, -1, np.searchsorted(_AGE_BANDS, now - self.started))
        sizes = np.bincount(bands[~keep], minlength=len(_AGE_BANDS) + 1)
        remaining = int(self._capacity * _SHRINK_TO_SHARE) - int(keep.sum())
        # The smallest band comes first, so that what it does not use goes to the larger bands.
        for done, band in enumerate(np.argsort(sizes[:-1])):
            rows = np.flatnonzero(bands == band)
            quota = min(len(rows), remaining // (len(_AGE_BANDS) - done))
            keep[rows[np.lexsort((self._trace_hashes[rows], self.sessions[rows]))[:quota]]] = True
            remaining -= quota
        oldest = np.flatnonzero(bands == len(_AGE_BANDS))
        keep[oldest[np.argsort(-self.started[oldest])[:remaining]]] = True
        self._keep_only(keep)
        return True

    def _keep_only(self, keep: Mask) -> None:
        """Drop all other rows, and the metrics that only they had."""
        self.trace_ids = self.trace_ids.filter(pl.Series(keep)).rechunk()
        self._trace_hashes, self.sessions = self._trace_hashes[keep], self.sessions[keep]
        self.started, self.codes = self.started[keep], self.codes[keep]
        kept = {name: MetricColumn(old.values[keep], old.delays[keep]) for name, old in self.metrics.items()}
        self.metrics = {name: column for name, column in kept.items() if not np.isnan(column.values).all()}

    def drop_unused_values(self) -> None:
        """Forget the dimension values that no run has any more. This changes the codes of the others."""
        for column, values in enumerate(self.value_by_code):
            used = np.bincount(self.codes[:, column], minlength=len(values)) > 0
            used[ABSENT] = True
            self.codes[:, column] = (np.cumsum(used) - 1)[self.codes[:, column]]
            # Assign a new list, because a `Screen` still needs the old one to read its old codes.
            self.value_by_code[column] = [values[code] for code in np.flatnonzero(used)]
            self._code_by_value[column] = {
                value: code for code, value in enumerate(self.value_by_code[column])
            }

    def _find_or_append_rows(self, trace_ids: pl.Series) -> Ints:
        """Return the row of each trace, after appending an empty row for each new one."""
        hashes = trace_ids.hash().to_numpy()
        rows = np.full(len(hashes), -1)
        existing = np.flatnonzero(pl.Series(self._trace_hashes).is_in(pl.Series(hashes).implode()).to_numpy())
        if len(existing):
            order = np.argsort(hashes)
            rows[order[np.searchsorted(hashes[order], self._trace_hashes[existing])]] = existing
        new = rows < 0
        count = int(new.sum())
        rows[new] = len(self) + np.arange(count)
        self.trace_ids = pl.concat([self.trace_ids, trace_ids.filter(pl.Series(new))])
        if self.trace_ids.n_chunks() > 100:
            self.trace_ids = self.trace_ids.rechunk()
        self._trace_hashes = np.concatenate([self._trace_hashes, hashes[new]])
        self.sessions, self.started = np.pad(self.sessions, (0, count)), np.pad(self.started, (0, count))
        self.codes = np.pad(self.codes, ((0, count), (0, len(self.dimensions) - self.codes.shape[1])))
        unknown = np.full(count, np.nan, np.float32)
        for column in self.metrics.values():
            column.values, column.delays = (
                np.append(column.values, unknown),
                np.append(column.delays, unknown),
            )
        return rows

    def _encode(self, runs: pl.DataFrame) -> Ints:
        """Return the runs' codes, and register any new dimensions and values."""
        for name in sorted(c.removeprefix(DIMENSION) for c in runs.columns if c.startswith(DIMENSION)):
            if name not in self.dimensions:
                self.dimensions.append(name)
                self.value_by_code.append([""])
                self._code_by_value.append({"": ABSENT})
        codes = np.zeros((len(runs), len(self.dimensions)), np.int32)
        for column, name in enumerate(self.dimensions):
            if DIMENSION + name not in runs:
                continue
            texts = runs[DIMENSION + name].to_arrow().cast("large_string").dictionary_encode("encode")
            distinct = [value or "" for value in texts.dictionary.to_pylist()]
            code_of = self._code_by_value[column]
            for value in distinct:
                if value not in code_of:
                    code_of[value] = len(code_of)
                    self.value_by_code[column].append(value)
            indices = pl.Series(texts.indices).to_numpy()
            codes[:, column] = np.take([code_of[value] for value in distinct], indices)
        return codes

    def _add_metric_columns(self, runs: pl.DataFrame) -> None:
        """Add a column for each metric that has its first value in `runs`."""
        for name in runs.columns:
            scores = sum(metric.startswith(SCORE) for metric in self.metrics)
            wanted = (
                name in METRICS
                or name.startswith(SYMPTOM)
                or (name.startswith(SCORE) and scores < MAX_SCANNED_SCORES)
            )
            if wanted and name not in self.metrics and runs[name].null_count() < len(runs):
                unknown = np.full(len(self), np.nan, np.float32)
                self.metrics[name] = MetricColumn(unknown, unknown.copy())
