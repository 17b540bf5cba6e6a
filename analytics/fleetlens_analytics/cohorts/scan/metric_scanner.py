"""Scans one metric: keeps its predictor fitted, screens new runs, and opens and updates its findings."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fleetlens_analytics.cohorts.metrics import Metric
from fleetlens_analytics.cohorts.scan.cohort_index import CohortIndex, distinct_rows, informative_columns
from fleetlens_analytics.cohorts.scan.confirmation import Change, FullTest, Unconfirmed
from fleetlens_analytics.cohorts.scan.findings import Measurement, to_finding
from fleetlens_analytics.cohorts.scan.follow_up import FollowUp
from fleetlens_analytics.cohorts.scan.history import History, members
from fleetlens_analytics.cohorts.scan.new_values import NewValueCounter, find_releases, matching_releases
from fleetlens_analytics.cohorts.scan.predictor import MIN_TRAINING_RUNS, Predictor, Shift
from fleetlens_analytics.cohorts.scan.screen import Residuals, Screen, Thresholds, directions
from fleetlens_analytics.cohorts.scan.snapshot import BETTER, WORSE, Snapshot, TrackedFinding
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_core.clock import MINUTE
from fleetlens_core.settings.analytics import CohortSettings

_REFIT_GROWTH = 0.5  # refit the predictor when the number of runs has grown by this share
_MAX_ACTIVE_FINDINGS = 25  # an operator cannot act on more, and each one needs its own predictor

# The screen's thresholds, in nats. They are lower than the full test's, because a CUSUM can show less
# evidence than the full test will find.
_SCREEN_SLACK = 6.0
_MIN_SCREEN_THRESHOLD = 5.0  # releases always get this one
# After a finding, the sums still include the runs that it explains. Without this rise in the thresholds, the
# same runs would raise another alarm at once.
_RAISE_AFTER_FINDING = 2.0

# These bound the memory of one call to the screen.
_MAX_SCREEN_SUMS = 400_000  # checks times cohorts
_MAX_SCREEN_ROWS = 20_000

# After this many recent full tests without a finding, each further one pauses the tests for longer.
_FAILED_TESTS_BEFORE_PAUSE = 6
_FAILED_TESTS_DECAY = 30 * MINUTE
_MAX_PAUSE = 20 * MINUTE
_MAX_LIKELY_CHANGES = 4

AlsoMoved = Callable[[Measurement], list[dict[str, Any]]]


@dataclass
class _Fit:
    """What the screen needs. It is all replaced at each refit."""

    predictor: Predictor
    settling_times: Floats
    index: CohortIndex
    new_values: NewValueCounter
    dimension_count: int


class MetricScanner:
    """Holds one metric's predictor, screens and findings. The scanner passes it new runs with `advance`."""

    def __init__(
        self, history: History, metric: Metric, settings: CohortSettings, also_moved: AlsoMoved
    ) -> None:
        self._history, self.metric, self._settings, self._also_moved = history, metric, settings, also_moved
        self.tracked: list[TrackedFinding] = []
        self.changed: set[TrackedFinding] = set()
        """The findings that have changed since the caller last cleared this set."""
        self._follow_ups: list[FollowUp] = []
        self._fit: _Fit | None = None
        self._screens: dict[int, Screen] = {}
        """One screen for each direction."""
        self._likely_changes: deque[tuple[dict[str, str], int, int]] = deque(maxlen=_MAX_LIKELY_CHANGES)
        """The cohort, onset and test time of recent changes that were likely but not confirmed."""
        self._runs_until_refit = 2 * MIN_TRAINING_RUNS
        self._failed_tests = 0.0
        self._last_failed_at = self._paused_until = 0

    def track(self, tracked: TrackedFinding, change: Change | None = None) -> None:
        self.tracked.append(tracked)
        if tracked.active:
            self._follow_ups.append(FollowUp(tracked, change))

    def discard_predictors(self) -> None:
        """Call this when the history's codes have changed, or when a finding has been accepted."""
        if self._fit:
            self._fit, self._runs_until_refit = None, 0
        self._discard_changes()

    def keep_screening(self, runs: int) -> None:
        """Call this when only the history's rows have changed, which the screen's predictor can outlast.

        It is kept for this many more runs, unless a refit is already due or a new value needs one.
        """
        if self._fit and self._runs_until_refit > 0:
            self._runs_until_refit = max(self._runs_until_refit, runs)
        self._discard_changes()

    def _discard_changes(self) -> None:
        self._follow_ups = [follow_up for follow_up in self._follow_ups if follow_up.tracked.active]
        for follow_up in self._follow_ups:
            follow_up.change = None

    def clear_screens(self) -> None:
        self._screens = {}

    def request_refit(self) -> None:
        self._runs_until_refit = 0

    def rough_shift(self, rows: Ints) -> Shift | None:
        """Measure these rows of the history with the screen's predictor. The result is not fit for a test."""
        if self._fit is None or self.metric.name not in self._history.metrics:
            return None
        history, predictor = self._history, self._fit.predictor
        values = history.metrics[self.metric.name].values[rows]
        rows, values = rows[~np.isnan(values)], values[~np.isnan(values)]
        if not len(rows):
            return None
        expected = predictor.predict(history.codes[rows], rows, history.started[rows])[0]
        variance = max(predictor.inflation * predictor.variance(expected).mean(), (values - expected).var())
        error = math.sqrt(variance / len(rows))
        return Shift(len(rows), len(rows), float(values.mean()), float(expected.mean()), error, 0, 0)

    def advance(self, rows: Ints, minutes: Ints, check_times: Ints, last_check: int) -> None:
        """Screen new rows of the history, which are sorted by the minute in which their value became known.

        `check_times` gives the time of each row's check. The rows are screened in chunks of whole minutes. A
        chunk ends early when a refit, a follow-up or a full test is due.
        """
        history = self._history
        if self.metric.bounded and not (
            self._follow_ups or (history.metrics[self.metric.name].values > 0).any()
        ):
            # Most rates stay at zero, and need no predictor until they rise.
            self._runs_until_refit -= len(rows)
            return
        done = 0
        while done < len(rows):
            has_new_dimension = self._fit and self._fit.dimension_count != len(history.dimensions)
            if self._runs_until_refit <= 0 or has_new_dimension:
                self._refit(int(check_times[done - 1]) if done else last_check)
            # Find the chunk's last row: the first one at which a refit or a follow-up is due.
            last = done + min(self._runs_until_refit, _MAX_SCREEN_ROWS) - 1
            if self._fit:
                refit_row = self._fit.new_values.first_row_needing_refit(history.codes[rows[done : last + 1]])
                last = last if refit_row is None else done + refit_row
            for follow_up in self._follow_ups:
                last = min(last, max(int(np.searchsorted(check_times, follow_up.due_at)), done))
            end = int(np.searchsorted(minutes, minutes[min(last, len(rows) - 1)], side="right"))
            end = done + self._screen(rows[done:end], minutes[done:end], check_times[done:end])
            self._runs_until_refit -= end - done
            if self._fit:
                if refit_row is not None and done + refit_row < end:
                    self._runs_until_refit = 0
                self._fit.new_values.count(history.codes[rows[done:end]])
            done = end
            self._update_findings(int(check_times[done - 1]))

    def _snapshot(self, now: int, *, settled_only: bool = True) -> Snapshot:
        settling_times = self._fit.settling_times if self._fit and settled_only else None
        return Snapshot(self._history, self.metric, self._settings, now, self.tracked, settling_times)

    def _refit(self, now: int) -> None:
        """Fit a new predictor, and replace the screens with ones that cover the current cohorts."""
        snapshot = self._snapshot(now, settled_only=False)
        self._runs_until_refit = max(int(_REFIT_GROWTH * len(snapshot)), MIN_TRAINING_RUNS)
        releases, training = find_releases(snapshot, include_uncertain=True), np.ones(len(snapshot), bool)
        # Do not train on a change that is likely but not yet confirmed. The predictor would learn it as
        # normal, and the screen would stop seeing it. Give it as long again to be confirmed: a change that
        # began at 10:00 and was tested at 10:20 is left out of every refit until 10:40.
        for cohort, onset, tested_at in self._likely_changes:
            if now - tested_at < tested_at - onset:
                inside = members(snapshot.codes, self._history.encode_cohort(cohort))
                training &= ~(inside & (snapshot.started >= onset))
        if not Predictor.can_fit(snapshot, training, releases):
            self._fit = None
            return
        predictor = Predictor(snapshot, training, releases)
        distinct, group = distinct_rows(snapshot.codes)
        counts = np.bincount(group)
        index = CohortIndex(distinct, counts, informative_columns(distinct, snapshot.columns))
        settling_times = predictor.settling_times(snapshot)
        new_values = NewValueCounter(snapshot, distinct, counts)
        self._fit = _Fit(predictor, settling_times, index, new_values, distinct.shape[1])
        for direction in directions(self.metric.name):
            thresholds = self._thresholds(direction).for_any_onset + index.penalties - _SCREEN_SLACK
            for release in releases if direction == WORSE else ():
                one_run = snapshot.codes[release.members(snapshot.codes)][:1]
                for number in index.numbers_for(one_run)[0].tolist():
                    if matching_releases(index.cohort(number), [release]):
                        thresholds[number] = _MIN_SCREEN_THRESHOLD
            thresholds = np.maximum(thresholds, _MIN_SCREEN_THRESHOLD)
            screen = Screen(self._history, index, thresholds, self.metric.bounded)
            if direction in self._screens:
                screen.continue_from(self._screens[direction])
            self._screens[direction] = screen

    def _screen(self, rows: Ints, minutes: Ints, check_times: Ints) -> int:
        """Screen rows until a cohort passes its threshold, and test that cohort. Return the rows used."""
        fit, history = self._fit, self._history
        if fit is None:
            return len(rows)
        # There is one check for each minute that has rows: minutes [7, 7, 9, 12] give checks [0, 0, 1, 2].
        checks: Ints = np.cumsum(np.diff(minutes, prepend=minutes[0]) > 0, dtype=np.int64)
        count = int(np.searchsorted(checks, max(_MAX_SCREEN_SUMS // len(fit.index), 1)))
        rows, checks = rows[:count], checks[:count]
        values = history.metrics[self.metric.name].values[rows]
        rate_is_zero = self.metric.bounded and not values.any() and len(self._screens) == 1
        if rate_is_zero and self._screens[WORSE].all_sums_zero:
            return count
        codes, started, predictor = history.codes[rows], history.started[rows], fit.predictor
        expected, in_release = predictor.predict(codes, rows, started)
        cohorts, alarms = fit.index.numbers_for(codes), {}
        first_unpaused = int(np.searchsorted(check_times[:count], self._paused_until))
        for direction, screen in self._screens.items():
            # An improvement in a release is not suspicious.
            ignored = in_release & (direction == BETTER)
            counted = self._outside_findings(codes, started, direction) & ~ignored
            weights = counted / predictor.inflation
            excess = direction * (values - expected) * weights
            variance = predictor.variance(expected) * weights
            alarm = screen.find_alarm(
                Residuals(checks, cohorts, excess, variance), int(checks[min(first_unpaused, count - 1)])
            )
            if alarm and check_times[count - 1] >= self._paused_until:
                alarms[direction] = alarm
        last = min((check for check, _ in alarms.values()), default=int(checks[-1]))
        count = int(np.searchsorted(checks, last, side="right"))
        for screen in self._screens.values():
            screen.advance_to(last)
        for direction, (check, number) in alarms.items():
            if check == last:
                self._run_full_test(direction, fit, number, int(check_times[count - 1]))
        return count

    def _outside_findings(self, codes: Ints, started: Ints, direction: int) -> Mask:
        """Return the runs that no finding explains yet. An improvement does not explain a regression."""
        outside = np.ones(len(codes), bool)
        for tracked in self.tracked:
            if tracked.direction >= direction:
                outside &= ~tracked.covers(self._history, codes, started)
        return outside

    def _run_full_test(self, direction: int, fit: _Fit, cohort_number: int, now: int) -> None:
        snapshot = self._snapshot(now)
        result: Change | Unconfirmed = Unconfirmed(math.inf)
        if len(snapshot) > MIN_TRAINING_RUNS and len(self._follow_ups) < _MAX_ACTIVE_FINDINGS:
            test = FullTest(snapshot, direction, self._thresholds(direction), snapshot.testable(direction))
            result = test.run(fit.index.cohort(cohort_number), fit.predictor)
        if isinstance(result, Change):
            self._open_finding(snapshot, result)
            self._screens[direction].raise_thresholds(_RAISE_AFTER_FINDING)
            self._failed_tests = 0
        else:
            self._back_off(direction, result, now)

    def _back_off(self, direction: int, result: Unconfirmed, now: int) -> None:
        """Delay the next full test, after one that confirmed nothing.

        A small drift makes the screen raise one alarm after another. Pauses limit the cost of the tests, and
        an earlier refit ends the alarms.
        """
        # Wait for 60% of the evidence that the test lacked, but for at least 0.7 and at most 8 nats.
        self._screens[direction].raise_thresholds(min(max(0.6 * result.missing_evidence, 0.7), 8))
        # A failed test counts as 1 towards a pause. If further evidence would not have helped, it counts as 2
        # for a bounded metric, such as a rate, and as 6 for any other metric.
        weight = 1 if math.isfinite(result.missing_evidence) else 2 if self.metric.bounded else 6
        decay = math.exp((self._last_failed_at - now) / _FAILED_TESTS_DECAY)
        self._failed_tests, self._last_failed_at = self._failed_tests * decay + weight, now
        pause = max(self._failed_tests - _FAILED_TESTS_BEFORE_PAUSE, 0) * MINUTE / 2
        self._paused_until = now + int(min(pause, _MAX_PAUSE))
        if result.likely_change:
            self._likely_changes.append((*result.likely_change, now))
        else:
            self._runs_until_refit = int(self._runs_until_refit * 0.8)

    def _open_finding(self, snapshot: Snapshot, change: Change) -> None:
        inside = members(snapshot.codes, change.attribution.cohort)
        rows = inside & (snapshot.started >= change.onset) & snapshot.testable(change.direction)
        measurement = Measurement(snapshot, change, change.shift, rows, change.predictor.expected)
        for follow_up in self._follow_ups:
            tracked = follow_up.tracked
            covered = tracked.covers(self._history, snapshot.codes, snapshot.started)
            concurrent = tracked.direction == change.direction and change.onset <= tracked.finding.detected_at
            if concurrent and (covered & inside).sum() > 0.9 * covered.sum():
                # An earlier finding named only the worst part of this change, so widen that finding.
                onset = min(change.onset, tracked.onset)
                tracked.finding = to_finding(measurement, self._also_moved(measurement), tracked.finding)
                tracked.finding.onset = onset
                follow_up.change = None
                self.changed.add(tracked)
                return
        tracked = TrackedFinding(to_finding(measurement, self._also_moved(measurement), None))
        self.track(tracked, change)
        self.changed.add(tracked)

    def _update_findings(self, now: int) -> None:
        for follow_up in [follow_up for follow_up in self._follow_ups if follow_up.due_at <= now]:
            tracked = follow_up.tracked
            measurement, ending = follow_up.measure(self._snapshot(now), self._thresholds(tracked.direction))
            if measurement is None:
                continue
            if ending or measurement.shift.runs != tracked.finding.cohort_runs:
                tracked.finding = to_finding(measurement, self._also_moved(measurement), tracked.finding)
                self.changed.add(tracked)
            if ending:
                tracked.resolve(ending.resolution, ending.at, now)
                self._follow_ups.remove(follow_up)

    def _thresholds(self, direction: int) -> Thresholds:
        return Thresholds(self._settings, self._history.metrics, self.metric.name, direction)
