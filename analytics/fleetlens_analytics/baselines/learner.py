"""The shape of a learner. To add one, subclass `Learner` in a new file and list it in `job.LEARNERS`."""

from abc import ABC, abstractmethod

from fleetlens_analytics.new_runs.reader import Selection
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.queries.summaries.baselines import RecentRuns
from fleetlens_core.store import Store


class Learner(ABC):
    """Reads run summaries, and saves what it learns under its own topic in the `learned` table."""

    name: str
    """Names the learner's position in the feed of summaries, and its lag metric."""
    window = 0
    """With 0, `learn` gets only the summaries that are new. Otherwise it gets all the summaries of this many
    recent nanoseconds, and the job calls it less often, so that it stays cheap."""
    selection: Selection | None = None
    """For a learner without a window: what it needs of the new summaries. This saves it a statement."""
    min_wait = 15 * MINUTE
    max_wait = HOUR
    """For a learner with a window: the range of time for which a few new runs wait before `learn` runs."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @abstractmethod
    def learn(self, recent: RecentRuns) -> int:
        """Learn from the selected summaries. Return how many are in the window, or 0 if there is no window.

        A run is revised many times, and a batch may be delivered twice. The run must still count once.
        """
