"""The tables `notifications` and `delivery_attempts`, as the notifier and the API use them."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fleetlens_analytics.incidents.actions import apply_actions, read_actions
from fleetlens_analytics.incidents.silences import active_silences, silenced_until
from fleetlens_core.clock import DAY
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.incident_notification import Attempt, DeliveryState, Event, Notification
from fleetlens_core.store import Store, Values, in_chunks

GIVE_UP_AFTER = 3 * DAY
"""Outlasts a weekend."""

_MOST_HELD = 1000
_MOST_ATTEMPTS_SHOWN = 20
# A version holds the state above the number of attempts, so whichever copy of the notifier
# writes last, a delivered notification stays delivered.
_PRECEDENCE = {
    DeliveryState.PENDING: 0,
    DeliveryState.FAILED: 1 << 32,
    DeliveryState.CANCELLED: 1 << 32,
    DeliveryState.DELIVERED: 2 << 32,
}


def pending(store: Store) -> list[Notification]:
    """Each destination's oldest."""
    return store.select(
        Notification,
        "FROM notifications FINAL WHERE state = 'pending'"
        f" ORDER BY created_at, sequence LIMIT {_MOST_HELD} BY destination",
    )


class Silenced(NamedTuple):
    until: int
    obsolete: bool
    """Whether its incident has ended, so that it should never be sent."""


def silenced(
    store: Store, notifications: Sequence[Notification], limits: Values = None
) -> dict[str, Silenced]:
    """Return, by id, the pending notifications that a silence holds back.

    A silence holds back openings and escalations, and whatever must be sent after one of them.
    """
    waiting = [each for each in notifications if each.state is DeliveryState.PENDING]
    paging = {each.incident_id for each in waiting if each.event in (Event.OPENED, Event.ESCALATED)}
    silences = active_silences(store, limits=limits) if paging else []
    covered: dict[str, Silenced] = {}
    for ids in in_chunks(paging if silences else ()):
        actions = read_actions(store, ids, limits)
        clauses = "FROM incidents FINAL WHERE id IN {ids:Array(String)}"
        # The message's copy serves for an incident whose own row is still being written.
        incidents = {
            each.incident_id: copy.copy(each.message.incident) for each in waiting if each.incident_id in ids
        }
        incidents |= {each.id: each for each in store.select(Incident, clauses, {"ids": ids}, limits)}
        for key, incident in incidents.items():
            apply_actions(incident, actions.get(key, ()))
            if until := silenced_until(incident, silences):
                covered[key] = Silenced(until, obsolete=incident.ended_at is not None)
    found: dict[str, Silenced] = {}
    blocked = set()
    for each in sorted(waiting, key=lambda each: each.sequence):
        queue = each.incident_id, each.destination
        if each.incident_id in covered and each.event in (Event.OPENED, Event.ESCALATED):
            blocked.add(queue)
        if queue in blocked and each.event is not Event.RESOLVED:
            found[each.id] = covered[each.incident_id]
    return found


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
