"""Which dimension values have not been seen before."""

from collections import Counter, defaultdict

from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.run import Run
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import LOOKBACK, progress

_MEMORY = 7 * DAY
_MOST_VALUES = 1000  # beyond this a dimension is an identifier, and a new value is no news


class Novelty:
    def __init__(self) -> None:
        self._runs: dict[str, Counter[str]] = defaultdict(Counter)
        self._recalled_at: int | None = None

    def recall(self, store: Store, reader: str) -> None:
        """Count the past week's judged runs, at the start and then daily to forget old values.

        What closed well before the place of the sampler, `reader`, has been judged. A week's ids would not
        fit in memory.
        """
        now = store.clock.now()
        if self._recalled_at is not None and now - self._recalled_at < DAY:
            return
        rows = store.rows(
            "SELECT dimension.1 AS name, dimension.2 AS value, count() AS seen FROM runs"
            " ARRAY JOIN dimensions AS dimension"
            " WHERE hour >= {hour:UInt32} AND (first_closed BETWEEN 1 AND {judged:Int64} OR trace_id IN"
            " (SELECT trace_id FROM verdicts WHERE inserted_at >= {judged:Int64} AND closed))"
            f" GROUP BY name, value ORDER BY seen DESC LIMIT {_MOST_VALUES} BY name",
            {"hour": (now - _MEMORY) // HOUR, "judged": progress(store, reader) - LOOKBACK},
            {"max_execution_time": 600},
        )
        self._runs.clear()
        for name, value, seen in rows:
            self._runs[name][value] = seen
        self._recalled_at = now

    def count(self, run: Run, first_runs: int) -> bool:
        """Count a run, and say whether it is among the first of any of its values."""
        new = False
        for name, value in run.dimensions.items():
            runs = self._runs[name]
            if len(runs) < _MOST_VALUES:
                runs[value] += 1
                new = new or runs[value] <= first_runs
        return new
