"""Numbered migrations: the modules `mNNNN_*.py`, each with a list of `CHANGES`.

A released migration is never edited. Every change is safe to repeat, so a migration that was cut
short, or is run twice at once, needs no lock.
"""

import importlib
import pkgutil
import random
import re
import time
from collections.abc import Iterator
from functools import cache

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, cluster
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.migrations.schema import Change, Table, Target, statements

_LEDGER = Table(name="schema_migrations", columns="version UInt32", order_by="version")

# What the loser of a race between two migrations is told: TABLE_ALREADY_EXISTS, REPLICA_ALREADY_EXISTS,
# CANNOT_ASSIGN_ALTER.
_CLASHES = {57, 253, 517}
_MOST_CLASHES = 8


@cache
def migrations() -> dict[int, list[Change]]:
    names = sorted(m.name for m in pkgutil.iter_modules(__path__) if re.match(r"m\d{4}_", m.name))
    return {int(name[1:5]): importlib.import_module(f"{__name__}.{name}").CHANGES for name in names}


def tables() -> list[Table]:
    return [change for changes in migrations().values() for change in changes if isinstance(change, Table)]


def migrate(store: Store, settings: Settings, *, repeat: bool = False) -> list[str]:
    """Bring the store up to this release and to the configured retention. Gives the statements it ran."""
    done: list[str] = []
    clashes = 0
    while True:
        try:
            for statement in plan(store, settings, repeat=repeat):
                store.command(statement)
                done.append(statement)
            return done
        except StoreError as error:
            clashes += 1
            if getattr(error.__cause__, "code", None) not in _CLASHES or clashes > _MOST_CLASHES:
                raise
            time.sleep(random.uniform(0, clashes / 2))


def plan(store: Store, settings: Settings, *, repeat: bool = False) -> list[str]:
    """The statements that `migrate` would run. This only reads, from any database of the same server.

    `repeat` includes the migrations that have been applied, for a server that has joined the cluster.
    A store on a simulated clock is a scratch one: it syncs nothing, and expires nothing by wall time.
    """
    database, name = settings.clickhouse.database, settings.clickhouse.cluster
    engines: dict[str, str] = dict(
        store.rows(
            "SELECT name, engine_full FROM system.tables WHERE database = {db:String}", {"db": database}
        )
    )
    applied = _applied(store, settings, engines)
    if repeat:
        applied, engines = set(), {}
    planned: list[str] = []
    if pending := [version for version in migrations() if version not in applied]:
        target = _target(store, settings)
        if repeat:
            planned.append(f"CREATE DATABASE IF NOT EXISTS {database}{cluster.on_cluster(name)}")
        if not store.temporary:
            planned += statements(_LEDGER, target)
        for version in pending:
            planned += [each for change in migrations()[version] for each in statements(change, target)]
            if not store.temporary:
                planned.append(f"INSERT INTO {_LEDGER.name} (version) SELECT {version}")
    return planned if store.clock.simulated else [*planned, *_retention(settings, engines)]


def _applied(store: Store, settings: Settings, engines: dict[str, str]) -> set[int]:
    if _LEDGER.name not in engines:
        return set()
    database = settings.clickhouse.database
    distributed = engines[_LEDGER.name].startswith("Distributed")
    if distributed != bool(settings.clickhouse.cluster):
        raise FleetlensError(
            f"The database {database} was made {'with' if distributed else 'without'} clickhouse.cluster, and"
            " its tables cannot be converted. Put the setting back, or choose another clickhouse.database."
        )
    applied = {version for (version,) in store.rows(f"SELECT version FROM {database}.{_LEDGER.name}")}
    if (newest := max(applied, default=0)) > max(migrations()):
        raise FleetlensError(
            f"This store has schema version {newest}, from a newer Fleetlens; this release knows"
            f" {max(migrations())}. Upgrade Fleetlens, or point it at another database or data directory."
        )
    return applied


def _target(store: Store, settings: Settings) -> Target:
    database, name = settings.clickhouse.database, settings.clickhouse.cluster
    # ClickHouse Cloud keeps its parts in object storage, where there is nothing to sync.
    synced = not (store.clock.simulated or store.scalar("SELECT getSetting('cloud_mode')"))
    if not name:
        return Target(database=database, synced=synced)
    # Asked of every server, because this one may be the newcomer.
    earlier = store.scalar(
        f"SELECT engine_full FROM clusterAllReplicas('{name}', system.tables)"
        " WHERE database = {db:String} AND name = 'cursors' LIMIT 1",
        {"db": database},
    )
    if earlier:
        slots = int(re.findall(r"\d+", earlier)[-1])
    else:
        slots = cluster.describe(name, store.rows(cluster.SHARDS, {"cluster": name})).slots
    return Target(database=database, synced=synced, cluster=name, first_slots=slots)


def _retention(settings: Settings, engines: dict[str, str]) -> Iterator[str]:
    name = settings.clickhouse.cluster
    for table in tables():
        if table.retention is None:
            continue
        holder = cluster.local(table.name, name)
        period = f"toIntervalSecond({int(getattr(settings.retention, table.retention).total_seconds())})"
        if period not in engines.get(holder, ""):
            start = f"toDateTime(intDiv({table.expires_from}, 1000000000))"
            yield f"ALTER TABLE {holder}{cluster.on_cluster(name)} MODIFY TTL {start} + {period}"
