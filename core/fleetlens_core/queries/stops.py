"""The `stop_events` table, and the runs whose stops an incident shows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fleetlens_core.model.stop import Stop, StopEvent, stop_from
from fleetlens_core.queries.common import OF_TRACES
from fleetlens_core.store import Store, Values, in_chunks

TABLE = "stop_events"


def insert_stop_events(store: Store, events: Sequence[StopEvent]) -> None:
    store.insert(TABLE, events)


def read_stops(store: Store, trace_ids: Iterable[str], limits: Values = None) -> dict[str, Stop]:
    """Return the stops of those traces that have one."""
    events: dict[str, list[StopEvent]] = defaultdict(list)
    for ids in in_chunks(trace_ids):
        for event in store.select(StopEvent, f"FROM stop_events WHERE {OF_TRACES}", {"ids": ids}, limits):
            events[event.trace_id].append(event)
    return {trace_id: stop for trace_id, own in events.items() if (stop := stop_from(own))}


def latest_changes(store: Store, since: int, limit: int, limits: Values = None) -> dict[str, tuple[int, int]]:
    """Return the traces with events since a time, newest first. Each has its latest insert time and count."""
    rows = store.rows(
        "SELECT trace_id, max(inserted_at) AS latest, count() FROM stop_events"
        f" WHERE inserted_at >= {{since:Int64}} GROUP BY trace_id ORDER BY latest DESC LIMIT {limit:d}",
        {"since": since},
        limits,
    )
    return {trace_id: (latest, events) for trace_id, latest, events in rows}


def runs_of_incident(store: Store, incident_id: str, limit: int, limits: Values = None) -> list[str]:
    """Return the ids of the runs that have a main finding in the incident, the latest to join first."""
    rows = store.rows(
        "SELECT trace_id FROM incident_findings FINAL WHERE incident_id = {id:String} AND trace_id != ''"
        " AND status != 'withdrawn' AND NOT related"
        f" GROUP BY trace_id ORDER BY max(joined_at) DESC, trace_id LIMIT {limit:d}",
        {"id": incident_id},
        limits,
    )
    return [trace_id for (trace_id,) in rows]
