"""The table `leases`, through which analytics replicas share out the work. Each process has one row."""

from fleetlens_core.model.lease import Lease, StoredLease
from fleetlens_core.store import Store, Values

TABLE = "leases"

_MAX_PROCESSES = 1000  # in a rollout, each of 256 replicas may have two


def save_lease(store: Store, lease: Lease) -> None:
    store.insert(TABLE, [lease])


def leases_renewed_after(store: Store, after: int, limits: Values = None) -> list[StoredLease]:
    """Return the latest version of each lease that was renewed after a time, most recent first."""
    return store.select(
        StoredLease,
        "FROM (SELECT * FROM leases WHERE inserted_at > {after:Int64}"
        f" ORDER BY version DESC LIMIT 1 BY process) ORDER BY inserted_at DESC LIMIT {_MAX_PROCESSES}",
        {"after": after},
        limits,
    )
