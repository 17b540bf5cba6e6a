"""The tables `notifications` and `delivery_attempts`, as the notifier and the API use them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fleetlens_core.clock import DAY
from fleetlens_core.rows.incident_notification import Attempt, DeliveryState, Notification
from fleetlens_core.store import Store, Values, in_chunks

GIVE_UP_AFTER = 3 * DAY
"""Outlasts a weekend."""

_MOST_HELD = 1000
_MOST_ATTEMPTS_SHOWN = 20
# A version holds the state above the number of attempts, so whichever copy of the notifier
# writes last, a delivered notification stays delivered.
_PRECEDENCE = {DeliveryState.PENDING: 0, DeliveryState.FAILED: 1 << 32, DeliveryState.DELIVERED: 2 << 32}


def pending(store: Store) -> list[Notification]:
    """Each destination's oldest."""
    return store.select(
        Notification,
        "FROM notifications FINAL WHERE state = 'pending'"
        f" ORDER BY created_at, sequence LIMIT {_MOST_HELD} BY destination",
    )


def still_firing(store: Store, destinations: Sequence[str]) -> list[Notification]:
    """The last delivered notification of each incident that these destinations believe to be open."""
    return store.select(
        Notification,
        "FROM (SELECT * FROM notifications FINAL WHERE destination IN {names:Array(String)}"
        " AND (state = 'delivered' OR event = 'resolved')"
        " ORDER BY event = 'resolved' DESC, sequence DESC LIMIT 1 BY destination, incident_id)"
        f" WHERE event != 'resolved' ORDER BY created_at DESC LIMIT {_MOST_HELD} BY destination",
        {"names": list(destinations)},
    )


def record(store: Store, notifications: Sequence[Notification], attempts: Sequence[Attempt]) -> None:
    for each in notifications:
        each.version = _PRECEDENCE[each.state] + each.attempts
    store.insert("delivery_attempts", attempts)
    store.insert("notifications", notifications)


def list_deliveries(
    store: Store,
    *,
    incident_id: str = "",
    destination: str = "",
    state: str = "",
    before: tuple[int, str] | None = None,
    limit: int,
    limits: Values = None,
) -> list[Notification]:
    """Newest first. `before` is the `created_at` and `id` of the last one already read."""
    at, last_id = before or (2**63 - 1, "")
    wanted = {"incident_id": incident_id, "destination": destination, "state": str(state)}
    conditions = "".join(f" AND {name} = {{{name}:String}}" for name, value in wanted.items() if value)
    return store.select(
        Notification,
        f"FROM notifications FINAL WHERE (created_at, id) < ({{at:Int64}}, {{id:String}}){conditions}"
        " ORDER BY created_at DESC, id DESC LIMIT {limit:UInt32}",
        {**wanted, "at": at, "id": last_id, "limit": limit},
        limits,
    )


def read_attempts(store: Store, ids: Iterable[str], limits: Values = None) -> dict[str, list[Attempt]]:
    """Each notification's latest attempts, oldest first."""
    found: dict[str, list[Attempt]] = defaultdict(list)
    for chunk in in_chunks(ids):
        attempts = store.select(
            Attempt,
            "FROM delivery_attempts FINAL WHERE notification_id IN {ids:Array(String)}"
            f" ORDER BY attempted_at DESC LIMIT {_MOST_ATTEMPTS_SHOWN} BY notification_id",
            {"ids": chunk},
            limits,
        )
        for attempt in reversed(attempts):
            found[attempt.notification_id].append(attempt)
    return dict(found)
