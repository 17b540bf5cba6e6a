"""Acknowledging and closing.

Actions are appended to a table of their own. Readers lay them over the incident, so they show at
once; the incidents job does the same, and then tells the destinations.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fleetlens_analytics.incidents.changes import write
from fleetlens_core.rows.incident import Action, ActionKind, Incident, IncidentStatus, Resolution
from fleetlens_core.store import Store, Values, in_chunks

_MOST_ACTIONS = 100
_MOST_INCIDENTS = 1000


def act(store: Store, incident_id: str, kind: ActionKind, *, author: str = "", note: str = "") -> Action:
    action = Action(
        id=secrets.token_hex(16),
        incident_id=incident_id,
        kind=kind,
        author=author,
        note=note,
        created_at=store.clock.now(),
    )
    write(store, "incident_actions", [action])
    return action


def read_actions(store: Store, incident_ids: Iterable[str], limits: Values = None) -> dict[str, list[Action]]:
    """Each incident's latest actions, oldest first."""
    found: dict[str, list[Action]] = defaultdict(list)
    for ids in in_chunks(incident_ids):
        actions = store.select(
            Action,
            "FROM incident_actions FINAL WHERE incident_id IN {ids:Array(String)}"
            f" ORDER BY created_at DESC, kind DESC LIMIT {_MOST_ACTIONS} BY incident_id",
            {"ids": ids},
            limits,
        )
        for action in reversed(actions):
            found[action.incident_id].append(action)
    return dict(found)


def apply_actions(incident: Incident, actions: Sequence[Action]) -> None:
    for action in actions:
        if action.kind is ActionKind.CLOSE:
            incident.status = IncidentStatus.CLOSED
            if incident.ended_at is None:
                incident.resolution, incident.ended_at = Resolution.CLOSED, action.created_at
        elif incident.status is IncidentStatus.OPEN:
            incident.status = IncidentStatus.ACKNOWLEDGED


def lately_acted_on(store: Store, since: int = 0, limits: Values = None) -> dict[str, bool]:
    """The incidents with the latest actions, and whether each was closed."""
    return dict(
        store.rows(
            "SELECT incident_id, toBool(max(kind = 'close')) FROM incident_actions"
            " WHERE inserted_at >= {since:Int64} GROUP BY incident_id"
            f" ORDER BY max(inserted_at) DESC LIMIT {_MOST_INCIDENTS}",
            {"since": since},
            limits,
        )
    )
