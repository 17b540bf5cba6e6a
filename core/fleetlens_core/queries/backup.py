"""The order in which tables are backed up, and the statements of a backup. See `store/backup.py`."""

from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Stream, publish_after_crash

# Existing backups have this number of parts, so it must not change. If a new table's rows depend on another
# table, list it in an earlier part than that table. Otherwise it needs no entry.
ORDERED_PARTS = (
    # Incident ids are derived from the cause. So if an action were restored without its incident, it would
    # apply to the next incident with that cause.
    ("cursors", "incident_actions", "silences", "acceptances"),
    ("batches", "incidents", "verdicts", "learned"),
    ("notifications", "alert_decisions", "incident_findings", "summaries"),
    ("findings", "trace_index", "scores"),
    ("hot_spans",),
)


def publish_restored_batches(store: Store, since: int) -> None:
    """Publish the batches whose rows are in the backup but whose manifests, copied earlier, are not.

    The tracker and the sampler do the same for their own tables when they start.
    """
    for table in ("hot_spans", "spans", "scores", "notes"):
        publish_after_crash(store, Stream.SPANS, table, since)
    publish_after_crash(store, Stream.FINDINGS, "pins", since)


def existing_tables(store: Store) -> set[str]:
    rows = store.rows("SELECT name FROM system.tables WHERE database = currentDatabase()")
    return {name for (name,) in rows}


def backup_status(store: Store, operation_id: str) -> list[tuple[str, str]]:
    """Return the status and error text of a backup or restore, or no row if this server does not know it."""
    sql = "SELECT toString(status), error FROM system.backups WHERE id = {id:String}"
    return store.rows(sql, {"id": operation_id})
