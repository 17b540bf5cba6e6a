"""Handles dimension values that have no past: finds releases, and notices when a refit is needed.

A new tenant or task may have any level, so its level has to be learned. A new prompt version or model does
the same work as the old one. So the runs of such a *release* are predicted as if they had the value it
replaced.

A judge scores only a steered sample. When a rare old value becomes suspect, many of its runs are suddenly
judged, and among the judged runs it looks new. So for a judge's score, all the runs decide whether a value is
new. That also shows a real release much sooner.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fleetlens_analytics.cohorts.releases import (
    MAX_RELEASE_AGE,
    MIN_EARLIER_RUNS,
    MIN_EVIDENCE_OF_NEW,
    evidence_of_new,
)
from fleetlens_analytics.cohorts.scan.cohort_index import MIN_COHORT_RUNS, distinct_rows
from fleetlens_analytics.cohorts.scan.history import ABSENT, AGENT, Cohort
from fleetlens_analytics.cohorts.scan.snapshot import Snapshot
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_core.clock import DAY

# An agent needs this many judged runs before it can have a release. The test allows for their being few.
_MIN_JUDGED_RUNS = 20
# A value may be new if it first appears in this last share of its agent's runs.
_RECENT_SHARE = 0.2

# When a value stops being a release, and is predicted from its own past instead.
_MAX_RELEASE_RUNS = 4_000  # enough to have shown a loss of 4 percentage points
_UNUSED_AFTER_RUNS = 1_000  # runs of its agent without the value

_MAX_RELEASES = 40
_EARLIER_RUNS_USED = 2_000
_STAND_INS = 499
_MODEL_DIMENSIONS = ("model", "response_model", "provider")  # these change together

# A value that the predictor has not seen needs a refit once it has this many runs, and this share of new
# runs.
_REFIT_RUNS = 2 * MIN_COHORT_RUNS
_REFIT_SHARE = 0.004
_REFIT_JUDGED_RUNS = 3
_HASH_SIZE = 1 << 18  # a collision only delays a refit
_MAX_COUNTED_VALUES = 20_000


@dataclass(frozen=True)
class Release:
    """A value of a release dimension that is new to one agent."""

    agent: int
    column: int
    code: int
    first_run_at: int
    runs: int
    stand_ins: Ints
    """The codes of a sample of the agent's earlier runs. It favours values that have since lost traffic."""
    replaced_columns: list[int]
    """`column`, and the columns that change together with it."""

    def members(self, codes: Ints) -> Mask:
        inside: Mask = (codes[:, AGENT] == self.agent) & (codes[:, self.column] == self.code)
        return inside


def find_releases(
    snapshot: Snapshot, finding_cohort: Cohort | None = None, *, include_uncertain: bool = False
) -> list[Release]:
    """Return the current releases, the largest first.

    A value in `finding_cohort` stays a release however old it is. `include_uncertain` adds values that are so
    recent that they might also be rare values that were always there.
    """
    releases: list[Release] = []
    agents = snapshot.codes[:, AGENT]
    for agent in np.flatnonzero(np.bincount(agents) > _min_runs(snapshot)).tolist():
        rows = np.flatnonzero(agents == agent)
        for column in snapshot.release_columns:
            finding_code = (finding_cohort or {}).get(column)
            releases += _releases_of_agent(snapshot, rows, column, finding_code, include_uncertain)
    return sorted(releases, key=lambda release: -release.runs)[:_MAX_RELEASES]


def matching_releases(cohort: Cohort, releases: list[Release]) -> list[Release]:
    """Return the releases that the cohort names: it has the release's value, alone or with its agent."""
    return [
        release
        for release in releases
        if cohort in ({release.column: release.code}, {release.column: release.code, AGENT: release.agent})
    ]


def with_previous_values(codes: Ints, history_rows: Ints, releases: Sequence[Release]) -> tuple[Ints, Mask]:
    """Return `codes` with each release swapped for a value that it replaced, and which rows were changed.

    A run's row in the history chooses its stand-in, so the run gets the same one in every call.
    """
    changed = np.zeros(len(codes), bool)
    result = codes.copy(order="K") if releases else codes
    for release in releases:
        rows = np.flatnonzero(release.members(codes))
        stand_ins = release.stand_ins[history_rows[rows] % len(release.stand_ins)]
        result[rows[:, None], release.replaced_columns] = stand_ins[:, release.replaced_columns]
        changed[rows] = True
    return result, changed


def _min_runs(snapshot: Snapshot) -> int:
    return _MIN_JUDGED_RUNS if snapshot.is_judged else MIN_EARLIER_RUNS


def _first_positions(values: Ints, size: int) -> Ints:
    """Return the position of each code's first run, or the number of runs if it has none."""
    first = np.full(size, len(values))
    np.minimum.at(first, values, np.arange(len(values)))
    return first


def _certainly_new(values: Ints, sessions: Ints, first: Ints, candidates: Mask) -> Mask:
    """Return, for each code, whether it is a candidate and is certainly new. Runs are in order of start."""
    late = (candidates & (first >= MIN_EARLIER_RUNS))[values]
    pairs = distinct_rows(np.column_stack([values[late], sessions[late].astype(np.int64)]))[0]
    counts = np.bincount(pairs[:, 0], minlength=len(first))
    return evidence_of_new(counts, first, len(values)) > MIN_EVIDENCE_OF_NEW


def _new_in_all_runs(snapshot: Snapshot, agent: int, column: int) -> Mask:
    """Return, for each code of a column, whether the agent's runs, judged or not, show that it is new."""
    history = snapshot.history
    size, order = len(history.value_by_code[column]), np.argsort(history.started, kind="stable")
    rows = order[history.codes[order, AGENT] == agent]
    values, started = history.codes[rows, column], history.started[rows]
    first = _first_positions(values, size)
    judged = np.flatnonzero(~np.isnan(history.metrics[snapshot.metric.name].values[rows]))
    first_judged = np.append(judged, -1)[_first_positions(values[judged], size)]
    # A value that went unjudged for a day was never steered to, so it is not a release now.
    is_new: Mask = (first >= MIN_EARLIER_RUNS) & (first_judged >= 0)
    is_new &= started.take(first, mode="clip") > started[first_judged] - DAY
    is_new[ABSENT] = False
    certain = _certainly_new(values, history.sessions[rows], first, is_new)
    if (is_new & ~certain).any():
        # A release to several agents is certain sooner in the whole fleet than in any one of them.
        values = history.codes[order, column]
        certain |= _certainly_new(values, history.sessions[order], _first_positions(values, size), is_new)
    return certain


def _releases_of_agent(
    snapshot: Snapshot, rows: Ints, column: int, finding_code: int | None, include_uncertain: bool
) -> list[Release]:
    """Return the releases in one column, among one agent's `rows`. Most arrays here are indexed by code."""
    values = snapshot.codes[:, column].take(rows)
    runs = np.bincount(values)
    first, last = _first_positions(values, len(runs)), np.zeros(len(runs), np.intp)
    appeared_late = (
        runs > 0 if snapshot.is_judged else (first >= MIN_EARLIER_RUNS) & (runs >= MIN_COHORT_RUNS)
    )
    appeared_late[ABSENT] = False
    if not appeared_late.any():
        return []
    np.maximum.at(last, values, np.arange(len(rows)))
    first_run_at = snapshot.started[rows[np.minimum(first, len(rows) - 1)]]
    normal = ~snapshot.abnormal[rows]
    normal_runs = np.bincount(values[normal], minlength=len(runs))
    young = (normal_runs < _MAX_RELEASE_RUNS) & (first_run_at > snapshot.now - MAX_RELEASE_AGE)
    in_use = last > len(rows) - _UNUSED_AFTER_RUNS
    in_finding = (normal_runs < runs / 2) | (np.arange(len(runs)) == finding_code)
    accepted = np.bincount(values[snapshot.accepted[rows]], minlength=len(runs)) > runs / 2
    is_release = appeared_late & ~accepted & ((young & in_use) | in_finding)
    if not is_release.any():  # the test for being new is the costly one, so it comes last
        return []
    if snapshot.is_judged:
        is_release &= _new_in_all_runs(snapshot, int(snapshot.codes[rows[0], AGENT]), column)[: len(runs)]
    else:
        may_be_new = include_uncertain & (1 - first / len(rows) < _RECENT_SHARE)
        is_release &= may_be_new | _certainly_new(values, snapshot.sessions[rows], first, is_release)
    established = np.flatnonzero(~is_release[values] & normal)
    names = snapshot.history.dimensions
    related = [c for c, other in enumerate(names) if {names[column], other} <= set(_MODEL_DIMENSIONS)]
    releases = []
    for code in sorted(np.flatnonzero(is_release).tolist(), key=lambda code: -runs[code])[:_MAX_RELEASES]:
        before = established[established < first[code]][-_EARLIER_RUNS_USED:]
        if len(before) >= _min_runs(snapshot) // 2:
            # Take evenly spaced quantiles of the weights, which is a weighted sample without randomness.
            weights = np.cumsum(_traffic_lost(values[before], values[first[code] : last[code] + 1]))
            drawn = before[np.searchsorted(weights, (np.arange(_STAND_INS) + 0.5) / _STAND_INS * weights[-1])]
            stand_ins = snapshot.codes[rows[drawn]]
            agent, since, size = int(stand_ins[0, AGENT]), int(first_run_at[code]), int(runs[code])
            releases.append(Release(agent, column, code, since, size, stand_ins, related or [column]))
    return releases


def _traffic_lost(before: Ints, since: Ints) -> Floats:
    """Return, for each code in `before`, the fraction of its traffic share that it has lost `since`."""
    width = int(max(before.max(), since.max())) + 1
    share_before = np.bincount(before, minlength=width) / len(before)
    share_since = np.bincount(since, minlength=width) / len(since)
    lost: Floats = np.maximum(1 - share_since[before] / share_before[before], 0.01)
    return lost


class NewValueCounter:
    """Counts the runs that have values which were rare or absent when the predictor was fitted.

    A value of a release dimension is counted for each agent separately. Others are counted for the fleet.
    """

    def __init__(self, snapshot: Snapshot, distinct: Ints, counts: Ints) -> None:
        """`distinct` holds the snapshot's distinct rows of codes, and `counts` the runs that have each."""
        self._per_agent = np.isin(np.arange(snapshot.codes.shape[1]), snapshot.release_columns)
        hashes = self._hashes(distinct)
        runs = np.repeat(counts, hashes.shape[1])
        self._known = np.bincount(hashes.ravel(), runs, _HASH_SIZE) >= MIN_COHORT_RUNS
        self._counts: Counter[int] = Counter()
        self._variant_column = None if snapshot.is_judged else snapshot.variant_column
        self._runs = 0
        self._refit_runs = _REFIT_JUDGED_RUNS if snapshot.is_judged else _REFIT_RUNS

    def first_row_needing_refit(self, codes: Ints) -> int | None:
        """Return the first row at which a new value becomes common enough to matter. Nothing is recorded."""
        hashes = self._hashes(codes)
        rows, columns = np.nonzero(~self._known[hashes])
        counts: Counter[int] = Counter()
        # A variant's first runs get it in a revision, which is not counted here. So the rest count twice.
        weights = (1 + (columns == self._variant_column)).tolist()
        for row, value, weight in zip(rows.tolist(), hashes[rows, columns].tolist(), weights, strict=True):
            counts[value] += 1
            needed = max(self._refit_runs, _REFIT_SHARE * (self._runs + row))
            if weight * (counts[value] + self._counts[value]) >= needed:
                return int(row)
        return None

    def count(self, codes: Ints) -> None:
        hashes = self._hashes(codes)
        self._counts.update(hashes[~self._known[hashes]].tolist())
        self._runs += len(codes)
        if len(self._counts) > _MAX_COUNTED_VALUES:
            self._counts = Counter(dict(self._counts.most_common(_MAX_COUNTED_VALUES // 4)))

    def _hashes(self, codes: Ints) -> Ints:
        width = len(self._per_agent)
        codes = codes[:, :width].astype(np.int64)
        agents = codes[:, [AGENT]] * self._per_agent
        hashes: Ints = (codes * width + np.arange(width) + 40_503 * agents) % _HASH_SIZE
        return hashes
