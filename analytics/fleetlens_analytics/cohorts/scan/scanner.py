"""Scans all metrics. It does no I/O: frames of runs go in, and findings come out."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.metrics import SCORE, metric_named
from fleetlens_analytics.cohorts.scan.findings import Measurement, effect_fields
from fleetlens_analytics.cohorts.scan.history import Arrivals, History
from fleetlens_analytics.cohorts.scan.metric_scanner import MetricScanner
from fleetlens_analytics.cohorts.scan.snapshot import Resolution, TrackedFinding
from fleetlens_analytics.cohorts.score_units import ScoreUnit
from fleetlens_analytics.cohorts.wording import summary
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.finding import Finding
from fleetlens_core.settings.analytics import CohortSettings
from fleetlens_core.settings.judges import JudgeSettings
from fleetlens_core.settings.symptoms import SymptomSettings

_REPLAYED_SHARE = 0.25  # after a restart, the newest runs are screened again to rebuild the screen's sums
_ALSO_MOVED_ERRORS = 4.0  # standard errors by which another metric must move to be mentioned in a finding
_ALSO_MOVED_MAX_RUNS = 3_000
_MAX_RESOLVED_PER_METRIC = 200
# A very large fleet fills the history every few seconds. Fitting every predictor again each time would cost
# several times as much as screening the runs.
_MIN_TIME_BETWEEN_REFITS = 2 * MINUTE
_GRADER = "grader"  # the key in a finding's evidence, if settings define its metric


class Scanner:
    """Holds the history of runs, and one `MetricScanner` for each metric."""

    def __init__(
        self,
        settings: CohortSettings,
        findings: Iterable[Finding] = (),
        judges: Iterable[JudgeSettings] = (),
        symptoms: SymptomSettings | None = None,
        unit_of: Callable[[str], ScoreUnit | None] = lambda metric: None,
    ) -> None:
        """`findings` are those of earlier scans, oldest first. `unit_of` gives a score's scale."""
        self._unit_of = unit_of
        self._settings = settings
        self._graders = {SCORE + judge.name: judge.grader for judge in judges}
        if symptoms and symptoms.grader:
            self._graders |= dict.fromkeys(symptoms.graded_metrics, symptoms.grader)
        self._history = History(settings.history_runs)
        self._scanners: dict[str, MetricScanner] = {}
        self._last_check = 0
        self._recoded_at = 0, 0
        """By the clock, and by the runs' own times. Only one of them moves in a backfill."""
        for finding in findings:
            self._scanner_for(finding.metric).track(TrackedFinding(finding))

    def observe(self, runs: pl.DataFrame, now: int) -> list[Finding]:
        """Add closed runs, new or revised, and return the findings that are new or have changed.

        The cohorts are checked after each minute in which a value became known. Minutes are counted by the
        runs' own times, so a backfill is scanned as live traffic would have been. No run may end after `now`.
        `frames.py` describes the columns.
        """
        self._advance(self._history.add(runs), now)
        onsets = {
            each.onset for scanner in self._scanners.values() for each in scanner.tracked if each.active
        }
        if self._history.shrink_if_full(self._last_check, onsets):
            self._after_shrinking(now)
        return self._take_changed()

    def restore(self, runs: pl.DataFrame, now: int) -> list[Finding]:
        """Add runs that an earlier scanner has already checked. Only the newest are screened again."""
        arrivals = self._history.add(runs)
        if len(arrivals.rows):
            self._last_check = int(arrivals.known_at[-1])
            for name in self._history.metrics:
                self._scanner_for(name).request_refit()
            newest = slice(int(len(arrivals.rows) * (1 - _REPLAYED_SHARE)), None)
            is_new = {name: mask[newest] for name, mask in arrivals.is_new.items()}
            self._advance(Arrivals(arrivals.rows[newest], arrivals.known_at[newest], is_new), now)
        return self._take_changed()

    def accept(self, finding_id: str, now: int) -> list[Finding]:
        """Resolve a finding, and treat the level that it reports as the cohort's normal level from now on."""
        for scanner in self._scanners.values():
            for tracked in scanner.tracked:
                if tracked.finding.id == finding_id and not tracked.accepted:
                    ended_at = max(self._last_check, tracked.finding.detected_at)
                    tracked.resolve(Resolution.ACCEPTED, ended_at, now)
                    scanner.changed.add(tracked)
                    scanner.discard_predictors()
                    scanner.clear_screens()
        return self._take_changed()

    def end_findings_of_other_graders(self, now: int) -> list[Finding]:
        """Resolve the findings that a judge gave before its model or question changed, or it was removed.

        The same goes for changed symptom settings.
        The scan no longer gets that grader's scores, so it could never see these findings recover.
        """
        for name, scanner in list(self._scanners.items()):
            grader = self._graders.get(name)
            if all(each.finding.evidence.get(_GRADER) == grader for each in scanner.tracked):
                continue
            del self._scanners[name]
            replacement = self._scanner_for(name)
            for tracked in scanner.tracked:
                if tracked.finding.evidence.get(_GRADER) == grader:
                    replacement.track(tracked)
                elif tracked.active:
                    tracked.resolve(Resolution.GRADER_CHANGED, now, now)
                    replacement.changed.add(tracked)
        return self._take_changed()

    def _after_shrinking(self, now: int) -> None:
        if max(now - self._recoded_at[0], self._last_check - self._recoded_at[1]) >= _MIN_TIME_BETWEEN_REFITS:
            self._recoded_at = now, self._last_check
            self._history.drop_unused_values()
            for scanner in self._scanners.values():
                scanner.discard_predictors()
        else:
            for scanner in self._scanners.values():
                scanner.keep_screening(self._settings.history_runs)
        self._forget_resolved()

    def _advance(self, arrivals: Arrivals, now: int) -> None:
        minutes = arrivals.known_at // MINUTE
        # A value is checked at the end of its minute, but never before the last check or after `now`.
        last_check = self._last_check
        check_times = np.minimum(np.maximum((minutes + 1) * MINUTE, last_check), max(now, last_check))
        for name, new in arrivals.is_new.items():
            if new.any():
                self._scanner_for(name).advance(
                    arrivals.rows[new], minutes[new], check_times[new], last_check
                )
        self._last_check = int(check_times.max(initial=last_check))

    def _scanner_for(self, name: str) -> MetricScanner:
        if name not in self._scanners:
            metric = metric_named(name)
            self._scanners[name] = MetricScanner(self._history, metric, self._settings, self._also_moved)
        return self._scanners[name]

    def _take_changed(self) -> list[Finding]:
        changed = [tracked.finding for scanner in self._scanners.values() for tracked in scanner.changed]
        for scanner in self._scanners.values():
            scanner.changed.clear()
        for finding in changed:
            finding.summary = finding.summary or summary(finding, self._unit_of(finding.metric))
            resolution = finding.evidence.get("resolution")
            if finding.metric in self._graders and resolution != Resolution.GRADER_CHANGED:
                finding.evidence[_GRADER] = self._graders[finding.metric]
        return sorted(changed, key=lambda finding: (finding.detected_at, finding.id))

    def _forget_resolved(self) -> None:
        """Drop resolved findings whose cohorts have left the history, and metrics that have left it."""
        history = self._history
        for name, scanner in list(self._scanners.items()):
            active = [tracked for tracked in scanner.tracked if tracked.active]
            resolved = [
                tracked
                for tracked in scanner.tracked
                if not tracked.active and tracked.members(history, history.codes).any()
            ]
            scanner.tracked = resolved[-_MAX_RESOLVED_PER_METRIC:] + active
            if not scanner.tracked and name not in history.metrics:
                del self._scanners[name]

    def _also_moved(self, measurement: Measurement) -> list[dict[str, Any]]:
        """Return the other metrics that have clearly changed in the same runs."""
        snapshot = measurement.snapshot
        rows = snapshot.rows[measurement.rows][:_ALSO_MOVED_MAX_RUNS]
        moved = []
        for name, scanner in self._scanners.items():
            shift = scanner.rough_shift(rows) if name != snapshot.metric.name else None
            min_effect = scanner.metric.least_effect(self._settings)
            if shift and abs(shift.excess) > max(_ALSO_MOVED_ERRORS * shift.error, min_effect):
                moved.append({"metric": name, **effect_fields(scanner.metric, shift)})
        return moved
