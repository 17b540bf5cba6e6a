"""The `cursors` table: how far each reader of a feed has read. `store/feeds.py` explains feeds."""

from collections.abc import Sequence

from fleetlens_core.model import Row
from fleetlens_core.store import Store


class Cursor(Row, kw_only=True):
    reader: str
    replicas: int
    replica: int
    position: int
    """The replica has handled the batches that were published up to this time."""


def save_cursor(store: Store, cursor: Cursor) -> None:
    store.insert("cursors", [cursor])


def read_cursors(store: Store, readers: Sequence[str]) -> list[Cursor]:
    """Return the latest cursor of each replica, for every number of replicas that a reader has run with."""
    rows = store.rows(
        "SELECT reader, replicas, replica, max(position) FROM cursors"
        " WHERE reader IN {readers:Array(String)} GROUP BY reader, replicas, replica",
        {"readers": list(readers)},
    )
    return [
        Cursor(reader=reader, replicas=replicas, replica=replica, position=position)
        for reader, replicas, replica, position in rows
    ]
