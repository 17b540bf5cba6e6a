"""The `pins` table: requests to keep a trace."""

from collections.abc import Iterable, Sequence

from fleetlens_core.model.slots import Slots
from fleetlens_core.model.verdict import Pin, Reason
from fleetlens_core.queries.common import IN_BATCHES, OF_TRACES
from fleetlens_core.queries.slots import owned_by
from fleetlens_core.store import Store, Values, in_chunks
from fleetlens_core.store.feeds import Stream, write_batch

TABLE = "pins"

# If a pin and its withdrawal were written at the same moment, the pin wins.
_CURRENT = "ORDER BY revision DESC, withdrawn LIMIT 1 BY trace_id, reason"

PINNED_TRACES = (
    f"SELECT trace_id FROM (SELECT trace_id, withdrawn FROM pins WHERE reason = '{Reason.PINNED}' {_CURRENT})"
    " WHERE NOT withdrawn"
)
"""A subquery for the ids of the traces that people have pinned."""


def publish_pins(store: Store, pins: Sequence[Pin]) -> None:
    write_batch(store, Stream.FINDINGS, TABLE, pins)


def pins_in_batches(store: Store, batch_ids: Sequence[str]) -> list[Pin]:
    return store.select(Pin, f"FROM pins WHERE {IN_BATCHES}", {"ids": list(batch_ids)})


def pinned_trace_ids(store: Store, slots: Slots, limit: int) -> set[str]:
    """Return the ids of traces that have a pin, even a withdrawn one."""
    rows = store.rows(f"SELECT DISTINCT trace_id FROM pins WHERE {owned_by(slots)} LIMIT {limit:d}")
    return {trace_id for (trace_id,) in rows}


def pins_of_traces(store: Store, trace_ids: Iterable[str], limits: Values = None) -> list[Pin]:
    """Return the current pin for each trace and reason, including withdrawn ones."""
    clauses = f"FROM pins WHERE {OF_TRACES} {_CURRENT}"
    return [pin for ids in in_chunks(trace_ids) for pin in store.select(Pin, clauses, {"ids": ids}, limits)]
