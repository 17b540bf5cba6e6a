"""Numbered migrations: the modules `mNNNN_*.py`, each with a list of `CHANGES`.

A released migration is never edited. Every change is safe to repeat, so a migration that was cut
short, or is run twice at once, needs no lock.
"""

import importlib
import pkgutil
import re
from collections.abc import Iterator
from functools import cache

from fleetlens_core.errors import FleetlensError
from fleetlens_core.migrations.schema import Change, Table, statements
from fleetlens_core.rows import Row
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_LEDGER = Table(name="schema_migrations", columns="version UInt32", order_by="version")


class _Applied(Row, kw_only=True):
    version: int


@cache
def migrations() -> dict[int, list[Change]]:
    names = sorted(m.name for m in pkgutil.iter_modules(__path__) if re.match(r"m\d{4}_", m.name))
    return {int(name[1:5]): importlib.import_module(f"{__name__}.{name}").CHANGES for name in names}


def tables() -> list[Table]:
    return [change for changes in migrations().values() for change in changes if isinstance(change, Table)]


def migrate(store: Store, settings: Settings) -> None:
    """Bring the store up to this release and to the configured retention.

    A store on a simulated clock is a scratch one: it syncs nothing, and expires nothing by wall time.
    """
    durable = not store.clock.simulated
    for statement in statements(_LEDGER, durable=durable):
        store.command(statement)
    applied = {version for (version,) in store.rows("SELECT DISTINCT version FROM schema_migrations")}
    if (newest := max(applied, default=0)) > max(migrations()):
        raise FleetlensError(
            f"This store has schema version {newest}, from a newer Fleetlens; this release knows"
            f" {max(migrations())}. Upgrade Fleetlens, or point it at another database or data directory."
        )
    for version, changes in migrations().items():
        if version not in applied:
            for change in changes:
                for statement in statements(change, durable=durable):
                    store.command(statement)
            store.insert("schema_migrations", [_Applied(version=version)])
    if durable:
        for statement in _retention(store, settings):
            store.command(statement)


def _retention(store: Store, settings: Settings) -> Iterator[str]:
    engines = dict(
        store.rows("SELECT name, engine_full FROM system.tables WHERE database = currentDatabase()")
    )
    for table in tables():
        if table.retention is None:
            continue
        period = f"toIntervalSecond({int(getattr(settings.retention, table.retention).total_seconds())})"
        if period not in engines[table.name]:
            start = f"toDateTime(intDiv({table.expires_from}, 1000000000))"
            yield f"ALTER TABLE {table.name} MODIFY TTL {start} + {period}"
