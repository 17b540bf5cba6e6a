"""The scan of one metric: a standing baseline, the screen, and the episodes that it has found."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fleetlens_analytics.cohorts.attribution import release_named
from fleetlens_analytics.cohorts.baseline import FEWEST_RUNS, Baseline
from fleetlens_analytics.cohorts.budget import Budget, signs
from fleetlens_analytics.cohorts.episode import Episode
from fleetlens_analytics.cohorts.evidence import Reading, describe
from fleetlens_analytics.cohorts.examination import Change, Doubt, Examination
from fleetlens_analytics.cohorts.history import History, members
from fleetlens_analytics.cohorts.layout import Layout, cells, informative
from fleetlens_analytics.cohorts.metrics import Metric
from fleetlens_analytics.cohorts.novelty import Novelty
from fleetlens_analytics.cohorts.releases import find_releases
from fleetlens_analytics.cohorts.review import Review
from fleetlens_analytics.cohorts.sample import Sample
from fleetlens_analytics.cohorts.screen import Screen, Steps
from fleetlens_analytics.cohorts.shift import Shift
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_core.clock import MINUTE
from fleetlens_core.settings.cohorts import CohortSettings

_REFIT_GROWTH = 0.5
_SCREEN_SLACK = 6.0  # nats below the threshold, since a CUSUM can see less than the full test will
_RELEASE_BAR = 5.0
_AFTER_A_FINDING = 2.0  # nats: the sums still hold what has just been explained
_MOST_SUMS = 400_000  # looks times cohorts, worked out at once
_MOST_ROWS = 20_000
_MOST_EPISODES = 25  # active at once; an operator can act on no more, and each costs a baseline
_MOST_SUSPECTS = 4
_FREE_DOUBTS = 6  # fruitless tests before each further one earns a pause
_DOUBTS_FADE = 30 * MINUTE
_LONGEST_PAUSE = 20 * MINUTE

AlsoMoved = Callable[[Reading], list[dict[str, Any]]]


@dataclass
class _Standing:
    baseline: Baseline
    waits: Floats
    layout: Layout
    novelty: Novelty
    dimensions: int


class Watch:
    def __init__(
        self, history: History, metric: Metric, settings: CohortSettings, also_moved: AlsoMoved
    ) -> None:
        self._history, self.metric, self._settings, self._also_moved = history, metric, settings, also_moved
        self.episodes: list[Episode] = []
        self.changed: set[Episode] = set()
        self._reviews: list[Review] = []
        self._standing: _Standing | None = None
        self._screens: dict[int, Screen] = {}
        self._suspects: deque[tuple[dict[str, str], int, int]] = deque(maxlen=_MOST_SUSPECTS)
        self._until_refit = 2 * FEWEST_RUNS
        self._doubts = 0.0
        self._doubted_at = self._paused_until = 0

    def follow(self, episode: Episode, change: Change | None = None) -> None:
        self.episodes.append(episode)
        if episode.active:
            self._reviews.append(Review(episode, change))

    def forget_baselines(self) -> None:
        """They no longer hold: the history has been renumbered, or a level accepted."""
        if self._standing:
            self._standing, self._until_refit = None, 0
        self._reviews = [review for review in self._reviews if review.episode.active]
        for review in self._reviews:
            review.change = None

    def clear_screens(self) -> None:
        self._screens = {}

    def fit_at_once(self) -> None:
        self._until_refit = 0

    def shift_of(self, rows: Ints) -> Shift | None:
        """A rough measure of these rows of the history, for context only."""
        if self._standing is None or self.metric.name not in self._history.columns:
            return None
        history, baseline = self._history, self._standing.baseline
        values = history.columns[self.metric.name].values[rows]
        rows, values = rows[~np.isnan(values)], values[~np.isnan(values)]
        if not len(rows):
            return None
        expected = baseline.predict(history.codes[rows], rows, history.started[rows])[0]
        variance = max(baseline.inflation * baseline.variance(expected).mean(), (values - expected).var())
        error = math.sqrt(variance / len(rows))
        return Shift(len(rows), len(rows), float(values.mean()), float(expected.mean()), error, 0, 0)

    def sample(self, now: int, *, settled: bool = True) -> Sample:
        waits = self._standing.waits if self._standing and settled else None
        return Sample(self._history, self.metric, self._settings, now, self.episodes, waits)

    def advance(self, rows: Ints, minutes: Ints, times: Ints, since: int) -> None:
        """Take these rows of the history, look after each minute, and give each look its time in `times`."""
        if self.metric.bounded and not (
            self._reviews or (self._history.columns[self.metric.name].values > 0).any()
        ):
            self._until_refit -= len(rows)  # most rates never leave zero, and need no baseline until they do
            return
        done = 0
        while done < len(rows):
            widened = self._standing and self._standing.dimensions != len(self._history.dimensions)
            if self._until_refit <= 0 or widened:
                self._refit(int(times[done - 1]) if done else since)
            last = done + min(self._until_refit, _MOST_ROWS) - 1
            if self._standing:
                noticed = self._standing.novelty.first_noticed(self._history.codes[rows[done : last + 1]])
                last = last if noticed is None else done + noticed
            for review in self._reviews:
                last = min(last, max(int(np.searchsorted(times, review.due)), done))
            end = int(np.searchsorted(minutes, minutes[min(last, len(rows) - 1)], side="right"))
            end = done + self._screen(rows[done:end], minutes[done:end], times[done:end])
            self._until_refit -= end - done
            if self._standing:
                if noticed is not None and done + noticed < end:
                    self._until_refit = 0
                self._standing.novelty.count(self._history.codes[rows[done:end]])
            done = end
            self._review(int(times[done - 1]))

    def _refit(self, now: int) -> None:
        sample = self.sample(now, settled=False)
        self._until_refit = max(int(_REFIT_GROWTH * len(sample)), FEWEST_RUNS)
        releases, taught = find_releases(sample, eager=True), np.ones(len(sample), bool)
        for cohort, onset, doubted_at in self._suspects:
            if now - doubted_at < doubted_at - onset:
                taught &= ~(members(sample.codes, self._history.cohort(cohort)) & (sample.started >= onset))
        if not Baseline.can_fit(sample, taught, releases):
            self._standing = None
            return
        baseline = Baseline(sample, taught, releases)
        distinct, cell = cells(sample.codes)
        layout = Layout(distinct, np.bincount(cell), informative(distinct, sample.columns))
        self._standing = _Standing(
            baseline, baseline.waits(sample), layout, Novelty(sample), distinct.shape[1]
        )
        for sign in signs(self.metric.name):
            bars = self._budget(sign).any_onset + layout.costs - _SCREEN_SLACK
            for release in releases if sign > 0 else ():
                for number in layout.cohorts(sample.codes[release.members(sample.codes)][:1])[0].tolist():
                    if release_named(layout.cohort(number), [release]):
                        bars[number] = _RELEASE_BAR
            screen = Screen(self._history, layout, np.maximum(bars, _RELEASE_BAR), self.metric.bounded)
            if sign in self._screens:
                screen.carry(self._screens[sign])
            self._screens[sign] = screen

    def _screen(self, rows: Ints, minutes: Ints, times: Ints) -> int:
        """Look until there is something to examine. Gives how many rows that took."""
        standing, history = self._standing, self._history
        if standing is None:
            return len(rows)
        looks: Ints = np.cumsum(np.diff(minutes, prepend=minutes[0]) > 0, dtype=np.int64)
        count = int(np.searchsorted(looks, max(_MOST_SUMS // len(standing.layout), 1)))
        rows, looks, values = (
            rows[:count],
            looks[:count],
            history.columns[self.metric.name].values[rows[:count]],
        )
        uneventful = self.metric.bounded and not values.any() and len(self._screens) == 1
        if uneventful and self._screens[1].at_rest:
            return count
        codes, started, baseline = history.codes[rows], history.started[rows], standing.baseline
        expected, substituted = baseline.predict(codes, rows, started)
        cohorts, passes = standing.layout.cohorts(codes), {}
        for sign, screen in self._screens.items():
            weights = (
                self._unexplained(codes, started, sign) & ~(substituted & (sign < 0))
            ) / baseline.inflation
            steps = Steps(
                looks, cohorts, sign * (values - expected) * weights, baseline.variance(expected) * weights
            )
            first_look = int(looks[min(int(np.searchsorted(times[:count], self._paused_until)), count - 1)])
            if (passed := screen.trace(steps, first_look)) and times[count - 1] >= self._paused_until:
                passes[sign] = passed
        last = min((look for look, _ in passes.values()), default=int(looks[-1]))
        count = int(np.searchsorted(looks, last, side="right"))
        for screen in self._screens.values():
            screen.move_to(last)
        for sign, (look, number) in passes.items():
            if look == last:
                self._examine(sign, standing, number, int(times[count - 1]))
        return count

    def _unexplained(self, codes: Ints, started: Ints, sign: int) -> Mask:
        free = np.ones(len(codes), bool)
        for episode in self.episodes:
            if episode.sign >= sign:
                free &= ~episode.covers(self._history, codes, started)
        return free

    def _examine(self, sign: int, standing: _Standing, number: int, now: int) -> None:
        sample = self.sample(now)
        outcome: Change | Doubt = Doubt(math.inf)
        if len(sample) > FEWEST_RUNS and len(self._reviews) < _MOST_EPISODES:
            examination = Examination(sample, sign, self._budget(sign), sample.testable(sign))
            outcome = examination.of(standing.layout.cohort(number), standing.baseline)
        if isinstance(outcome, Change):
            self._open(sample, outcome)
            self._screens[sign].defer(_AFTER_A_FINDING)
            self._doubts = 0
            return
        self._screens[sign].defer(min(max(0.6 * outcome.shortfall, 0.7), 8))
        # A slight drift keeps the screen ringing. Pauses bound what that costs, and a refit ends it.
        weight = 1 if math.isfinite(outcome.shortfall) else 2 if self.metric.bounded else 6
        self._doubts = self._doubts * math.exp((self._doubted_at - now) / _DOUBTS_FADE) + weight
        self._doubted_at = now
        self._paused_until = now + int(min(max(self._doubts - _FREE_DOUBTS, 0) * MINUTE / 2, _LONGEST_PAUSE))
        if outcome.suspect:
            self._suspects.append((*outcome.suspect, now))
        else:
            self._until_refit = int(self._until_refit * 0.8)

    def _open(self, sample: Sample, change: Change) -> None:
        inside = members(sample.codes, change.attribution.cohort)
        rows = inside & (sample.started >= change.onset) & sample.testable(change.sign)
        reading = Reading(sample, change, change.shift, rows, change.baseline.expected)
        for review in self._reviews:
            episode = review.episode
            covered = episode.covers(self._history, sample.codes, sample.started)
            same_time = episode.sign == change.sign and change.onset <= episode.finding.detected_at
            if same_time and (covered & inside).sum() > 0.9 * covered.sum():
                # The earlier finding named only the worst part of this change.
                onset = min(change.onset, episode.onset)
                episode.finding = describe(reading, self._also_moved(reading), episode.finding)
                episode.finding.onset = onset
                review.change = None
                self.changed.add(episode)
                return
        episode = Episode(describe(reading, self._also_moved(reading), None))
        self.follow(episode, change)
        self.changed.add(episode)

    def _review(self, now: int) -> None:
        for review in [review for review in self._reviews if review.due <= now]:
            episode = review.episode
            reading, ending = review.read(self.sample(now), self._budget(episode.sign))
            if reading is None:
                continue
            if ending or reading.shift.runs != episode.finding.evidence["runs"]:
                episode.finding = describe(reading, self._also_moved(reading), episode.finding)
                self.changed.add(episode)
            if ending:
                episode.resolve(*ending, now)
                self._reviews.remove(review)

    def _budget(self, sign: int) -> Budget:
        return Budget(self._settings, self._history.columns, self.metric.name, sign)
