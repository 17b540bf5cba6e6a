"""Backing up the database while every role runs, and restoring it.

One BACKUP statement does not copy its tables at the same instant. It could hold a reader's saved place
without the rows that the reader wrote, or miss kept spans while the sweep moves them. So the tables are
copied in parts, in the reverse of the order in which the pipeline writes them. Whatever a row relies on
was written before it, and is in the same part or a later one. That is also what a crash leaves, and every
job recovers from a crash.
"""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from clickhouse_connect.driver.binding import format_str

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.clickhouse import ClickHouseSettings
from fleetlens_core.store import Store, cluster
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import TRACKER, Stream, progress, publish_stranded

# Stored backups have this number of parts. A new table that depends on another belongs in an earlier part
# than that one. Otherwise it needs no entry.
_ORDERED_PARTS = (
    # An incident's id follows from its cause, so an action without its incident would apply to the next.
    ("cursors", "incident_actions", "silences", "acceptances"),
    ("batches", "incidents", "verdicts", "learned"),
    ("notifications", "page_decisions", "incident_findings", "summaries"),
    ("findings", "trace_index", "scores"),
    ("hot_spans",),
)
PARTS = len(_ORDERED_PARTS) + 1
"""The last part holds all the other tables, such as `steps` and `spans`, and the views."""

_LONGEST_PAUSE_SECONDS = 5
_UNSEEN_SECONDS = 600


@dataclass(frozen=True)
class Location:
    """Where the ClickHouse server keeps a backup: an S3 URL, or a directory of its own."""

    address: str
    keys: tuple[str, str] | None = field(default=None, repr=False)
    """The access key's id and secret. None: the server's own credentials."""

    def __post_init__(self) -> None:
        if not self.address.startswith(("http://", "https://", "/")):
            raise FleetlensError(
                "Give a bucket's https:// URL, or an absolute path on the ClickHouse server."
            )

    def child(self, name: str) -> "Location":
        return Location(f"{self.address.rstrip('/')}/{name}", self.keys)

    def sql(self) -> str:
        """Not bound: short parameters travel in the URL, which proxies log. ClickHouse hides these keys."""
        if self.address.startswith("/"):
            return f"File({format_str(self.address)})"
        return f"S3({', '.join(map(format_str, (self.address, *(self.keys or ()))))})"


def back_up(store: Store, clickhouse: ClickHouseSettings, location: Location) -> Iterator[int]:
    """Copy the parts in turn, and give the number of each when it is done."""
    database = clickhouse.database
    # A database that is about to be upgraded lacks the newer tables.
    present = _tables(store)
    named = [[cluster.local(table, clickhouse.cluster) for table in part] for part in _ORDERED_PARTS]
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
    """Fill an empty database. The last part goes first, so that an unfinished backup fails at once."""
    database = clickhouse.database
    if _tables(store):
        raise FleetlensError(
            f"The database {database} has tables. Stop every role and drop the database, then restore."
        )
    for number in range(PARTS, 0, -1):
        _run(store, f"RESTORE DATABASE {database}{store.on_cluster} FROM {location.child(str(number)).sql()}")
        yield number
    # These rows were copied later than the manifests. The tracker and the sampler see to their own.
    since = progress(store, TRACKER)
    for table in ("hot_spans", "spans", "scores", "notes"):
        publish_stranded(store, Stream.SPANS, table, since)
    publish_stranded(store, Stream.FINDINGS, "pins", since)


def _tables(store: Store) -> set[str]:
    return {
        name for (name,) in store.rows("SELECT name FROM system.tables WHERE database = currentDatabase()")
    }


def _run(store: Store, statement: str) -> None:
    """Start it in the background and ask how it is going, since no HTTP request may last for hours."""
    operation = secrets.token_hex(16)
    store.command(f"{statement} SETTINGS id = '{operation}' ASYNC", limits={"max_execution_time": 0})
    pause, seen_at = 0.05, time.monotonic()
    while time.monotonic() - seen_at < _UNSEEN_SECONDS:
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        try:
            rows = store.rows(
                "SELECT toString(status), error FROM system.backups WHERE id = {id:String}", {"id": operation}
            )
        except StoreError as failure:
            reason = str(failure)
            continue
        # Behind a load balancer, only the server that took the statement knows of it.
        reason = "The server may have restarted."
        for status, error in rows:
            if status in ("BACKUP_CREATED", "RESTORED"):
                return
            if status not in ("CREATING_BACKUP", "RESTORING"):
                message = error.partition(", Stack trace")[0]
                raise FleetlensError(f"ClickHouse reports {status}: {message[:600]}")
            seen_at = time.monotonic()
    raise FleetlensError(f"ClickHouse has not reported on the operation for {_UNSEEN_SECONDS} s. {reason}")
