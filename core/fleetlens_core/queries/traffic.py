"""The table `traffic`: how many runs and scores each agent had in each five-minute interval.

The table calls an interval a slot. Slots are numbered from the Unix epoch. Where one slot was counted
several times, the table keeps the highest count.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.model import Row
from fleetlens_core.queries.name_hashes import name_hash, name_hash_sql
from fleetlens_core.store import Store, in_chunks

SLOT = 5 * MINUTE


class TrafficCount(Row, kw_only=True):
    slot: int
    environment: str
    service: str
    agent: str
    score: str
    """The name of the score whose runs are counted. Empty for the count of all runs."""
    runs: int


def counts_from(rows: Iterable[tuple[Any, ...]]) -> list[TrafficCount]:
    """Convert rows whose columns are in the order of `TrafficCount`'s fields."""
    return [TrafficCount(**dict(zip(TrafficCount.__struct_fields__, row, strict=True))) for row in rows]


def insert(store: Store, counts: Sequence[TrafficCount]) -> None:
    store.insert("traffic", counts)


def latest_slots(store: Store, first_slot: int, limit: int) -> list[TrafficCount]:
    """Return the latest slot of each environment, service, agent and score. `runs` is left at 0."""
    rows = store.rows(
        "SELECT max(slot) AS latest, environment, service, agent, score, 0 FROM traffic"
        " WHERE slot >= {first:Int64} GROUP BY environment, service, agent, score"
        f" ORDER BY latest DESC LIMIT {limit:d}",
        {"first": first_slot},
    )
    return counts_from(rows)


def runs_by_slot(
    store: Store, series: Iterable[tuple[str, str, str]], first_slot: int, last_slot: int
) -> list[tuple[str, str, str, int, int]]:
    """Return (environment, agent, score, slot, runs) for each given (environment, agent, score)."""
    return store.rows(
        "SELECT environment, agent, score, slot, sum(runs) FROM traffic FINAL"
        " WHERE slot BETWEEN {first:Int64} AND {last:Int64}"
        f" AND {name_hash_sql('environment', 'agent', 'score')} IN {{series:Array(UInt64)}}"
        " GROUP BY environment, agent, score, slot",
        {"series": [name_hash(*names) for names in series], "first": first_slot, "last": last_slot},
    )


def runs_by_hour(
    store: Store, agent_environments: Collection[tuple[str, str]], since: int, until: int
) -> defaultdict[tuple[str, str], Counter[int]]:
    """Count the runs of each (agent, environment), by hour since the epoch."""
    by_hash = {name_hash(*names): names for names in agent_environments}
    found: defaultdict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for hashes in in_chunks(by_hash):
        for names, hour, runs in store.rows(
            f"SELECT {name_hash_sql('agent', 'environment')} AS names, intDiv(slot, {HOUR // SLOT}) AS hour,"
            " sum(runs) FROM traffic FINAL WHERE names IN {names:Array(UInt64)} AND score = ''"
            " AND slot >= {first:Int64} AND slot < {end:Int64} GROUP BY names, hour",
            {"names": hashes, "first": since // SLOT, "end": until // SLOT},
        ):
            found[by_hash[names]][hour] = runs
    return found


def names_with_runs(store: Store, names: Collection[str], since: int, until: int) -> set[str]:
    """Return the names that had runs in the period, whether as a service, an agent or an environment."""
    by_hash = {name_hash(name): name for name in names}
    columns = ", ".join(name_hash_sql(column) for column in ("service", "agent", "environment"))
    return {
        by_hash[name]
        for hashes in in_chunks(by_hash)
        for (name,) in store.rows(
            f"SELECT DISTINCT arrayJoin([{columns}]) AS name FROM traffic"
            " WHERE slot >= {first:Int64} AND slot < {end:Int64} AND name IN {names:Array(UInt64)}",
            {"names": hashes, "first": since // SLOT, "end": until // SLOT},
        )
    }
