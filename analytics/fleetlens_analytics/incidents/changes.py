"""Tells a job that a small table has changed. With the embedded store, asking costs no statement."""

from collections.abc import Sequence

from fleetlens_core.rows import Row
from fleetlens_core.store import Store


def announce(store: Store, table: str) -> None:
    store.publications[table] += 1


def write(store: Store, table: str, rows: Sequence[Row]) -> None:
    try:
        store.insert(table, rows)
    finally:  # an insert that reports a failure may still have been applied
        announce(store, table)


class Watch:
    """Ask `changed`, read the tables, then `commit`. The first answer is always yes."""

    def __init__(self, store: Store, *tables: str) -> None:
        self._store = store
        self._tables = tables
        self._seen: object = None
        self._handled: object = None

    def changed(self) -> bool:
        if self._store.embedded:
            self._seen = [self._store.publications[table] for table in self._tables]
        else:
            selects = (f"SELECT '{table}', count(), max(inserted_at) FROM {table}" for table in self._tables)
            self._seen = sorted(self._store.rows(" UNION ALL ".join(selects)))
        return self._seen != self._handled

    def commit(self) -> None:
        self._handled = self._seen
