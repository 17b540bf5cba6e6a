"""The cohort scan. It does no I/O: frames of runs go in, findings come out."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.episode import Episode, Resolution
from fleetlens_analytics.cohorts.evidence import Reading, levels
from fleetlens_analytics.cohorts.history import Arrivals, History
from fleetlens_analytics.cohorts.metrics import metric_named
from fleetlens_analytics.cohorts.watch import Watch
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.finding import Finding
from fleetlens_core.settings.cohorts import CohortSettings

_REPLAYED = 0.25  # of the runs restored, to bring the screen back to where it was
_MOVED = 4.0  # standard errors
_MOVED_FROM_RUNS = 3_000
_MOST_ENDED = 200  # for each metric


class Scan:
    def __init__(self, settings: CohortSettings, findings: Iterable[Finding] = ()) -> None:
        """`findings` are those of earlier scans of this fleet, oldest first."""
        self._settings = settings
        self._history = History(settings.history_runs)
        self._watches: dict[str, Watch] = {}
        self._clock = 0
        for finding in findings:
            self._watch(finding.metric).follow(Episode(finding))

    def observe(self, runs: pl.DataFrame, now: int) -> list[Finding]:
        """Take closed runs, new or revised, and give the findings that are new or have changed.

        There is a look after each minute of the runs' own time in which anything became known.
        No run may end after `now`. The columns are described in `history.py`.
        """
        self._advance(self._history.add(runs), now)
        onsets = {e.onset for watch in self._watches.values() for e in watch.episodes if e.active}
        if self._history.thin(self._clock, onsets):
            for watch in self._watches.values():
                watch.forget_baselines()
            self._forget_ended()
        return self._changed()

    def restore(self, runs: pl.DataFrame, now: int) -> list[Finding]:
        """Take runs that an earlier scan has looked at, without going through its looks again."""
        arrivals = self._history.add(runs)
        if len(arrivals.rows):
            self._clock = int(arrivals.known[-1])
            for name in self._history.columns:
                self._watch(name).fit_at_once()
            recent = slice(int(len(arrivals.rows) * (1 - _REPLAYED)), None)
            fresh = {name: mask[recent] for name, mask in arrivals.metrics.items()}
            self._advance(Arrivals(arrivals.rows[recent], arrivals.known[recent], fresh), now)
        return self._changed()

    def accept(self, finding_id: str, now: int) -> list[Finding]:
        """Make a finding's level the cohort's normal one."""
        for watch in self._watches.values():
            for episode in watch.episodes:
                if episode.finding.id == finding_id and not episode.accepted:
                    episode.resolve(Resolution.ACCEPTED, max(self._clock, episode.finding.detected_at), now)
                    watch.changed.add(episode)
                    watch.forget_baselines()
                    watch.clear_screens()
        return self._changed()

    def _advance(self, arrivals: Arrivals, now: int) -> None:
        minutes = arrivals.known // MINUTE
        times = np.minimum(np.maximum((minutes + 1) * MINUTE, self._clock), max(now, self._clock))
        for name, fresh in arrivals.metrics.items():
            if fresh.any():
                self._watch(name).advance(arrivals.rows[fresh], minutes[fresh], times[fresh], self._clock)
        self._clock = int(times.max(initial=self._clock))

    def _watch(self, name: str) -> Watch:
        if name not in self._watches:
            self._watches[name] = Watch(self._history, metric_named(name), self._settings, self._also_moved)
        return self._watches[name]

    def _changed(self) -> list[Finding]:
        changed = [episode.finding for watch in self._watches.values() for episode in watch.changed]
        for watch in self._watches.values():
            watch.changed.clear()
        return sorted(changed, key=lambda finding: (finding.detected_at, finding.id))

    def _forget_ended(self) -> None:
        history = self._history
        for name, watch in list(self._watches.items()):
            held = [
                episode
                for episode in watch.episodes
                if not episode.active and episode.members(history, history.codes).any()
            ]
            watch.episodes = held[-_MOST_ENDED:] + [episode for episode in watch.episodes if episode.active]
            if not watch.episodes and name not in history.columns:
                del self._watches[name]

    def _also_moved(self, reading: Reading) -> list[dict[str, Any]]:
        """The other metrics of the same runs, against their standing baselines."""
        rows = reading.sample.rows[reading.rows][:_MOVED_FROM_RUNS]
        moved = []
        for name, watch in self._watches.items():
            shift = watch.shift_of(rows) if name != reading.sample.metric.name else None
            if shift and abs(shift.excess) > max(
                _MOVED * shift.error, watch.metric.least_effect(self._settings)
            ):
                moved.append({"metric": name, **levels(watch.metric, shift)})
        return moved
