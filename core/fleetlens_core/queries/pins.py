"""The `pins` table: requests to keep a trace."""

from collections.abc import Iterable, Sequence

from fleetlens_core.model.verdict import Pin
from fleetlens_core.queries.common import IN_BATCHES, OF_TRACES
from fleetlens_core.store import Store, in_chunks
from fleetlens_core.store.feeds import Stream, write_batch

TABLE = "pins"


def publish_pins(store: Store, pins: Sequence[Pin]) -> None:
    write_batch(store, Stream.FINDINGS, TABLE, pins)


def pins_in_batches(store: Store, batch_ids: Sequence[str]) -> list[Pin]:
    return store.select(Pin, f"FROM pins WHERE {IN_BATCHES}", {"ids": list(batch_ids)})


def pins_of_traces(store: Store, trace_ids: Iterable[str]) -> list[Pin]:
    clauses = f"FROM pins WHERE {OF_TRACES}"
    return [pin for ids in in_chunks(trace_ids) for pin in store.select(Pin, clauses, {"ids": ids})]
