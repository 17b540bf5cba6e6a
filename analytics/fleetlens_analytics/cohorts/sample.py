"""One metric's runs as they were known at one time, in the order in which they started."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from fleetlens_analytics.cohorts.episode import Episode
from fleetlens_analytics.cohorts.history import AGENT, History
from fleetlens_analytics.cohorts.metrics import Metric
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_core.clock import SECOND
from fleetlens_core.settings.cohorts import CohortSettings

_RELEASES = ("model", "response_model", "provider", "commit", "checkpoint", "node")
# Of two dimensions that pick out the same runs, a finding names the earlier. Unlisted ones come last.
_PREFERRED = (
    *("agent", "prompt_version", "model", "agent_version", "checkpoint", "service_version", "commit"),
    *("response_model", "provider", "prompt_name", "service", "region", "node", "tenant", "task_category"),
)
_LARGEST_SESSION = 0.05  # an id on more of the runs than this is a constant, not a conversation
_LARGEST_SESSION_RUNS = 500


def is_release(dimension: str, settings: CohortSettings) -> bool:
    return dimension in _RELEASES or dimension.endswith("version") or dimension in settings.release_dimensions


def longest_session(runs: int) -> float:
    """The most of so many runs that can share a session id and be one conversation."""
    return max(_LARGEST_SESSION * runs, _LARGEST_SESSION_RUNS)


def preference(dimension: str) -> int:
    return _PREFERRED.index(dimension) if dimension in _PREFERRED else len(_PREFERRED)


class Sample:
    def __init__(
        self,
        history: History,
        metric: Metric,
        settings: CohortSettings,
        now: int,
        episodes: Iterable[Episode],
        waits: Floats | None = None,
    ) -> None:
        """With `waits`, seconds by agent, runs that started more recently than that are left out."""
        self.history, self.metric, self.now = history, metric, now
        self.least_effect = metric.least_effect(settings)
        column = history.columns[metric.name]
        lags = column.lags
        if waits is not None:
            lags = np.maximum(lags, waits.take(history.codes[:, AGENT], mode="clip"))
        rows = np.flatnonzero(~np.isnan(column.values) & (lags <= (now - history.started) / SECOND + 0.01))
        self.rows: Ints = rows[np.argsort(history.started[rows], kind="stable")]
        self.started: Ints = history.started[self.rows]
        self.codes: Ints = history.codes[self.rows]
        self.values: Floats = column.values[self.rows].astype(np.float64)
        self.lags: Floats = column.lags[self.rows]
        self.columns = sorted(range(len(history.dimensions)), key=lambda c: preference(history.dimensions[c]))
        self.release_columns = [c for c in self.columns if is_release(history.dimensions[c], settings)]
        self.suspect: Mask = np.zeros(len(self), bool)
        """No baseline may learn from these."""
        self.accepted: Mask = np.zeros(len(self), bool)
        """An operator has said that these are normal."""
        self._covered: list[tuple[Episode, Mask]] = []
        for episode in episodes:
            covered = episode.covers(history, self.codes, self.started)
            self._covered.append((episode, covered))
            if episode.accepted:
                self.accepted |= covered
                covered = episode.members(history, self.codes) & (self.started < episode.onset)
            self.suspect |= covered
        self._superseded = self.suspect & ~np.any([self.accepted, *(c for _, c in self._covered)], axis=0)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def sessions(self) -> Ints:
        """Numbered from 0."""
        _, index, sizes = np.unique(self.history.sessions[self.rows], return_inverse=True, return_counts=True)
        constant = sizes[index] > longest_session(len(self))
        return np.where(constant, len(sizes) + np.arange(len(self)), index)

    def testable(self, sign: int, reviewing: Episode | None = None) -> Mask:
        """The runs that can be evidence of a change for the worse (1) or the better (-1).

        A run counts towards one finding, except that an improvement must not hide a regression.
        """
        taken: Mask = self.accepted | self._superseded
        for episode, covered in self._covered:
            if episode is not reviewing and episode.sign >= sign:
                taken |= covered
        return ~taken
