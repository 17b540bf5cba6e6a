"""What stopping reads from `summaries`: which runs are open, and what they did after their stop."""

from collections.abc import Iterable

from fleetlens_core.clock import HOUR
from fleetlens_core.model.run import State
from fleetlens_core.model.stop import (
    LOOP_ENDED_AT,
    LOOP_STOPPED,
    LOOP_WORKING_AT,
    STOPPED,
    WORKING_AT,
    Activity,
    Work,
)
from fleetlens_core.queries.trace_index import first_seen_times
from fleetlens_core.store import Store, Values, in_chunks


def read_activity(store: Store, trace_ids: Iterable[str], limits: Values) -> dict[str, Activity]:
    first_seen = first_seen_times(store, trace_ids, limits)
    found = {}
    for ids in in_chunks(sorted(first_seen, key=first_seen.__getitem__)):
        rows = store.rows(
            f"SELECT trace_id, state, has_root AND orphans = 0, measures['{STOPPED}'],"
            f" measures['{WORKING_AT}'], last_seen, owners, measures['{LOOP_STOPPED}'],"
            f" measures['{LOOP_WORKING_AT}'], measures['{LOOP_ENDED_AT}'] FROM summaries FINAL"
            " WHERE hour IN {hours:Array(UInt32)}"
            " AND (hour, trace_id) IN arrayZip({hours:Array(UInt32)}, {ids:Array(String)})",
            {"hours": [first_seen[trace_id] // HOUR for trace_id in ids], "ids": ids},
            limits,
        )
        for trace_id, state, whole, stopped, working_at, last_seen, owners, loop_stopped, *times in rows:
            loop = Work(bool(loop_stopped), *times) if any(times) else None
            found[trace_id] = Activity(
                State(state), bool(whole), bool(stopped), working_at, last_seen, owners, loop
            )
    return found
