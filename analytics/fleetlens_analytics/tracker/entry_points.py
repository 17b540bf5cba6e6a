"""Learn the services whose callers never export, so that their top spans are roots and not orphans."""

from fleetlens_analytics.runs.tree import ENTRY_POINTS
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import HOUR
from fleetlens_core.learned import learn
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_DETAIL = "remote_parents"
_FEWEST_TRACES = 20  # with none of 20 callers seen, at least 85% are silent, at 95% confidence
_MOST_ANSWERED = 0.01
_HOURS = 6


def remote_entries(view: RunView) -> dict[str, dict[str, bool]]:
    """The run's detail: for each service entered from a remote parent, whether that parent arrived."""
    arrived: dict[str, bool] = {}
    for step in view.steps.values():
        if step.parent_remote and step.parent_span_id:
            service = step.resource_labels.get("service", "")
            arrived[service] = arrived.get(service, False) or step.parent_span_id in view.steps
    return {_DETAIL: arrived} if arrived else {}


class EntryPointLearner:
    name = "entry_points"
    interval = 300.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store

    def tick(self) -> bool:
        """Only closed traces count: the caller of an open one may simply not have finished."""
        services = self._store.rows(
            "SELECT entry.1 AS service, avg(entry.2) FROM summaries FINAL"
            f" ARRAY JOIN JSONExtractKeysAndValues(details, '{_DETAIL}', 'UInt8') AS entry"
            f" WHERE hour >= {{hour:UInt32}} AND state != 'open' AND details LIKE '%{_DETAIL}%'"
            f" GROUP BY service HAVING count() >= {_FEWEST_TRACES} LIMIT 10000",
            {"hour": self._store.clock.now() // HOUR - _HOURS},
        )
        learn(self._store, ENTRY_POINTS, {service: share <= _MOST_ANSWERED for service, share in services})
        return False
