"""The job that runs the learners, and decides when each one learns again."""

from collections.abc import Callable, Sequence

import polars as pl

from fleetlens_analytics.baselines.entry_points import EntryPoints
from fleetlens_analytics.baselines.learner import Learner
from fleetlens_analytics.baselines.model_limits import ModelLimits
from fleetlens_analytics.baselines.norms import Norms
from fleetlens_analytics.baselines.overflow_history import Overflows
from fleetlens_analytics.baselines.service_agents import ServiceAgents
from fleetlens_analytics.baselines.tool_habits import ToolHabits
from fleetlens_analytics.baselines.usual_repeats import UsualRepeats
from fleetlens_analytics.baselines.visible_work import VisibleWork
from fleetlens_analytics.new_runs.reader import RunReader
from fleetlens_core.clock import SECOND
from fleetlens_core.queries.summaries.baselines import RecentRuns
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Batches

# The learners with a window take the longest, so they come last.
LEARNERS: list[type[Learner]] = [
    VisibleWork,
    Overflows,
    ModelLimits,
    EntryPoints,
    ToolHabits,
    UsualRepeats,
    Norms,
]

_WAIT_PER_RUN = SECOND // 100
"""The wait before a window is read again, for each run in it. Reading a run is thousands of times faster."""
_GROWTH_TO_RELEARN = 0.1
_ENOUGH_RUNS = 1000
"""Further runs change little, so even a window that has grown waits for each of those."""
_REST_PER_SECOND_OF_WORK = 10
"""However large a window is, reading it again takes at most about a tenth of the time."""


class Baselines:
    """Reads run summaries, and runs the learners, which write to the `learned` table.

    In memory it holds only counters and the learners' own caches.
    """

    name = "baselines"
    interval = 10.0

    def __init__(
        self,
        settings: Settings,
        store: Store,
        learners: Sequence[Callable[[Store], Learner]] = LEARNERS,
        reader: RunReader | None = None,
    ) -> None:
        reader = reader or RunReader(store)
        self._schedules = [_Schedule(make(store), reader) for make in learners]
        if settings.ceilings:  # nothing else reads what it learns
            self._schedules.append(_Schedule(ServiceAgents(store), reader))

    def tick(self) -> bool:
        """Run the learners that are due. If one has failed and not yet recovered, then raise its error."""
        for schedule in self._schedules:
            schedule.learn_if_due()
        for schedule in self._schedules:
            if schedule.error:
                raise schedule.error
        return any(schedule.feed.behind for schedule in self._schedules)


class _Schedule:
    """Decides when one learner learns again, and which runs it reads.

    A learner is due when the new summaries are over a tenth of its window, so a new fleet has baselines
    within seconds. Fewer summaries wait, and the wait is longer for a larger window, which keeps the cost
    per run constant. A learner without a window is due as soon as there is a new summary.

    Each learner has its own feed, so one that fails loses no batch and holds back no other learner.
    """

    def __init__(self, learner: Learner, reader: RunReader) -> None:
        # After an upgrade, continue where the earlier job "context" stopped, and do not read the history.
        self.feed = reader.feed(f"baselines:{learner.name}", learner.selection, renamed_from="context")
        self.error: Exception | None = None
        self._learner = learner
        self._clock = learner.store.clock
        self._new_summaries = 0
        self._window_size = 0
        self._learned_at = 0
        self._took = 0
        self._retry_at = 0

    def learn_if_due(self) -> None:
        now, learner = self._clock.now(), self._learner
        if now < self._retry_at:
            return
        batches = self.feed.poll()
        new_summaries = self._new_summaries + sum(batch.rows for batch in batches)
        if self._is_due(new_summaries, now):
            try:
                self._window_size = learner.learn(self._recent_runs(batches, now))
            except Exception as error:
                error.add_note(f"The learner {learner.name} failed.")
                # Pause for as long as the attempt took, so that a query that times out starves no learner.
                failed_at = self._clock.now()
                self.error, self._retry_at = error, failed_at + (failed_at - now)
                return
            new_summaries, self._learned_at = 0, self._clock.now()
            self._took = self._learned_at - now
        self._new_summaries, self.error = new_summaries, None
        self.feed.commit()

    def _recent_runs(self, batches: Batches, now: int) -> RecentRuns:
        learner = self._learner
        if learner.window:
            return RecentRuns(since=now - learner.window)
        return RecentRuns(
            batches.ids, selected=self.feed.rows(batches) if learner.selection else pl.DataFrame()
        )

    def _is_due(self, new_summaries: int, now: int) -> bool:
        learner = self._learner
        wait = min(max(self._window_size * _WAIT_PER_RUN, learner.min_wait), learner.max_wait)
        wait = max(wait, self._took * _REST_PER_SECOND_OF_WORK)
        has_grown = new_summaries > _GROWTH_TO_RELEARN * self._window_size
        if self._window_size > _ENOUGH_RUNS:
            has_grown &= now - self._learned_at >= (self._window_size - _ENOUGH_RUNS) * _WAIT_PER_RUN
        return has_grown or (new_summaries > 0 and now - self._learned_at > wait)
