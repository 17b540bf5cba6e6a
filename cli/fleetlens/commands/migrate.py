"""`fleetlens migrate`: create or upgrade the tables."""

import time
from contextlib import ExitStack, closing
from typing import Annotated

import typer

from fleetlens import terminal
from fleetlens.commands import options
from fleetlens.runtime.data_dir import locked
from fleetlens_core.clock import WallClock
from fleetlens_core.errors import FleetlensError

_SECONDS_BETWEEN_TRIES = 2


def migrate(
    config: options.Config = None,
    data_dir: options.DataDir = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the SQL statements without running them.")
    ] = False,
    repeat: Annotated[
        bool, typer.Option("--repeat", help="Apply every migration again, for a new server in the cluster.")
    ] = False,
    sort_by_slot: Annotated[
        bool,
        typer.Option(
            "--sort-by-slot",
            help="Rewrite an earlier release's steps, so that each analytics replica reads only its share."
            " Stop analytics and the API first, and run only one at a time.",
        ),
    ] = False,
    wait: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Retry for this long if ClickHouse is unavailable.")
    ] = 0,
) -> None:
    """Create or upgrade the tables, and apply the retention settings. It is safe to run two at once."""
    settings = options.settings(config, {"data_dir": data_dir})
    if sort_by_slot and dry_run:
        raise FleetlensError("--sort-by-slot has no dry run. Drop one of the two options.")
    if sort_by_slot and settings.clickhouse.url is None:
        raise FleetlensError("--sort-by-slot is for replicas, which the embedded store never has.")
    from fleetlens_core.store import Store, migrations
    from fleetlens_core.store.errors import StoreError

    # Connecting creates the configured database, so a dry run connects to `system` instead.
    system_database = settings.clickhouse.model_copy(update={"database": "system"})
    connection_settings = settings.model_copy(update={"clickhouse": system_database}) if dry_run else settings
    migrate_or_plan = migrations.plan if dry_run else migrations.migrate
    deadline, reported = time.monotonic() + wait, False
    with ExitStack() as stack:
        if settings.clickhouse.url is None:
            stack.enter_context(locked(settings.data_dir))
        store = stack.enter_context(closing(Store(connection_settings, WallClock())))
        while True:
            try:
                if sort_by_slot:
                    migrations.sort_steps_by_slot(store, settings, terminal.err.print)
                statements = migrate_or_plan(store, settings, repeat=repeat)
                break
            except StoreError as error:
                if time.monotonic() >= deadline:
                    raise
                if not reported:
                    terminal.warn(f"Retrying for up to {wait} s. {error}")
                reported = True
                time.sleep(_SECONDS_BETWEEN_TRIES)

    database, version = settings.clickhouse.database, max(migrations.migrations())
    if not statements:
        terminal.err.print(f"{database} is up to date, at schema version {version}.")
    elif dry_run:
        opening = [f"CREATE DATABASE IF NOT EXISTS {database}{store.on_cluster}", f"USE {database}"]
        rest = [each for each in statements if each not in opening]
        typer.echo("\n".join(f"{statement};" for statement in (*opening, *rest)))
    else:
        terminal.err.print(f"Ran {len(statements)} statements. {database} is at schema version {version}.")
