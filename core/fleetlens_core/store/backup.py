"""Backs up the database while Fleetlens is running, and restores it.

One BACKUP statement does not copy all its tables at the same instant. It could copy a reader's saved position
without the rows that the reader wrote, or miss kept spans while the sweep moves them.

So the tables are copied in parts, in the reverse of the order in which the pipeline writes them. Anything
that a row depends on was written before that row, so it is in the same part or a later one. A crash leaves
the tables in the same kind of state, and every job recovers from a crash.
"""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from clickhouse_connect.driver.binding import format_str

from fleetlens_core.errors import FleetlensError
from fleetlens_core.queries.backup import (
    ORDERED_PARTS,
    backup_status,
    existing_tables,
    publish_restored_batches,
)
from fleetlens_core.settings.clickhouse import ClickHouseSettings
from fleetlens_core.store import Store, cluster
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import TRACKER, progress

PARTS = len(ORDERED_PARTS) + 1
"""The last part holds all the other tables, such as `steps` and `spans`, and the views."""

_MAX_PAUSE_SECONDS = 5
_GIVE_UP_SECONDS = 600  # give up if the server reports nothing for this long


@dataclass(frozen=True)
class Location:
    """Where the ClickHouse server keeps a backup: an S3 URL, or a directory on that server."""

    address: str
    keys: tuple[str, str] | None = field(default=None, repr=False)
    """The S3 access key's id and secret. If None, the server uses its own credentials."""

    def __post_init__(self) -> None:
        if not self.address.startswith(("http://", "https://", "/")):
            raise FleetlensError(
                "Give a bucket's https:// URL, or an absolute path on the ClickHouse server."
            )

    def child(self, name: str) -> "Location":
        return Location(f"{self.address.rstrip('/')}/{name}", self.keys)

    def sql(self) -> str:
        """Return the location as SQL text, in which ClickHouse's logs hide the keys.

        The keys are not bound as parameters, because short parameters travel in the URL, which proxies log.
        """
        if self.address.startswith("/"):
            return f"File({format_str(self.address)})"
        return f"S3({', '.join(map(format_str, (self.address, *(self.keys or ()))))})"


def back_up(store: Store, clickhouse: ClickHouseSettings, location: Location) -> Iterator[int]:
    """Copy the parts one after another, and yield each part's number when it is done."""
    database = clickhouse.database
    # A database that is about to be upgraded lacks the newer tables.
    present = existing_tables(store)
    named = [[cluster.local(table, clickhouse.cluster) for table in part] for part in ORDERED_PARTS]
    parts = [[table for table in part if table in present] for part in named]
    if not all(parts):
        raise FleetlensError(
            f"The database {database} lacks Fleetlens's tables. Check the clickhouse settings."
        )
    subjects = [", ".join(f"TABLE {database}.{table}" for table in part) for part in parts]
    subjects.append(f"DATABASE {database} EXCEPT TABLES {', '.join(t for part in parts for t in part)}")
    for number, subject in enumerate(subjects, 1):
        _run(store, f"BACKUP {subject}{store.on_cluster} TO {location.child(str(number)).sql()}")
        yield number


def restore(store: Store, clickhouse: ClickHouseSettings, location: Location) -> Iterator[int]:
    """Restore into an empty database. The last part goes first, so an unfinished backup fails at once."""
    database = clickhouse.database
    if existing_tables(store):
        raise FleetlensError(
            f"The database {database} has tables. Stop every role and drop the database, then restore."
        )
    for number in range(PARTS, 0, -1):
        _run(store, f"RESTORE DATABASE {database}{store.on_cluster} FROM {location.child(str(number)).sql()}")
        yield number
    publish_restored_batches(store, progress(store, TRACKER))


def _run(store: Store, statement: str) -> None:
    """Start the statement in the background and poll its status, as an HTTP request cannot last hours."""
    operation = secrets.token_hex(16)
    store.command(f"{statement} SETTINGS id = '{operation}' ASYNC", limits={"max_execution_time": 0})
    pause, seen_at = 0.05, time.monotonic()
    while time.monotonic() - seen_at < _GIVE_UP_SECONDS:
        time.sleep(pause)
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)
        try:
            rows = backup_status(store, operation)
        except StoreError as failure:
            reason = str(failure)
            continue
        # Behind a load balancer, only the server that received the statement knows its status.
        reason = "The server may have restarted."
        for status, error in rows:
            if status in ("BACKUP_CREATED", "RESTORED"):
                return
            if status not in ("CREATING_BACKUP", "RESTORING"):
                message = error.partition(", Stack trace")[0]
                raise FleetlensError(f"ClickHouse reports {status}: {message[:600]}")
            seen_at = time.monotonic()
    raise FleetlensError(f"ClickHouse has not reported on the operation for {_GIVE_UP_SECONDS} s. {reason}")
