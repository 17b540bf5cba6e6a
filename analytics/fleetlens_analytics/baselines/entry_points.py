"""Learn the services whose callers never export, so that their top spans are roots and not orphans."""

from collections import Counter

from fleetlens_analytics.runs.tree import ENTRY_POINTS
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.queries.learned import learn
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import LOOKBACK, batch_floor

_DETAIL = "remote_parents"
_FEWEST_TRACES = 20  # with none of 20 callers seen, at least 85% are silent, at 95% confidence
_MOST_ANSWERED = 0.01
_MEMORY = 6 * HOUR
_SLOT = 2 * MINUTE
_MOST_COUNTS = 200_000
# A trace is dated by its first closing, so that a late score or note does not count it again. An answer that
# arrives after that is dated by its own arrival.
_COUNTS = f"""
    SELECT intDiv(if(answered, greatest(first_closed, last_seen), first_closed), {_SLOT}) AS slot,
        entry.1 AS service, entry.2 AS answered, uniqExact(trace_id)
    FROM summaries ARRAY JOIN JSONExtractKeysAndValues(details, '{_DETAIL}', 'UInt8') AS entry
    WHERE hour >= {{hour:UInt32}} AND batch_id >= {{floor:String}} AND state != 'open'
        AND details LIKE '%{_DETAIL}%'
    GROUP BY slot, service, answered ORDER BY slot DESC LIMIT {_MOST_COUNTS}
"""


def remote_entries(view: RunView) -> dict[str, dict[str, bool]]:
    """The run's detail: for each service entered from a remote parent, whether that parent arrived."""
    arrived: dict[str, bool] = {}
    for step in view.steps.values():
        if step.parent_remote and step.parent_span_id:
            service = step.resource_labels.get("service", "")
            arrived[service] = arrived.get(service, False) or step.parent_span_id in view.steps
    return {_DETAIL: arrived} if arrived else {}


class EntryPointLearner:
    """Reads only the summaries written since its last tick, and holds their counts by slots of time."""

    name = "entry_points"
    interval = 300.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._counts: dict[tuple[int, str, bool], int] = {}
        self._read_at = 0

    def tick(self) -> bool:
        """Only closed traces count: the caller of an open one may simply not have finished."""
        now = self._store.clock.now()
        oldest = now - _MEMORY
        # A slot is read again whole until it is over, so its highest count is the right one.
        since = max(self._read_at - LOOKBACK, oldest) // _SLOT * _SLOT
        for slot, service, answered, traces in self._store.rows(
            _COUNTS, {"floor": batch_floor(since), "hour": oldest // HOUR}, {"max_execution_time": 600}
        ):
            key = slot, service, bool(answered)
            self._counts[key] = max(self._counts.get(key, 0), traces)
        latest = sorted(self._counts.items())[-_MOST_COUNTS:]
        self._counts = {key: traces for key, traces in latest if key[0] >= oldest // _SLOT}
        self._read_at = now

        closed: Counter[str] = Counter()
        answers: Counter[str] = Counter()
        for (_, service, answered), traces in self._counts.items():
            closed[service] += traces
            answers[service] += traces * answered
        silent = {s: answers[s] <= _MOST_ANSWERED * n for s, n in closed.items() if n >= _FEWEST_TRACES}
        learn(self._store, ENTRY_POINTS, silent)
        return False
