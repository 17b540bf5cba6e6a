"""What operators do about an incident.

Actions are appended to a table of their own. Readers lay them over the incident, so they show at
once; the incidents job does the same, and then tells the destinations.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from fleetlens_analytics.incidents.claims import stable_id
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.incident import Action, ActionKind, Incident, IncidentStatus, Resolution, Silence
from fleetlens_core.store import Store, Values, in_chunks

REPEAT_WITHIN = MINUTE
"""The same request within this time is a double click or a retry."""

_MOST_ACTIONS = 100
_MOST_INCIDENTS = 1000
_STEM = 24
# For actions of the same instant.
_USUAL_ORDER = (
    ActionKind.ACKNOWLEDGE,
    ActionKind.SILENCE,
    ActionKind.UNSILENCE,
    ActionKind.ACCEPT_FINDING,
    ActionKind.ACCEPT,
    ActionKind.CLOSE,
    ActionKind.NOTE,
)

_Request = TypeVar("_Request", Action, Silence)


def latest_alike(
    store: Store, row_type: type[_Request], table: str, *request: object
) -> tuple[_Request | None, str]:
    """Return the latest row that the same request made, and the id for another.

    An id is a hash of the request and a count. Two requests that arrive together, even at different
    replicas, therefore write the same id, and the table keeps one row.
    """
    stem = stable_id(*request)[:_STEM]
    found = store.select(
        row_type,
        f"FROM {table} FINAL WHERE startsWith(id, {{stem:String}}) ORDER BY id DESC LIMIT 1",
        {"stem": stem},
    )
    count = int(found[0].id[_STEM:], 16) + 1 if found else 0
    return found[0] if found else None, f"{stem}{count:08x}"


def act(
    store: Store, incident_id: str, kind: ActionKind, *, author: str = "", note: str = "", about: str = ""
) -> Action:
    """Record an action, unless it repeats one. `about` tells apart actions on different findings."""
    now = store.clock.now()
    latest, action_id = latest_alike(
        store, Action, "incident_actions", incident_id, kind, author, note, about
    )
    if latest and now - latest.created_at < REPEAT_WITHIN:
        return latest
    action = Action(
        id=action_id, incident_id=incident_id, kind=kind, author=author, note=note, created_at=now
    )
    store.insert("incident_actions", [action])
    return action


def add_note(store: Store, incident_id: str, history: Iterable[Action], *, author: str, note: str) -> None:
    """Skip an empty note, and the second half of a double click whose first half ended the incident."""
    since = store.clock.now() - REPEAT_WITHIN
    if note and not any((e.author, e.note) == (author, note) and e.created_at > since for e in history):
        act(store, incident_id, ActionKind.NOTE, author=author, note=note)


def in_order(actions: Iterable[Action]) -> list[Action]:
    return sorted(actions, key=lambda each: (each.created_at, _USUAL_ORDER.index(each.kind)))


def read_actions(store: Store, incident_ids: Iterable[str], limits: Values = None) -> dict[str, list[Action]]:
    """Each incident's latest actions, oldest first."""
    found: dict[str, list[Action]] = defaultdict(list)
    for ids in in_chunks(incident_ids):
        actions = store.select(
            Action,
            "FROM incident_actions FINAL WHERE incident_id IN {ids:Array(String)}"
            f" ORDER BY created_at DESC LIMIT {_MOST_ACTIONS} BY incident_id",
            {"ids": ids},
            limits,
        )
        for action in in_order(actions):
            found[action.incident_id].append(action)
    return dict(found)


def apply_actions(incident: Incident, actions: Sequence[Action]) -> None:
    """No action changes an incident that has ended."""
    for action in actions:
        if incident.ended_at is not None:
            return
        if action.kind is ActionKind.ACKNOWLEDGE:
            incident.status = IncidentStatus.ACKNOWLEDGED
        elif action.kind is ActionKind.CLOSE:
            incident.status, incident.resolution = IncidentStatus.CLOSED, Resolution.CLOSED
            incident.ended_at = action.created_at
        elif action.kind is ActionKind.ACCEPT:
            incident.status, incident.resolution = IncidentStatus.RESOLVED, Resolution.ACCEPTED
            incident.ended_at = action.created_at


def lately_acted_on(store: Store, since: int = 0, limits: Values = None) -> dict[str, str]:
    """The incidents with the latest actions, and the status that those give an open incident."""
    return dict(
        store.rows(
            "SELECT incident_id, multiIf(max(kind = 'close'), 'closed', max(kind = 'accept'), 'resolved',"
            " 'acknowledged') FROM incident_actions"
            " WHERE inserted_at >= {since:Int64} AND kind IN ('acknowledge', 'close', 'accept')"
            f" GROUP BY incident_id ORDER BY max(inserted_at) DESC LIMIT {_MOST_INCIDENTS}",
            {"since": since},
            limits,
        )
    )
