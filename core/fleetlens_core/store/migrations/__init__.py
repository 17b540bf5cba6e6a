"""Numbered migrations: the modules `mNNNN_*.py`, each with a list of `CHANGES`.

A released migration is never edited. Every change is safe to repeat, so no lock is needed if a migration
is interrupted or two processes run it at once.
"""

import importlib
import pkgutil
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, cluster
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.migrations import by_slot
from fleetlens_core.store.migrations.schema import Change, ChangeRetention, Table, Target, statements

_APPLIED_VERSIONS = Table(name="schema_migrations", columns="version UInt32", order_by="version")

# The errors that a process gets when another is migrating at the same time: TABLE_ALREADY_EXISTS,
# REPLICA_ALREADY_EXISTS, CANNOT_ASSIGN_ALTER.
_CONFLICT_CODES = {57, 253, 517}
_MAX_CONFLICTS = 8


@cache
def migrations() -> dict[int, list[Change]]:
    names = sorted(m.name for m in pkgutil.iter_modules(__path__) if re.match(r"m\d{4}_", m.name))
    return {int(name[1:5]): importlib.import_module(f"{__name__}.{name}").CHANGES for name in names}


def tables() -> list[Table]:
    changes = [change for changes in migrations().values() for change in changes]
    retention = {each.table: each.retention for each in changes if isinstance(each, ChangeRetention)}
    created = (each for each in changes if isinstance(each, Table))
    return [replace(table, retention=retention.get(table.name, table.retention)) for table in created]


def migrate(store: Store, settings: Settings, *, repeat: bool = False) -> list[str]:
    """Apply pending migrations and the configured retention. Return the statements that were run."""
    done: list[str] = []
    conflicts = 0
    while True:
        try:
            for statement in plan(store, settings, repeat=repeat):
                store.command(statement)
                done.append(statement)
            return done
        except StoreError as error:
            conflicts += 1
            if getattr(error.__cause__, "code", None) not in _CONFLICT_CODES or conflicts > _MAX_CONFLICTS:
                raise
            time.sleep(random.uniform(0, conflicts / 2))


def plan(store: Store, settings: Settings, *, repeat: bool = False) -> list[str]:
    """Return the statements that `migrate` would run. This only reads, so `store` may use another database.

    `repeat` also includes the migrations that are already applied, for a server that has joined the cluster.
    A store on a simulated clock is disposable, so its tables get no fsync and no retention.
    """
    database, name = settings.clickhouse.database, settings.clickhouse.cluster
    engines: dict[str, str] = dict(
        store.rows(
            "SELECT name, engine_full FROM system.tables WHERE database = {db:String}", {"db": database}
        )
    )
    if cluster.local(by_slot.SPARE, name) in engines:
        raise FleetlensError(
            f"The steps in {database} are being sorted by slot. If `fleetlens migrate --sort-by-slot` is no"
            " longer running, run it again to finish."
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
            planned += statements(_APPLIED_VERSIONS, target)
        for version in pending:
            changes = (_laid_out(change, store, target) for change in migrations()[version])
            planned += [each for change in changes for each in statements(change, target)]
            if not store.temporary:
                planned.append(f"INSERT INTO {_APPLIED_VERSIONS.name} (version) SELECT {version}")
    return planned if store.clock.simulated else [*planned, *_retention(settings, engines)]


def sort_steps_by_slot(
    store: Store, settings: Settings, report: Callable[[str], None] = lambda _: None
) -> None:
    """Give `steps` the layout that `by_slot.py` describes, unless it has it. Then call `migrate`."""
    [steps] = (table for table in tables() if table.name == by_slot.TABLE)
    by_slot.rewrite(store, steps, _target(store, settings), report)


def _laid_out(change: Change, store: Store, target: Target) -> Change:
    if store.embedded or not (isinstance(change, Table) and change.name == by_slot.TABLE):
        return change
    # A server that joins a cluster must create the table as its replicas have it.
    return change if by_slot.has_earlier_layout(store, target) else by_slot.sorted_by_slot(change)


def _applied(store: Store, settings: Settings, engines: dict[str, str]) -> set[int]:
    if _APPLIED_VERSIONS.name not in engines:
        return set()
    database = settings.clickhouse.database
    distributed = engines[_APPLIED_VERSIONS.name].startswith("Distributed")
    if distributed != bool(settings.clickhouse.cluster):
        raise FleetlensError(
            f"The database {database} was made {'with' if distributed else 'without'} clickhouse.cluster, and"
            " its tables cannot be converted. Put the setting back, or choose another clickhouse.database."
        )
    applied = {
        version for (version,) in store.rows(f"SELECT version FROM {database}.{_APPLIED_VERSIONS.name}")
    }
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
    # Ask every server for the original number of slots, because this server may have just joined.
    earlier = store.scalar(
        f"SELECT engine_full FROM clusterAllReplicas('{name}', system.tables)"
        " WHERE database = {db:String} AND name = 'cursors' LIMIT 1",
        {"db": database},
    )
    if earlier:
        slots = int(re.findall(r"\d+", earlier)[-1])
    else:
        slots = cluster.describe(name, store.rows(cluster.SHARDS_QUERY, {"cluster": name})).slots
    return Target(database=database, synced=synced, cluster=name, first_slots=slots)


def _retention(settings: Settings, engines: dict[str, str]) -> Iterator[str]:
    name = settings.clickhouse.cluster
    for table in tables():
        if table.retention is None:
            continue
        local_table = cluster.local(table.name, name)
        period = f"toIntervalSecond({int(getattr(settings.retention, table.retention).total_seconds())})"
        if period not in engines.get(local_table, ""):
            start = f"toDateTime(intDiv({table.expires_from}, 1000000000))"
            yield f"ALTER TABLE {local_table}{cluster.on_cluster(name)} MODIFY TTL {start} + {period}"
