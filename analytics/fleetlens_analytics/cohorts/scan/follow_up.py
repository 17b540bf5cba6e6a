"""Follows an active finding: refines its cohort, updates its figures, and detects when the change ends."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fleetlens_analytics.cohorts.scan.attribution import Attribution
from fleetlens_analytics.cohorts.scan.confirmation import Change, FullTest, Onset
from fleetlens_analytics.cohorts.scan.findings import Measurement
from fleetlens_analytics.cohorts.scan.history import AGENT, members
from fleetlens_analytics.cohorts.scan.predictor import Predictor, measure_shift
from fleetlens_analytics.cohorts.scan.screen import Thresholds
from fleetlens_analytics.cohorts.scan.snapshot import Resolution, Snapshot, TrackedFinding
from fleetlens_analytics.statistics import Floats, Mask
from fleetlens_core.clock import HOUR, MINUTE

_MIN_INTERVAL, _MAX_INTERVAL = 3 * MINUTE, 15 * MINUTE  # between updates; older findings get fewer
_REFIT_GROWTH_FACTOR = 1.6
_REFIT_INTERVAL = 3 * HOUR
# The cohort is searched for again until the change is this many times as old as it was when it was detected.
# After that, more runs no longer change the answer.
_SEARCH_UNTIL_AGE_FACTOR = 10
_RECOVERY_EVIDENCE = 11.0  # nats; a cohort that has not recovered reaches this about once in 60,000 updates
# A release counts as rolled back after this long without runs, if it would have had this many in that time.
_ROLLBACK_IDLE_TIME = 20 * MINUTE
_ROLLBACK_MISSING_RUNS = 100


class Ending(NamedTuple):
    resolution: Resolution
    at: int
    """The start time of the last affected run."""


class FollowUp:
    def __init__(self, tracked: TrackedFinding, change: Change | None) -> None:
        self.tracked = tracked
        self.change = change
        """None if the change's predictor has to be fitted again."""
        self._fitted_at = tracked.finding.detected_at
        self._runs_at_fit = change.shift.runs if change else 0
        self.due_at = tracked.finding.detected_at + _MIN_INTERVAL

    def measure(self, snapshot: Snapshot, thresholds: Thresholds) -> tuple[Measurement | None, Ending | None]:
        """Return the change's current figures, and its ending if it has ended. Schedule the next update."""
        tracked, now = self.tracked, snapshot.now
        self.due_at = now + min(max((now - tracked.onset) // 10, _MIN_INTERVAL), _MAX_INTERVAL)
        testable = snapshot.testable(tracked.direction, for_finding=tracked)
        runs = int((tracked.covers(snapshot.history, snapshot.codes, snapshot.started) & testable).sum())
        stale = now - self._fitted_at > _REFIT_INTERVAL or runs > _REFIT_GROWTH_FACTOR * self._runs_at_fit
        if self.change is None or stale:
            self.change = self._refit(snapshot, thresholds, testable)
            self._fitted_at, self._runs_at_fit = now, runs
        if (change := self.change) is None:
            return None, None
        inside = members(snapshot.codes, change.attribution.cohort)
        rows = inside & testable & (snapshot.started >= change.onset)
        if not rows.any():
            return None, None
        expected = _predict(snapshot, change.predictor, inside)
        ending = _recovery(snapshot, change, rows, expected) or self._rollback(
            snapshot, change, rows, testable
        )
        if ending and (rows & (snapshot.started <= ending.at)).any():
            rows &= snapshot.started <= ending.at
        shift = measure_shift(snapshot, rows, expected, change.predictor, change.shift.uncertainty)
        return Measurement(snapshot, change, shift, rows, expected), ending

    def _refit(self, snapshot: Snapshot, thresholds: Thresholds, testable: Mask) -> Change | None:
        """Measure the change with a new predictor. While the finding is young, also look for a better cohort.

        The result keeps the evidence and the threshold of the test that opened the finding.
        """
        tracked, history = self.tracked, snapshot.history
        cohort, evidence = history.encode_cohort(tracked.finding.cohort), tracked.finding.evidence
        test = FullTest(snapshot, tracked.direction, thresholds, testable, finding_cohort=cohort)
        others = [history.encode_cohort(other) for other in evidence["cannot_tell_from"]]
        current = Attribution(cohort, 0, 0, [other for other in others if min(other.values()) >= 0])
        onset, change = Onset(tracked.onset, 0, 0), None
        releases, before = test.releases_at(tracked.onset), snapshot.started < tracked.onset
        time_to_detect = tracked.finding.detected_at - tracked.onset
        young = snapshot.now - tracked.onset < _SEARCH_UNTIL_AGE_FACTOR * time_to_detect
        if young and Predictor.can_fit(snapshot, before, releases):
            past = Predictor(snapshot, before, releases, tracked.onset)
            located = test.locate(past, past.expected, onset)
            if located and _is_same_change(snapshot, tracked, located[0]):
                decision = test.decide(*located)
                change = decision if isinstance(decision, Change) else None
                if change and change.onset > tracked.finding.detected_at:
                    # A change cannot begin after it was detected, so keep only the cohort.
                    change = test.measure(change.attribution, onset)
        change = change or test.measure(current, onset)
        return change and replace(
            change, evidence=evidence["log_likelihood_ratio"], threshold=evidence["threshold"]
        )

    def _rollback(self, snapshot: Snapshot, change: Change, rows: Mask, testable: Mask) -> Ending | None:
        """Return an ending if the cohort is a release that its agents stopped using, and they are healthy."""
        last_run_at = int(snapshot.started[rows][-1])
        is_release = bool(self.tracked.finding.evidence["compared_with"])
        if not is_release or snapshot.now - last_run_at < _ROLLBACK_IDLE_TIME:
            return None
        same_agents = np.isin(snapshot.codes[:, AGENT], snapshot.codes[rows, AGENT])
        same_agents &= snapshot.started >= change.onset
        since = same_agents & testable & (snapshot.started > last_run_at)
        missing_runs = since.sum() * rows.sum() / (same_agents & ~since).sum()
        if missing_runs < _ROLLBACK_MISSING_RUNS:
            return None
        after = measure_shift(
            snapshot, since, _predict(snapshot, change.predictor, since), change.predictor, 0
        )
        tolerance = max(snapshot.min_effect, abs(change.shift.excess) / 3)
        healthy = change.direction * after.excess + after.error < tolerance
        return Ending(Resolution.ROLLED_BACK, last_run_at) if healthy else None


def _predict(snapshot: Snapshot, predictor: Predictor, rows: Mask) -> Floats:
    """Return an array for the whole snapshot, with the expected values of `rows` and zeros elsewhere."""
    expected = np.zeros(len(snapshot))
    expected[rows] = predictor.predict(snapshot.codes[rows], snapshot.rows[rows], snapshot.started[rows])[0]
    return expected


def _is_same_change(snapshot: Snapshot, tracked: TrackedFinding, found: Attribution) -> bool:
    """Return True if `found` shares enough runs with the finding to be a better name for the same change."""
    old = tracked.covers(snapshot.history, snapshot.codes, snapshot.started)
    new = members(snapshot.codes, found.cohort) & (snapshot.started >= tracked.onset)
    return bool((old & new).sum() > 0.25 * min(old.sum(), new.sum()))


def _recovery(snapshot: Snapshot, change: Change, rows: Mask, expected: Floats) -> Ending | None:
    """Return an ending if the cohort's latest runs are back at the expected level.

    Method: a CUSUM with a normal likelihood, for the latest runs being as expected against their being as bad
    as before. Their mean must also be close to the expected one, so a partial recovery is not enough.
    """
    excess = change.direction * (snapshot.values[rows] - expected[rows])
    effect = max(change.direction * change.shift.excess, snapshot.min_effect)
    level = float(expected[rows].mean())
    halfway = np.clip(level + change.direction * effect / 2, 0, 1)
    variance = float(change.predictor.variance(np.array([level, halfway])).max())
    variance = max(variance * change.predictor.inflation, float(excess[-200:].var()))
    # For each run, the evidence that the recovery began with it.
    evidence = np.cumsum((effect / 2 - excess)[::-1])[::-1] * effect / variance
    start = int(evidence.argmax())
    since = excess[start:]
    close_to_expected = since.mean() + np.sqrt(variance / len(since)) < max(snapshot.min_effect, effect / 4)
    if evidence[start] > _RECOVERY_EVIDENCE and close_to_expected:
        return Ending(Resolution.RECOVERED, int(snapshot.started[rows][max(start - 1, 0)]))
    return None
