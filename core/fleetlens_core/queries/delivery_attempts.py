"""The table `delivery_attempts`: the result of each attempt to send a notification."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fleetlens_core.model.notification import DeliveryAttempt
from fleetlens_core.store import Store, Values, in_chunks

_MAX_PER_NOTIFICATION = 20


def insert(store: Store, attempts: Sequence[DeliveryAttempt]) -> None:
    store.insert("delivery_attempts", attempts)


def by_notification(
    store: Store, notification_ids: Iterable[str], limits: Values = None
) -> dict[str, list[DeliveryAttempt]]:
    """Return each notification's latest attempts, oldest first."""
    found: dict[str, list[DeliveryAttempt]] = defaultdict(list)
    for ids in in_chunks(notification_ids):
        attempts = store.select(
            DeliveryAttempt,
            "FROM delivery_attempts FINAL WHERE notification_id IN {ids:Array(String)}"
            f" ORDER BY attempted_at DESC LIMIT {_MAX_PER_NOTIFICATION} BY notification_id",
            {"ids": ids},
            limits,
        )
        for attempt in reversed(attempts):
            found[attempt.notification_id].append(attempt)
    return dict(found)
