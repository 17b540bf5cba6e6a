"""`fleetlens backup` and `fleetlens restore`: copy the database of a ClickHouse server, and bring it back."""

import os
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetlens import terminal
from fleetlens.commands import options
from fleetlens_core.clock import WallClock
from fleetlens_core.errors import FleetlensError

if TYPE_CHECKING:
    from fleetlens_core.settings import Settings

_KEY_VARIABLES = ("BACKUP_ACCESS_KEY_ID", "BACKUP_SECRET_ACCESS_KEY")


def backup(
    destination: Annotated[
        str, typer.Argument(help="An S3 URL, or a directory on the ClickHouse server.", show_default=False)
    ],
    config: options.Config = None,
) -> None:
    """Back up the database into a new dated folder, and print its address. Fleetlens can keep running.

    S3 keys are read from BACKUP_ACCESS_KEY_ID and BACKUP_SECRET_ACCESS_KEY.
    """
    settings = _server_settings(config)
    from fleetlens_core.store import Store
    from fleetlens_core.store.backup import PARTS, Location, back_up

    location = Location(destination, _s3_keys()).child(f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}")
    with closing(Store(settings, WallClock())) as store:
        for number in back_up(store, settings.clickhouse, location):
            terminal.err.print(f"Copied part {number} of {PARTS}.")
    typer.echo(location.address)


def restore(
    source: Annotated[str, typer.Argument(help="The address that `backup` printed.", show_default=False)],
    config: options.Config = None,
) -> None:
    """Restore a backup. First stop every Fleetlens process and drop the database.

    S3 keys are read from BACKUP_ACCESS_KEY_ID and BACKUP_SECRET_ACCESS_KEY.
    """
    settings = _server_settings(config)
    from fleetlens_core.store import Store, backup

    with closing(Store(settings, WallClock())) as store:
        for number in backup.restore(store, settings.clickhouse, backup.Location(source, _s3_keys())):
            terminal.err.print(f"Restored part {number} of {backup.PARTS}.")
    terminal.err.print(f"{settings.clickhouse.database} is restored. You can start Fleetlens again.")


def _server_settings(config: Path | None) -> "Settings":
    settings = options.settings(config)
    if settings.clickhouse.url is None:
        raise FleetlensError(
            "This command needs a ClickHouse server (clickhouse.url)."
            " For the embedded store, stop Fleetlens and copy the data directory."
        )
    return settings


def _s3_keys() -> tuple[str, str] | None:
    key_id, secret = (os.environ.get(name, "").strip() for name in _KEY_VARIABLES)
    if bool(key_id) != bool(secret):
        raise FleetlensError(f"Set both {' and '.join(_KEY_VARIABLES)}, or neither.")
    return (key_id, secret) if key_id else None
