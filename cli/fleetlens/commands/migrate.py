"""`fleetlens migrate`."""

import time
from contextlib import ExitStack, closing
from typing import Annotated

import typer

from fleetlens import terminal
from fleetlens.commands import options
from fleetlens.runtime.data_dir import locked
from fleetlens_core.clock import WallClock

_SECONDS_BETWEEN_TRIES = 2


def migrate(
    config: options.Config = None,
    data_dir: options.DataDir = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the statements, and run none of them.")
    ] = False,
    repeat: Annotated[
        bool, typer.Option("--repeat", help="Apply every migration again, for a server new to the cluster.")
    ] = False,
    wait: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Keep trying this long while ClickHouse fails.")
    ] = 0,
) -> None:
    """Create or upgrade the tables, and apply the retention settings. Safe to run twice at once."""
    settings = options.settings(config, {"data_dir": data_dir})
    from fleetlens_core.store import Store, migrations
    from fleetlens_core.store.errors import StoreError

    # Connecting creates the database, which a dry run must not do.
    outside = settings.clickhouse.model_copy(update={"database": "system"})
    connecting = settings.model_copy(update={"clickhouse": outside}) if dry_run else settings
    act = migrations.plan if dry_run else migrations.migrate
    deadline, reported = time.monotonic() + wait, False
    with ExitStack() as stack:
        if settings.clickhouse.url is None:
            stack.enter_context(locked(settings.data_dir))
        store = stack.enter_context(closing(Store(connecting, WallClock())))
        while True:
            try:
                statements = act(store, settings, repeat=repeat)
                break
            except StoreError as error:
                if time.monotonic() >= deadline:
                    raise
                if not reported:
                    terminal.warn(f"Trying for up to {wait} s. {error}")
                reported = True
                time.sleep(_SECONDS_BETWEEN_TRIES)

    database, version = settings.clickhouse.database, max(migrations.migrations())
    if not statements:
        terminal.err.print(f"{database} is up to date, at schema version {version}.")
    elif dry_run:
        opening = [f"CREATE DATABASE IF NOT EXISTS {database}{store.on_cluster}", f"USE {database}"]
        typer.echo("\n".join(f"{statement};" for statement in dict.fromkeys([*opening, *statements])))
    else:
        terminal.err.print(f"Ran {len(statements)} statements. {database} is at schema version {version}.")
