"""The `verdicts` table: the sampler's decisions to keep or drop traces. The highest version is current."""

from collections.abc import Mapping, Sequence

from fleetlens_core.model.slots import Slots
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.queries.common import IN_BATCHES, OF_TRACES, select_by_trace
from fleetlens_core.queries.slots import SLOT_IN_ID_ORDER, owned_by
from fleetlens_core.store import Store, Values
from fleetlens_core.store.feeds import Stream, publish_after_crash, write_batch

TABLE = "verdicts"


def publish_verdicts(store: Store, verdicts: Sequence[Verdict]) -> None:
    write_batch(store, Stream.VERDICTS, TABLE, verdicts)


def publish_verdicts_after_crash(store: Store, since: int) -> None:
    publish_after_crash(store, Stream.VERDICTS, TABLE, since)


def read_verdicts(store: Store, first_seen: Mapping[str, int], limits: Values = None) -> dict[str, Verdict]:
    """Return the current verdicts by trace id. `first_seen` maps each trace id to its `first_seen` time."""
    return select_by_trace(store, Verdict, TABLE, first_seen, limits)


def keeps_in_batches(store: Store, batch_ids: Sequence[str], slots: Slots) -> list[Verdict]:
    """Return each trace's latest verdict to keep it from these batches, oldest trace first."""
    return store.select(
        Verdict,
        f"FROM verdicts WHERE {IN_BATCHES} AND kept AND {owned_by(slots, SLOT_IN_ID_ORDER)}"
        " ORDER BY first_seen, trace_id, version DESC LIMIT 1 BY trace_id",
        {"ids": list(batch_ids)},
    )


def traces_decided_since(store: Store, trace_ids: Sequence[str], since: int) -> list[str]:
    """Return those of the traces that have a verdict which was inserted at or after `since`."""
    sql = f"SELECT DISTINCT trace_id FROM verdicts WHERE inserted_at >= {{since:Int64}} AND {OF_TRACES}"
    return [trace_id for (trace_id,) in store.rows(sql, {"since": since, "ids": list(trace_ids)})]
