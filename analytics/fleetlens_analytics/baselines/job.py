"""The job that runs the learners, and decides when each one learns again."""

from collections import deque
from collections.abc import Callable, Sequence

from fleetlens_analytics.baselines.entry_points import EntryPoints
from fleetlens_analytics.baselines.learner import Learner
from fleetlens_analytics.baselines.model_limits import ModelLimits
from fleetlens_analytics.baselines.norms import Norms
from fleetlens_analytics.baselines.overflow_history import Overflows
from fleetlens_analytics.baselines.visible_work import VisibleWork
from fleetlens_core.clock import HOUR, SECOND
from fleetlens_core.queries.summaries.baselines import RecentRuns
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Manifest, Stream

LEARNERS: list[type[Learner]] = [Norms, EntryPoints, VisibleWork, Overflows, ModelLimits]

WAIT_PER_RUN = SECOND // 100
"""The wait before a window is read again, for each run in it. Reading a run is thousands of times faster."""
_MAX_WAIT = HOUR
_GROWTH_TO_RELEARN = 0.1
_MAX_PENDING_BATCHES = 1000  # two full polls. A learner that keeps failing skips the oldest batches.


class Baselines:
    """Reads the feed of run summaries, and runs the learners, which write to the `learned` table.

    In memory it holds the batches that each learner has not handled yet, and the learners' own caches.
    """

    name = "baselines"
    interval = 10.0

    def __init__(
        self, settings: Settings, store: Store, learners: Sequence[Callable[[Store], Learner]] = LEARNERS
    ) -> None:
        self._clock = store.clock
        # After an upgrade, continue where the earlier job "context" stopped, and do not read the history.
        self._feed = Feed(store, Stream.RUNS, self.name, renamed_from="context")
        self._schedules = [_Schedule(make(store)) for make in learners]

    def tick(self) -> bool:
        """If a learner raises, run the others and then raise its error. It tries again at the next tick."""
        batches = self._feed.poll()
        errors = []
        for schedule in self._schedules:
            schedule.add(batches)
            try:
                schedule.learn_if_due(self._clock.now())
            except Exception as error:
                error.add_note(f"The learner {type(schedule.learner).__name__} failed.")
                errors.append(error)
        # A restart must deliver again the batches that a learner failed on.
        unhandled = [schedule.pending[0].published_at for schedule in self._schedules if schedule.pending]
        self._feed.commit(durable_until=min(unhandled, default=None))
        if errors:
            raise errors[0]
        return self._feed.behind


class _Schedule:
    """Decides when one learner learns again, and which runs it reads.

    A learner is due when the new summaries are over a tenth of its window, so a new fleet has baselines
    within seconds. Fewer summaries wait, and the wait is longer for a larger window, which keeps the cost
    per run constant. A learner without a window is due as soon as there is a new summary.
    """

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.pending: deque[Manifest] = deque(maxlen=_MAX_PENDING_BATCHES)
        """The batches that the learner has yet to read. A learner with a window does not need them."""
        self._new_summaries = 0
        self._window_size = 0
        self._learned_at = 0

    def add(self, batches: Sequence[Manifest]) -> None:
        self._new_summaries += sum(batch.rows for batch in batches)
        if not self.learner.window:
            self.pending.extend(batches)

    def learn_if_due(self, now: int) -> None:
        wait = min(max(self._window_size * WAIT_PER_RUN, self.learner.min_wait), _MAX_WAIT)
        has_grown = self._new_summaries > _GROWTH_TO_RELEARN * self._window_size
        if has_grown or (self._new_summaries and now - self._learned_at > wait):
            batch_ids = [batch.batch_id for batch in self.pending]
            self._window_size = self.learner.learn(RecentRuns(batch_ids, max(0, now - self.learner.window)))
            self._new_summaries, self._learned_at = 0, now
            self.pending.clear()
