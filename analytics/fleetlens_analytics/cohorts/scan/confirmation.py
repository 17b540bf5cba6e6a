"""The full test, which runs after an alarm from the screen.

It has three parts. `locate` finds the cohort and the onset. `measure` computes the evidence with a predictor
that has not seen the affected runs. `decide` checks that the evidence and the effect are large enough.

Method: a Shiryaev-Roberts statistic, which is the likelihood ratio summed over all possible onsets. It
assumes that sessions are independent, given their dimensions. `Thresholds` states the rate of false alarms.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy

from fleetlens_analytics.cohorts.metrics import LATENCY
from fleetlens_analytics.cohorts.scan.attribution import Attribution, CohortSearch
from fleetlens_analytics.cohorts.scan.history import Cohort, members
from fleetlens_analytics.cohorts.scan.new_values import Release, find_releases, matching_releases
from fleetlens_analytics.cohorts.scan.predictor import MIN_TRAINING_RUNS, Predictor, Shift, measure_shift
from fleetlens_analytics.cohorts.scan.screen import Thresholds
from fleetlens_analytics.cohorts.scan.snapshot import BETTER, WORSE, Snapshot
from fleetlens_analytics.statistics import Floats, Mask
from fleetlens_analytics.statistics.sequential import onset_profile
from fleetlens_core.clock import HOUR, MINUTE

MIN_SESSIONS = 8
# With less evidence than this share of the threshold, fitting another predictor is wasted work.
_PROMISING_SHARE = 0.45
# The screen's predictor may have learned part of a change, and so show only this share of it.
_VISIBLE_SHARE = 0.7
# An hour's drift is scaled by runs / (runs + this), because a mean of few runs is mostly noise.
_DRIFT_PRIOR_RUNS = 800
_MAX_SEARCH_RUNS = 20_000  # the cohort is clear long before this
_RELEASE_ONSET_BONUS = 5.0  # nats by which another onset must beat the first run of a release
STANDS_OUT_ERRORS = 2.5  # standard errors by which a cohort must differ from the other runs of the same time
# A change that does not stand out from other runs of the same time may be a daily cycle that has not been
# learned yet. It must be this many times the minimum effect. Latency needs more, as it varies most with load.
NO_CONTROL_FACTOR = 2
_NO_CONTROL_LATENCY_FACTOR = 3


@dataclass(frozen=True)
class Onset:
    at: int
    peak_evidence: float
    """The evidence for a change that began at this time, if the predictions were exact."""
    log_width: float
    """The log of how many start minutes fit about as well as this one. Add it to the evidence for this
    minute to get the evidence for a change at any of them."""
    is_release_start: bool = False


@dataclass(frozen=True)
class Change:
    attribution: Attribution
    direction: int
    onset: int
    predictor: Predictor
    """Fitted without the cohort's runs since the onset."""
    shift: Shift
    evidence: float
    threshold: float


@dataclass(frozen=True)
class Unconfirmed:
    """The result of a test that does not lead to a finding."""

    missing_evidence: float
    """In nats. It is infinite if more evidence would not help."""
    likely_change: tuple[dict[str, str], int] | None = None
    """The cohort and onset of a likely change, which the screen's predictor must not learn as normal."""


class FullTest:
    def __init__(
        self,
        snapshot: Snapshot,
        direction: int,
        thresholds: Thresholds,
        testable: Mask,
        finding_cohort: Cohort | None = None,
    ) -> None:
        """`finding_cohort` is given when an existing finding is tested again."""
        self._snapshot, self._direction = snapshot, direction
        self._thresholds, self._testable, self._finding_cohort = thresholds, testable, finding_cohort

    def run(self, alarmed: Cohort, screen_predictor: Predictor) -> Change | Unconfirmed:
        """Test a cohort for which the screen raised an alarm. The result may name a different cohort."""
        snapshot = self._snapshot
        rows = members(snapshot.codes, alarmed) & self._testable
        expected, in_release = screen_predictor.predict(snapshot.codes, snapshot.rows, snapshot.started)
        onset = self._find_onset(alarmed, rows, expected, screen_predictor)
        may_be_release = self._direction == WORSE and (rows & in_release).any()
        needed = self._release_threshold() if may_be_release else self._thresholds.for_any_onset
        if onset is None or onset.peak_evidence < _PROMISING_SHARE * needed:
            return Unconfirmed(needed - (onset.peak_evidence if onset else 0))
        if self._is_small_drift(rows, expected, onset):
            return Unconfirmed(math.inf)
        releases = self.releases_at(onset.at)
        if not Predictor.can_fit(snapshot, before := self._normal_before(onset.at), releases):
            return Unconfirmed(needed)
        past = Predictor(snapshot, before, releases, onset.at)
        expected, result = past.expected, Unconfirmed(needed)
        # A wide change that is too small to report could hide a narrow one. So subtract it and search again.
        for _ in range(2):
            located = self.locate(past, expected, onset)
            if located is None or located[0].evidence < _PROMISING_SHARE * needed:
                break
            attribution, located_onset = located
            decision = self.decide(attribution, located_onset)
            if isinstance(decision, Change) or math.isfinite(decision.missing_evidence):
                return decision
            result = decision
            wide = members(snapshot.codes, attribution.cohort) & (snapshot.started >= located_onset.at)
            expected = expected + wide * (snapshot.values - expected)[wide & self._testable].mean()
            expected = np.clip(expected, 1e-4, 1 - 1e-4) if snapshot.metric.bounded else expected
        return result

    def releases_at(self, onset: int) -> list[Release]:
        """Return the releases that had too few runs before `onset` to be predicted from their own past."""
        snapshot = self._snapshot
        earlier = snapshot.codes[: np.searchsorted(snapshot.started, onset)]
        releases = find_releases(snapshot, self._finding_cohort)
        return [release for release in releases if release.members(earlier).sum() < release.runs / 2]

    def locate(self, past: Predictor, expected: Floats, onset: Onset) -> tuple[Attribution, Onset] | None:
        """Return the most likely cohort and onset. Each depends on the other, so they are found in turn."""
        snapshot, found = self._snapshot, None
        usable = self._usable_with(past)
        for _ in range(2):
            window = past.predictable(usable & (snapshot.started >= onset.at))
            window &= np.cumsum(window) <= _MAX_SEARCH_RUNS
            if not window.any():
                break
            noise = past.inflation * (1 + window.sum() / past.training.sum())
            search = CohortSearch(snapshot, window, expected, self._direction, noise, past.releases)
            attribution = search.best(self._finding_cohort)
            if attribution is None:
                break
            rows = members(snapshot.codes, attribution.cohort) & usable
            refined = self._find_onset(attribution.cohort, rows, expected, past)
            if refined is None:
                break
            found = attribution, refined
            if abs(refined.at - onset.at) < (snapshot.now - onset.at) / 10:
                break
            onset = refined
        return found

    def measure(self, attribution: Attribution, onset: Onset) -> Change | None:
        """Compare the cohort's runs since the onset with all other runs. Return None if there are too few."""
        snapshot, releases = self._snapshot, self.releases_at(onset.at)
        inside = members(snapshot.codes, attribution.cohort) & ~self._normal_before(onset.at)
        if not Predictor.can_fit(snapshot, ~inside, releases):
            return None
        predictor = Predictor(snapshot, ~inside, releases, onset.at)
        rows = predictor.predictable(inside & self._usable_with(predictor))
        if not rows.any():
            return None
        shift = measure_shift(snapshot, rows, predictor.expected, predictor, predictor.uncertainty(rows))
        evidence = shift.evidence if self._direction * shift.excess > 0 else 0.0
        threshold = self._thresholds.for_any_onset + attribution.penalty
        if onset.is_release_start and self._direction == WORSE:
            threshold = min(threshold, self._release_threshold())
        else:
            evidence += onset.log_width
        return Change(attribution, self._direction, onset.at, predictor, shift, evidence, threshold)

    def decide(self, attribution: Attribution, onset: Onset) -> Change | Unconfirmed:
        """Confirm the change if its evidence passes the threshold and its effect is clearly large enough."""
        change = self.measure(attribution, onset)
        if change is None:
            return Unconfirmed(self._thresholds.for_any_onset)
        shift, min_effect = change.shift, self._snapshot.min_effect
        effect = self._direction * shift.excess
        if change.evidence < change.threshold or shift.effective_sessions < MIN_SESSIONS:
            likely = change.evidence > _PROMISING_SHARE * change.threshold and effect > 2 * min_effect
            likely_change = self._snapshot.history.decode_cohort(attribution.cohort), onset.at
            return Unconfirmed(max(change.threshold - change.evidence, 0), likely_change if likely else None)
        stands_out = self._stands_out(change)
        if not stands_out:
            min_effect = self._min_effect_without_control()
        # The effect must exceed the minimum by two standard errors, or by three if it does not stand out.
        if effect - (2 if stands_out else 3) * shift.error >= min_effect:
            return change
        # More runs will shrink the error. That helps only if the effect is well above the minimum.
        return Unconfirmed(0 if effect > 1.3 * min_effect else math.inf)

    def _usable_with(self, predictor: Predictor) -> Mask:
        """Return the testable runs. An improvement in a release is not suspicious, so it does not count."""
        return self._testable & ~(predictor.in_release & (self._direction == BETTER))

    def _is_small_drift(self, rows: Mask, expected: Floats, onset: Onset) -> bool:
        """Return True if the cohort has only drifted a little with the fleet. This check needs no new fit."""
        snapshot = self._snapshot
        window = self._testable & (snapshot.started >= onset.at)
        excess, inside = self._direction * (snapshot.values - expected)[window], rows[window]
        if not inside.any():
            return False
        effect = float(excess[inside].mean())
        beyond_others = 0 if inside.mean() > 0.95 else effect - float(excess[~inside].mean())
        return (
            beyond_others < _VISIBLE_SHARE * snapshot.min_effect
            and effect < _VISIBLE_SHARE * self._min_effect_without_control()
        )

    def _min_effect_without_control(self) -> float:
        factor = _NO_CONTROL_LATENCY_FACTOR if self._snapshot.metric.name == LATENCY else NO_CONTROL_FACTOR
        return factor * self._snapshot.min_effect

    def _stands_out(self, change: Change) -> bool:
        """Return True if the cohort has changed clearly more than the other runs of the same time."""
        snapshot, predictor, shift = self._snapshot, change.predictor, change.shift
        other_rows = predictor.training & (snapshot.started >= change.onset)
        if other_rows.sum() < max(shift.runs / 20, 3 * MIN_SESSIONS):
            return False
        others = measure_shift(snapshot, other_rows, predictor.expected, predictor, 0)
        effect, others_effect = self._direction * shift.excess, self._direction * others.excess
        min_gap = max(STANDS_OUT_ERRORS * math.hypot(shift.error, others.error), snapshot.min_effect)
        # Discount the part of the effect that the other runs clearly share. Evidence grows with its square.
        own_share = 1 - max(others_effect - others.error, 0) / effect
        return bool(
            effect - max(others_effect, 0) > min_gap and change.evidence * own_share**2 >= change.threshold
        )

    def _find_onset(self, cohort: Cohort, rows: Mask, expected: Floats, predictor: Predictor) -> Onset | None:
        """Return the most likely onset for the cohort's `rows`, preferring the first run of a release."""
        snapshot = self._snapshot
        # Leave enough runs before any onset to fit a predictor.
        rows = rows & (np.arange(len(snapshot)) >= MIN_TRAINING_RUNS)
        if not rows.any():
            return None
        drift = _hourly_drift(snapshot, expected, ~rows & ~snapshot.abnormal)[rows]
        started, expected = snapshot.started[rows], expected[rows]
        excess = self._direction * (snapshot.values[rows] - expected - drift)
        variance = predictor.dispersion * predictor.variance(expected)
        first_rows, evidence = onset_profile(started // MINUTE, excess, variance)
        evidence *= predictor.dispersion / predictor.inflation
        candidates, best = started[first_rows], int(evidence.argmax())
        # Each candidate also stands for the empty minutes before it, up to an hour of them.
        minutes = np.minimum(np.diff(candidates // MINUTE, prepend=started[0] // MINUTE - 1), 60)
        log_width = float(scipy.special.logsumexp(evidence - evidence[best], b=minutes))
        onset = Onset(int(candidates[best]), float(evidence[best]), log_width)
        if releases := matching_releases(cohort, predictor.releases):
            released_at = min(release.first_run_at for release in releases)
            at_release = max(int(np.searchsorted(candidates, released_at, side="right")) - 1, 0)
            mostly_release = sum(release.runs for release in releases) > 0.9 * (started >= released_at).sum()
            if mostly_release and evidence[at_release] > onset.peak_evidence - _RELEASE_ONSET_BONUS:
                return replace(onset, at=max(released_at, int(started[0])), is_release_start=True)
        return onset

    def _normal_before(self, onset: int) -> Mask:
        """Return the runs that started before `onset`, and those that an operator has accepted as normal."""
        return (self._snapshot.started < onset) | self._snapshot.accepted

    def _release_threshold(self) -> float:
        snapshot = self._snapshot
        return self._thresholds.for_release(
            snapshot.release_values(), snapshot.now - int(snapshot.started[0])
        )


def _hourly_drift(snapshot: Snapshot, expected: Floats, others: Mask) -> Floats:
    """Return, for each run, how far the rest of the fleet drifted in the run's hour.

    That is the mean excess of the `others`, scaled down if they are few, and limited to the minimum effect.
    """
    hours = np.cumsum(np.diff(snapshot.started // HOUR, prepend=0) > 0)
    totals = np.bincount(hours, (snapshot.values - expected) * others)
    means = totals / (np.bincount(hours, others) + _DRIFT_PRIOR_RUNS)
    drift: Floats = np.clip(means, -snapshot.min_effect, snapshot.min_effect)[hours]
    return drift
