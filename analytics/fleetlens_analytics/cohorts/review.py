"""Following an episode: naming it better as runs come in, keeping its figures current, and ending it."""

from dataclasses import replace

import numpy as np

from fleetlens_analytics.cohorts.attribution import Attribution
from fleetlens_analytics.cohorts.baseline import Baseline
from fleetlens_analytics.cohorts.budget import Budget
from fleetlens_analytics.cohorts.episode import Episode, Resolution
from fleetlens_analytics.cohorts.evidence import Reading
from fleetlens_analytics.cohorts.examination import Change, Examination, Onset
from fleetlens_analytics.cohorts.history import AGENT, members
from fleetlens_analytics.cohorts.sample import Sample
from fleetlens_analytics.cohorts.shift import measure
from fleetlens_analytics.statistics import Floats, Mask
from fleetlens_core.clock import HOUR, MINUTE

_SOONEST, _LATEST = 3 * MINUTE, 15 * MINUTE
_REFIT_GROWTH = 1.6
_REFIT_EVERY = 3 * HOUR
_RENAMED_UNTIL = 10  # times as long as detection took; by then more runs do not change the name
_RECOVERY_EVIDENCE = 11.0  # nats: a cohort that is still down shows it about once in 60,000 looks
_ROLLBACK_QUIET = 20 * MINUTE
_ROLLBACK_MISSING_RUNS = 100


class Review:
    def __init__(self, episode: Episode, change: Change | None) -> None:
        self.episode = episode
        self.change = change
        """None where its baseline has to be fitted again."""
        self._fitted_at = episode.finding.detected_at
        self._runs = change.shift.runs if change else 0
        self.due = episode.finding.detected_at + _SOONEST

    def read(self, sample: Sample, budget: Budget) -> tuple[Reading | None, tuple[Resolution, int] | None]:
        """The episode as it now stands, and how and when it ended if it has."""
        episode = self.episode
        self.due = sample.now + min(max((sample.now - episode.onset) // 10, _SOONEST), _LATEST)
        testable = sample.testable(episode.sign, reviewing=episode)
        runs = int((episode.covers(sample.history, sample.codes, sample.started) & testable).sum())
        stale = sample.now - self._fitted_at > _REFIT_EVERY
        if self.change is None or stale or runs > _REFIT_GROWTH * self._runs:
            self.change, self._fitted_at, self._runs = self._refit(sample, budget, testable), sample.now, runs
        if (change := self.change) is None:
            return None, None
        inside = members(sample.codes, change.attribution.cohort)
        rows = inside & testable & (sample.started >= change.onset)
        if not rows.any():
            return None, None
        expected = _expected(sample, change.baseline, inside)
        ending = _recovery(sample, change, rows, expected) or self._rollback(sample, change, rows, testable)
        if ending and (rows & (sample.started <= ending[1])).any():
            rows &= sample.started <= ending[1]
        shift = measure(sample, rows, expected, change.baseline, change.shift.uncertainty)
        return Reading(sample, change, shift, rows, expected), ending

    def _refit(self, sample: Sample, budget: Budget, testable: Mask) -> Change | None:
        episode, history = self.episode, sample.history
        cohort, facts = history.cohort(episode.finding.cohort), episode.finding.evidence
        examination = Examination(sample, episode.sign, budget, testable, held=cohort)
        others = [history.cohort(other) for other in facts["cannot_tell_from"]]
        known = Attribution(cohort, 0, 0, [other for other in others if min(other.values()) >= 0])
        onset, change = Onset(episode.onset, 0, 0), None
        releases, before = examination.releases_since(episode.onset), sample.started < episode.onset
        young = sample.now - episode.onset < _RENAMED_UNTIL * (episode.finding.detected_at - episode.onset)
        if young and Baseline.can_fit(sample, before, releases):
            past = Baseline(sample, before, releases, episode.onset)
            found = examination.locate(past, past.expected, onset)
            if found and _overlap(sample, episode, found[0]):
                judged = examination.judge(*found)
                change = judged if isinstance(judged, Change) else None
        change = change or examination.weigh(known, onset)
        return change and replace(
            change, evidence=facts["log_likelihood_ratio"], threshold=facts["threshold"]
        )

    def _rollback(
        self, sample: Sample, change: Change, rows: Mask, testable: Mask
    ) -> tuple[Resolution, int] | None:
        """A release whose agents have gone on without it, and are doing as well as they used to."""
        last = int(sample.started[rows][-1])
        if not self.episode.finding.evidence["compared_with"] or sample.now - last < _ROLLBACK_QUIET:
            return None
        agents = np.isin(sample.codes[:, AGENT], sample.codes[rows, AGENT]) & (sample.started >= change.onset)
        since = agents & testable & (sample.started > last)
        if since.sum() * rows.sum() / (agents & ~since).sum() < _ROLLBACK_MISSING_RUNS:
            return None
        after = measure(sample, since, _expected(sample, change.baseline, since), change.baseline, 0)
        healthy = change.sign * after.excess + after.error < max(
            sample.least_effect, abs(change.shift.excess) / 3
        )
        return (Resolution.ROLLED_BACK, last) if healthy else None


def _expected(sample: Sample, baseline: Baseline, rows: Mask) -> Floats:
    expected = np.zeros(len(sample))
    expected[rows] = baseline.predict(sample.codes[rows], sample.rows[rows], sample.started[rows])[0]
    return expected


def _overlap(sample: Sample, episode: Episode, found: Attribution) -> bool:
    """Whether a cohort could be the same change under a better name, and not another change."""
    old = episode.covers(sample.history, sample.codes, sample.started)
    new = members(sample.codes, found.cohort) & (sample.started >= episode.onset)
    return bool((old & new).sum() > 0.25 * min(old.sum(), new.sum()))


def _recovery(sample: Sample, change: Change, rows: Mask, expected: Floats) -> tuple[Resolution, int] | None:
    """A CUSUM the other way: for the latest runs being as expected, against their being as bad as before."""
    excess = change.sign * (sample.values[rows] - expected[rows])
    effect = max(change.sign * change.shift.excess, sample.least_effect)
    level = float(expected[rows].mean())
    variance = float(
        change.baseline.variance(np.array([level, np.clip(level + change.sign * effect / 2, 0, 1)])).max()
    )
    variance = max(variance * change.baseline.inflation, float(excess[-200:].var()))
    evidence = np.cumsum((effect / 2 - excess)[::-1])[::-1] * effect / variance
    start = int(evidence.argmax())
    since = excess[start:]
    near = since.mean() + np.sqrt(variance / len(since)) < max(sample.least_effect, effect / 4)
    if evidence[start] > _RECOVERY_EVIDENCE and near:
        return Resolution.RECOVERED, int(sample.started[rows][max(start - 1, 0)])
    return None
