"""The full test: since when, in which cohort, and whether the evidence suffices for a finding."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp

from fleetlens_analytics.cohorts.attribution import Attribution, Cohort, Window, release_named
from fleetlens_analytics.cohorts.baseline import FEWEST_RUNS, Baseline
from fleetlens_analytics.cohorts.budget import Budget
from fleetlens_analytics.cohorts.history import members
from fleetlens_analytics.cohorts.metrics import LATENCY
from fleetlens_analytics.cohorts.releases import Release, find_releases
from fleetlens_analytics.cohorts.sample import Sample
from fleetlens_analytics.cohorts.shift import Shift, measure
from fleetlens_analytics.statistics import Floats, Mask
from fleetlens_analytics.statistics.sequential import onset_profile
from fleetlens_core.clock import HOUR, MINUTE

_FEWEST_SESSIONS = 8
_PROMISING = 0.45  # of the threshold: with less from the standing baseline, fitting another is wasted
_SEEPED = 0.7  # the standing baseline may have learned part of a change, and shows only this much of it
_DRIFT_RUNS = 800  # an hour's drift is half believed from this many runs
_MOST_WINDOW_RUNS = 20_000  # attribution is settled long before
_BIRTH_ODDS = 5.0  # nats by which another onset must beat a release's first run
_BEYOND_THE_REST = 2.5  # standard errors
# A change that nothing concurrent can be set against may be the time of day, which a young
# baseline has not seen. It has to be this many times the least effect. Latency swings most with load.
_UNCONTROLLED = 2
_UNCONTROLLED_LATENCY = 3


@dataclass(frozen=True)
class Onset:
    at: int
    height: float
    """The log likelihood ratio there, with the baseline taken as exact."""
    breadth: float
    """The log of how many minutes are about as likely; a Shiryaev-Roberts statistic sums over them."""
    from_birth: bool = False


@dataclass(frozen=True)
class Change:
    attribution: Attribution
    sign: int
    onset: int
    baseline: Baseline
    shift: Shift
    evidence: float
    threshold: float


@dataclass(frozen=True)
class Doubt:
    shortfall: float
    """The evidence that is missing; infinite where more would not help."""
    suspect: tuple[dict[str, str], int] | None = None
    """A cohort and an onset with much of the evidence. It must not seep into the screen's baseline."""


class Examination:
    def __init__(self, sample: Sample, sign: int, budget: Budget, testable: Mask, held: Cohort | None = None):
        self._sample, self._sign, self._budget, self._testable = sample, sign, budget, testable
        self._held = held

    def of(self, suspect: Cohort, standing: Baseline) -> Change | Doubt:
        """Follow up a cohort that the screen has picked. The change may turn out to be another's."""
        sample = self._sample
        rows = members(sample.codes, suspect) & self._testable
        expected, substituted = standing.predict(sample.codes, sample.rows, sample.started)
        onset = self._onset(rows, expected, standing, release_named(suspect, standing.releases))
        new = self._sign > 0 and (rows & substituted).any()
        needed = self._birth_threshold() if new else self._budget.any_onset
        if onset is None or onset.height < _PROMISING * needed:
            return Doubt(needed - (onset.height if onset else 0))
        if self._plainly_slight(rows, expected, onset):
            return Doubt(math.inf)
        releases = self.releases_since(onset.at)
        if not Baseline.can_fit(sample, before := self._before(onset.at), releases):
            return Doubt(needed)
        past = Baseline(sample, before, releases, onset.at)
        expected, outcome = past.expected, Doubt(needed)
        # A wide change too slight to report must not hide a narrow one, so look again without it.
        for _ in range(2):
            located = self.locate(past, expected, onset)
            if located is None or located[0].gain < _PROMISING * needed:
                break
            judged = self.judge(*located)
            if isinstance(judged, Change) or math.isfinite(judged.shortfall):
                return judged
            outcome = judged
            slight = members(sample.codes, located[0].cohort) & (sample.started >= located[1].at)
            expected = expected + slight * (sample.values - expected)[slight & self._testable].mean()
            expected = np.clip(expected, 1e-4, 1 - 1e-4) if sample.metric.bounded else expected
        return outcome

    def releases_since(self, onset: int) -> list[Release]:
        """Those that had too little past at the onset to be their own baseline."""
        sample = self._sample
        earlier = sample.codes[: np.searchsorted(sample.started, onset)]
        return [r for r in find_releases(sample, self._held) if r.members(earlier).sum() < r.runs / 2]

    def locate(self, past: Baseline, expected: Floats, onset: Onset) -> tuple[Attribution, Onset] | None:
        """The cohort depends on the onset and the onset on the cohort, so take turns."""
        sample, found = self._sample, None
        usable = self._testable & ~(past.substituted & (self._sign < 0))
        for _ in range(2):
            window = past.comparable(usable & (sample.started >= onset.at))
            window &= np.cumsum(window) <= _MOST_WINDOW_RUNS
            if not window.any():
                break
            noise = past.inflation * (1 + window.sum() / past.taught.sum())
            attribution = Window(sample, window, expected, self._sign, noise, past.releases).attribute(
                self._held
            )
            if attribution is None:
                break
            rows = members(sample.codes, attribution.cohort) & usable
            better = self._onset(rows, expected, past, release_named(attribution.cohort, past.releases))
            if better is None:
                break
            found = attribution, better
            if abs(better.at - onset.at) < (sample.now - onset.at) / 10:
                break
            onset = better
        return found

    def weigh(self, attribution: Attribution, onset: Onset) -> Change | None:
        """Set the cohort against everything else: the past, and what ran beside it."""
        sample, releases = self._sample, self.releases_since(onset.at)
        inside = members(sample.codes, attribution.cohort) & ~self._before(onset.at)
        if not Baseline.can_fit(sample, ~inside, releases):
            return None
        baseline = Baseline(sample, ~inside, releases, onset.at)
        rows = baseline.comparable(inside & self._testable & ~(baseline.substituted & (self._sign < 0)))
        if not rows.any():
            return None
        shift = measure(sample, rows, baseline.expected, baseline, baseline.uncertainty(rows))
        evidence = shift.evidence if self._sign * shift.excess > 0 else 0.0
        threshold = self._budget.any_onset + attribution.cost
        if onset.from_birth and self._sign > 0:
            threshold = min(threshold, self._birth_threshold())
        else:
            evidence += onset.breadth
        return Change(attribution, self._sign, onset.at, baseline, shift, evidence, threshold)

    def judge(self, attribution: Attribution, onset: Onset) -> Change | Doubt:
        change = self.weigh(attribution, onset)
        if change is None:
            return Doubt(self._budget.any_onset)
        shift, least = change.shift, self._sample.least_effect
        effect = self._sign * shift.excess
        if change.evidence < change.threshold or shift.sessions < _FEWEST_SESSIONS:
            likely = change.evidence > _PROMISING * change.threshold and effect > 2 * least
            suspect = self._sample.history.named(attribution.cohort), onset.at
            return Doubt(max(change.threshold - change.evidence, 0), suspect if likely else None)
        controlled = self._beyond_the_rest(change)
        if not controlled:
            least = self._least_uncontrolled()
        if effect - (2 if controlled else 3) * shift.error >= least:
            return change
        return Doubt(0 if effect > 1.3 * least else math.inf)

    def _plainly_slight(self, rows: Mask, expected: Floats, onset: Onset) -> bool:
        """Whether the cohort has only drifted with the fleet, which can be told without a new baseline."""
        sample = self._sample
        window = self._testable & (sample.started >= onset.at)
        excess, inside = self._sign * (sample.values - expected)[window], rows[window]
        if not inside.any():
            return False
        effect = float(excess[inside].mean())
        beyond = 0 if inside.mean() > 0.95 else effect - float(excess[~inside].mean())
        return beyond < _SEEPED * sample.least_effect and effect < _SEEPED * self._least_uncontrolled()

    def _least_uncontrolled(self) -> float:
        factor = _UNCONTROLLED_LATENCY if self._sample.metric.name == LATENCY else _UNCONTROLLED
        return factor * self._sample.least_effect

    def _beyond_the_rest(self, change: Change) -> bool:
        """Whether the change stands out from what the other runs have done over the same time."""
        sample, baseline, shift = self._sample, change.baseline, change.shift
        rest = baseline.taught & (sample.started >= change.onset)
        if rest.sum() < max(shift.runs / 20, 3 * _FEWEST_SESSIONS):
            return False
        others = measure(sample, rest, baseline.expected, baseline, 0)
        moved = self._sign * others.excess
        effect = self._sign * shift.excess
        apart = effect - max(moved, 0) > max(
            _BEYOND_THE_REST * math.hypot(shift.error, others.error), sample.least_effect
        )
        # Evidence goes with the square of the effect. What the rest has clearly done too is no evidence.
        own = 1 - max(moved - others.error, 0) / effect
        return bool(apart and change.evidence * own**2 >= change.threshold)

    def _onset(
        self, rows: Mask, expected: Floats, baseline: Baseline, releases: list[Release]
    ) -> Onset | None:
        sample = self._sample
        rows = rows & (np.arange(len(sample)) >= FEWEST_RUNS)
        if not rows.any():
            return None
        drift = _drift(sample, expected, ~rows & ~sample.suspect)[rows]
        started, expected = sample.started[rows], expected[rows]
        excess = self._sign * (sample.values[rows] - expected - drift)
        scale = baseline.dispersion
        first, heights = onset_profile(started // MINUTE, excess, scale * baseline.variance(expected))
        heights *= scale / baseline.inflation
        best = int(heights.argmax())
        minutes = np.minimum(np.diff(started[first] // MINUTE, prepend=started[0] // MINUTE - 1), 60)
        breadth = float(logsumexp(heights - heights[best], b=minutes))
        onset = Onset(int(started[first[best]]), float(heights[best]), breadth)
        if releases:
            born = min(release.born for release in releases)
            at_birth = int(np.searchsorted(started[first], born, side="right")) - 1
            wholly_new = sum(release.runs for release in releases) > 0.9 * (started >= born).sum()
            if wholly_new and heights[max(at_birth, 0)] > onset.height - _BIRTH_ODDS:
                return replace(onset, at=max(born, int(started[0])), from_birth=True)
        return onset

    def _before(self, onset: int) -> Mask:
        return (self._sample.started < onset) | self._sample.accepted

    def _birth_threshold(self) -> float:
        sample = self._sample
        values = sum(
            int(np.count_nonzero(np.bincount(sample.codes[:, c]))) - 1 for c in sample.release_columns
        )
        return self._budget.from_birth(values, sample.now - int(sample.started[0]))


def _drift(sample: Sample, expected: Floats, others: Mask) -> Floats:
    """For each run, how far the other runs of its hour were from what was expected, within reason."""
    hours = np.cumsum(np.diff(sample.started // HOUR, prepend=0) > 0)
    means = np.bincount(hours, (sample.values - expected) * others) / (
        np.bincount(hours, others) + _DRIFT_RUNS
    )
    drift: Floats = np.clip(means, -sample.least_effect, sample.least_effect)[hours]
    return drift
