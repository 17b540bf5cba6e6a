"""Stores the watchdog's open alerts, so that the next leader neither repeats one nor leaves it unresolved."""

from fleetlens_core.model.notification import Notification
from fleetlens_core.queries.learned import learn, learned_value
from fleetlens_core.store import Store
from fleetlens_core.store.fence import fence_of

_TOPIC, _KEY = "own_alerts", "0"


class OwnAlerts:
    """Reads the stored notifications once, and then writes the watchdog's list whenever that has changed.

    Only the leader runs this job. The watchdog cannot do its work, because it must not wait for ClickHouse.
    """

    name = "own_alerts"
    interval = 0.5

    def __init__(self, store: Store) -> None:
        self.fence = fence_of(store)
        self.stored: list[Notification] | None = None
        """None until the list has been read."""
        self.current: list[Notification] | None = None
        """The watchdog sets this, once it has taken over the stored ones."""
        self._store = store

    def tick(self) -> bool:
        if self.stored is None:
            self.stored = learned_value(self._store, _TOPIC, _KEY, list[Notification]) or []
        elif (current := self.current) is not None and current != self.stored:
            learn(self._store, _TOPIC, {_KEY: current})
            self.stored = current
        return False

    def finish(self) -> None:
        self.tick()
