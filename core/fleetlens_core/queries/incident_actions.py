"""The table `incident_actions`: what operators did about incidents."""

from collections.abc import Iterable, Sequence

from fleetlens_core.model.incident import Action
from fleetlens_core.store import Store, Values, in_chunks

TABLE = "incident_actions"

_MAX_ACTIONS_PER_INCIDENT = 100
_MAX_INCIDENTS = 1000


def insert(store: Store, action: Action) -> None:
    store.insert(TABLE, [action])


def last_with_id_prefix(store: Store, prefix: str) -> Action | None:
    clauses = "FROM incident_actions FINAL WHERE startsWith(id, {prefix:String}) ORDER BY id DESC LIMIT 1"
    return next(iter(store.select(Action, clauses, {"prefix": prefix})), None)


def latest(store: Store, incident_ids: Iterable[str], limits: Values = None) -> list[Action]:
    """Return the latest actions on each of the incidents."""
    return [
        action
        for ids in in_chunks(incident_ids)
        for action in store.select(
            Action,
            "FROM incident_actions FINAL WHERE incident_id IN {ids:Array(String)}"
            f" ORDER BY created_at DESC LIMIT {_MAX_ACTIONS_PER_INCIDENT} BY incident_id",
            {"ids": ids},
            limits,
        )
    ]


def resulting_statuses(
    store: Store, since: int = 0, limits: Values = None, *, lasting_only: bool = False
) -> dict[str, str]:
    """Return, by incident id, the status that recent actions give to an incident that was open.

    `lasting_only` leaves out limited callers' acknowledgements, which lapse if another team joins.
    """
    lasting = " AND (kind != 'acknowledge' OR empty(within))" if lasting_only else ""
    rows = store.rows(
        "SELECT incident_id, multiIf(max(kind = 'close'), 'closed', max(kind = 'accept'), 'resolved',"
        " 'acknowledged') FROM incident_actions"
        " WHERE inserted_at >= {since:Int64} AND kind IN ('acknowledge', 'close', 'accept')"
        f"{lasting} GROUP BY incident_id ORDER BY max(inserted_at) DESC LIMIT {_MAX_INCIDENTS}",
        {"since": since},
        limits,
    )
    return dict(rows)


def incidents_with_notes(store: Store, incident_ids: Sequence[str], limits: Values = None) -> list[str]:
    """Return the ids of the incidents that have a note on an action or on a silence."""
    rows = store.rows(
        "SELECT DISTINCT incident_id FROM (SELECT incident_id, note FROM incident_actions"
        " UNION ALL SELECT incident_id, note FROM silences)"
        " WHERE note != '' AND incident_id IN {ids:Array(String)}",
        {"ids": list(incident_ids)},
        limits,
    )
    return [incident_id for (incident_id,) in rows]
