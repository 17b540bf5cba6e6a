"""The table `damage`: the damaged data parts and spool files that Fleetlens has found."""

from collections.abc import Sequence

from fleetlens_core.model.health import SPOOL, Damage, DamagedPlace
from fleetlens_core.store import Store, Values

TABLE = "damage"

_MAX_IDS = 100_000
_MAX_UNREPAIRED = 1000


def insert(store: Store, damage: Sequence[Damage]) -> None:
    store.insert(TABLE, damage)


def part_ids(store: Store) -> set[str]:
    """Return the ids of the damaged data parts that have been recorded."""
    sql = f"SELECT id FROM damage WHERE place != '{SPOOL}' ORDER BY found_at DESC LIMIT {_MAX_IDS}"
    return {damage_id for (damage_id,) in store.rows(sql)}


def unrepaired(store: Store) -> list[Damage]:
    return store.select(
        Damage, f"FROM damage FINAL WHERE NOT repaired ORDER BY found_at LIMIT {_MAX_UNREPAIRED}"
    )


def by_place(store: Store, since: int, limits: Values = None) -> list[DamagedPlace]:
    """Return the total damage found since a time, for each table and for the spools."""
    # A repair counts the traces of a whole partition, so two repairs of one partition are not added up.
    rows = store.rows(
        "SELECT place, sum(files), sum(uncounted), sum(counted_rows), min(done), sum(rebuilt), sum(lost),"
        " min(first_found), max(last_found) FROM ("
        "SELECT place, count() AS files, countIf(rows IS NULL) AS uncounted,"
        " sum(ifNull(rows, 0)) AS counted_rows, min(repaired) AS done, max(rebuilt_traces) AS rebuilt,"
        " max(lost_traces) AS lost, min(found_at) AS first_found, max(found_at) AS last_found"
        " FROM damage FINAL WHERE found_at >= {since:Int64} GROUP BY place, partition"
        ") GROUP BY place ORDER BY place",
        {"since": since},
        limits,
    )
    return [DamagedPlace(*row) for row in rows]
