"""The table `notifications`, also called the outbox: what to send to each destination, and its state."""

from collections.abc import Iterable, Sequence

from fleetlens_core.clock import END_OF_TIME
from fleetlens_core.model.notification import Notification
from fleetlens_core.store import Store, Values, in_chunks

TABLE = "notifications"

_MAX_PER_DESTINATION = 1000


def insert(store: Store, notifications: Sequence[Notification]) -> None:
    store.insert(TABLE, notifications)


def last_for_each_destination(store: Store, incident_ids: Iterable[str]) -> list[Notification]:
    """Return the last notification of each incident and destination. A resolution always counts as last."""
    return [
        notification
        for ids in in_chunks(incident_ids)
        for notification in store.select(
            Notification,
            "FROM notifications FINAL WHERE incident_id IN {ids:Array(String)}"
            " ORDER BY event = 'resolved' DESC, sequence DESC LIMIT 1 BY incident_id, destination",
            {"ids": ids},
        )
    ]


def pending(store: Store) -> list[Notification]:
    """Return each destination's oldest unsent notifications, oldest first."""
    return store.select(
        Notification,
        "FROM notifications FINAL WHERE state = 'pending'"
        f" ORDER BY created_at, sequence LIMIT {_MAX_PER_DESTINATION} BY destination",
    )


def still_firing(store: Store, destinations: Sequence[str]) -> list[Notification]:
    """Return the last delivered notification of each incident that is still open at these destinations."""
    return store.select(
        Notification,
        "FROM (SELECT * FROM notifications FINAL WHERE destination IN {names:Array(String)}"
        " AND (state = 'delivered' OR event = 'resolved')"
        " ORDER BY event = 'resolved' DESC, sequence DESC LIMIT 1 BY destination, incident_id)"
        f" WHERE event != 'resolved' ORDER BY created_at DESC LIMIT {_MAX_PER_DESTINATION} BY destination",
        {"names": list(destinations)},
    )


def newest(
    store: Store,
    *,
    incident_id: str = "",
    destination: str = "",
    state: str = "",
    before: tuple[int, str] | None = None,
    limit: int,
    limits: Values = None,
) -> list[Notification]:
    """Return a page of notifications, newest first. An empty filter allows any value.

    `before` is the `created_at` and `id` of the last notification on the previous page.
    """
    at, last_id = before or (END_OF_TIME, "")
    filters = {"incident_id": incident_id, "destination": destination, "state": str(state)}
    conditions = "".join(f" AND {name} = {{{name}:String}}" for name, value in filters.items() if value)
    return store.select(
        Notification,
        f"FROM notifications FINAL WHERE (created_at, id) < ({{at:Int64}}, {{id:String}}){conditions}"
        " ORDER BY created_at DESC, id DESC LIMIT {limit:UInt32}",
        {**filters, "at": at, "id": last_id, "limit": limit},
        limits,
    )
