"""The `notes` table: facts about a trace that other jobs pass to the tracker."""

from collections.abc import Iterable, Sequence

from fleetlens_core.model.note import ERASED, Note
from fleetlens_core.model.slots import Slots
from fleetlens_core.queries.common import IN_BATCHES, OF_TRACES
from fleetlens_core.queries.slots import owned_by
from fleetlens_core.store import Store, Values, in_chunks
from fleetlens_core.store.feeds import Stream, new_batch_id, publish

TABLE = "notes"

_MAX_PER_TRACE = 100_000


def publish_notes(store: Store, notes: Sequence[Note], quiet: Sequence[Note] = ()) -> None:
    """The `quiet` notes are only stored. The tracker finds them when it next has to restore their traces."""
    published, unpublished = (new_batch_id(store.clock.now()) for _ in range(2))
    for note in notes:
        note.batch_id = published
    for note in quiet:
        note.batch_id = unpublished
    store.insert(TABLE, [*notes, *quiet])
    publish(store, published, {Stream.SPANS: len(notes)})


def notes_in_batches(store: Store, batch_ids: Sequence[str], slots: Slots) -> list[Note]:
    clauses = f"FROM notes WHERE {IN_BATCHES} AND trace_id != '' AND {owned_by(slots)}"
    return store.select(Note, clauses, {"ids": list(batch_ids)})


def notes_of_traces(store: Store, trace_ids: Iterable[str], limits: Values = None) -> list[Note]:
    """Return the traces' notes. Each trace's newest batch comes first."""
    clauses = f"FROM notes WHERE {OF_TRACES} ORDER BY batch_id DESC LIMIT {_MAX_PER_TRACE} BY trace_id"
    chunks = in_chunks(trace_ids)
    return [note for ids in chunks for note in store.select(Note, clauses, {"ids": ids}, limits)]


def is_erased(store: Store, trace_id: str, limits: Values = None) -> bool:
    sql = "SELECT count() FROM notes WHERE trace_id = {id:String} AND kind = {kind:String}"
    return bool(store.scalar(sql, {"id": trace_id, "kind": ERASED}, limits))
