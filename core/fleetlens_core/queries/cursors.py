"""The `cursors` table: how far each reader of a feed has read. `store/feeds.py` explains feeds.

A row covers the traces for which `CRC32(trace_id) % replicas = replica`. A reader of all slots saves one row,
with `replicas` 1. Any other reader saves a row for each of its slots, with `replicas` 256. Earlier releases
saved rows with their own number of replicas.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fleetlens_core.model import Row
from fleetlens_core.model.slots import ALL_SLOTS, SLOT_COUNT, Slots
from fleetlens_core.store import Store


class Checkpoint(NamedTuple):
    """A reader has handled every batch up to `until`, provided that the period has no more manifests."""

    after: int = 0
    until: int = 0
    manifests: int = 0


NO_CHECKPOINT = Checkpoint()


class _Cursor(Row, kw_only=True):
    reader: str
    replicas: int
    replica: int
    position: int
    """The reader has handled these traces' rows in the batches that were published up to this time."""
    handled_after: int
    handled_until: int
    handled: int


_IN_MEMORY: WeakKeyDictionary[Store, dict[tuple[str, int, int], int]] = WeakKeyDictionary()
"""The positions of a temporary store's readers. Such a store does not use the table."""


def save_position(
    store: Store, reader: str, slots: Slots, position: int, checkpoint: Checkpoint = NO_CHECKPOINT
) -> None:
    """A slot's position never moves back, so a replica that has lost the slot does no harm by saving it."""
    shares = [(1, 0)] if slots == ALL_SLOTS else [(SLOT_COUNT, slot) for slot in slots]
    if store.temporary:
        saved = _IN_MEMORY.setdefault(store, {})
        for share in shares:
            saved[reader, *share] = max(position, saved.get((reader, *share), 0))
    else:
        after, until, count = checkpoint
        handled = {"handled_after": after, "handled_until": until, "handled": count}
        rows = [
            _Cursor(reader=reader, replicas=m, replica=n, position=position, **handled) for m, n in shares
        ]
        store.insert("cursors", rows)


def read_positions(store: Store, readers: Sequence[str]) -> dict[str, list[int]]:
    """Return each reader's position in every slot. It is 0 where the reader has saved none."""
    if store.temporary:
        rows = [(*key, at) for key, at in list(_IN_MEMORY.get(store, {}).items()) if key[0] in readers]
    else:
        rows = store.rows(
            "SELECT reader, replicas, replica, max(position) FROM cursors"
            " WHERE reader IN {readers:Array(String)} GROUP BY reader, replicas, replica",
            {"readers": list(readers)},
        )
    groups: dict[tuple[str, int], dict[int, int]] = defaultdict(dict)
    for reader, replicas, replica, position in rows:
        groups[reader, replicas][replica] = position
    positions = {reader: [0] * SLOT_COUNT for reader in readers}
    for (reader, replicas), group in groups.items():
        positions[reader] = list(map(max, positions[reader], _by_slot(replicas, group)))
    return positions


def read_checkpoints(store: Store, reader: str) -> dict[int, Checkpoint]:
    """Return the reader's latest checkpoint in each slot that has one."""
    if store.temporary:
        return {}
    rows = store.rows(
        "SELECT replica, handled_after, handled_until, handled FROM cursors"
        f" WHERE reader = {{reader:String}} AND replicas = {SLOT_COUNT}"
        " ORDER BY handled_until DESC LIMIT 1 BY replica",
        {"reader": reader},
    )
    return {slot: Checkpoint(*checkpoint) for slot, *checkpoint in rows}


def replicas_of_earlier_release(store: Store, reader: str, after: int) -> set[int]:
    """Return the numbers of the replicas that saved a row in an earlier release's form after a time.

    A lone replica saves the same form in every release. Only its lease tells them apart.
    """
    rows = store.rows(
        "SELECT DISTINCT replica FROM cursors WHERE reader = {reader:String}"
        f" AND replicas != {SLOT_COUNT} AND inserted_at > {{after:Int64}}",
        {"reader": reader, "after": after},
    )
    return {replica for (replica,) in rows}


def _by_slot(replicas: int, positions: Mapping[int, int]) -> list[int]:
    by_replica = [positions.get(replica, 0) for replica in range(replicas)]
    if SLOT_COUNT % replicas:  # every one of the replicas may have had traces in every slot
        return [min(by_replica)] * SLOT_COUNT
    return by_replica * (SLOT_COUNT // replicas)
