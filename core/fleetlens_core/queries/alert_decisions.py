"""The table `alert_decisions`: whether each incident was sent to a destination or was rate limited."""

from collections import Counter
from collections.abc import Iterable, Sequence

from fleetlens_core.model.notification import AlertDecision
from fleetlens_core.store import Store, Values, in_chunks

DAILY_PREFIX = "daily:"
"""Starts the key of a rate limit that is counted over a day."""


def insert(store: Store, decisions: Sequence[AlertDecision]) -> None:
    store.insert("alert_decisions", decisions)


def for_incidents(store: Store, incident_ids: Iterable[str]) -> list[tuple[str, str, str, bool, bool]]:
    """Return (incident id, destination, severity, late, sent) for each decision about these incidents."""
    return [
        row
        for ids in in_chunks(incident_ids)
        for row in store.rows(
            "SELECT incident_id, destination, severity, late, sent FROM alert_decisions FINAL"
            " WHERE incident_id IN {ids:Array(String)}",
            {"ids": ids},
        )
    ]


def held_back(store: Store, incident_id: str, limits: Values = None) -> list[AlertDecision]:
    """Return a decision for each destination that did not get the incident because of a rate limit."""
    clauses = "FROM alert_decisions FINAL WHERE incident_id = {id:String} AND NOT sent ORDER BY destination"
    return store.select(AlertDecision, clauses, {"id": incident_id}, limits)


def limit_usage(store: Store, since: int, daily_since: int) -> Counter[tuple[str, str, str]]:
    """Count recent decisions by destination, rate limit key and severity.

    The statement needs no LIMIT: only an incident that is sent adds new keys, and those are rate limited.
    """
    rows = store.rows(
        "SELECT destination, arrayJoin(limits) AS key, severity, count() FROM alert_decisions FINAL"
        " WHERE created_at > {daily_since:Int64}"
        f" AND (created_at > {{since:Int64}} OR startsWith(key, '{DAILY_PREFIX}'))"
        " GROUP BY destination, key, severity",
        {"since": since, "daily_since": daily_since},
    )
    return Counter({(destination, key, severity): count for destination, key, severity, count in rows})
