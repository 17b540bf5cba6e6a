"""The SQL for `model/owners.py`: whether a row is inside a caller's limits, and the owners of many rows."""

from collections.abc import Collection

from fleetlens_core.clock import HOUR
from fleetlens_core.model.owners import MAX_OWNERS, NOT_YET, OWNER_DIMENSIONS, Limits, Owners
from fleetlens_core.model.redacted import hash_suffix, stored_hash_suffix
from fleetlens_core.store import Store, in_chunks

_AGENTS_PER_QUERY = 200


def limit_values(limits: Limits) -> dict[str, list[str]]:
    """Return the parameters that `is_allowed` and `inside` refer to."""
    values = {f"allowed_{name}": sorted(allowed) for name, allowed in limits.items()}
    return values | {f"{name}_hashes": [hash_suffix(each) for each in own] for name, own in values.items()}


def is_allowed(name: str, value: str) -> str:
    """Return a condition that a stored value of a dimension is allowed, as it was sent or as redacted."""
    return (
        f"({value} IN {{allowed_{name}:Array(String)}}"
        f" OR {stored_hash_suffix(value)} IN {{allowed_{name}_hashes:Array(String)}})"
    )


def inside(limits: Limits, column: str = "owners") -> str:
    tests = (
        f"notEmpty({column}['{name}']) AND arrayAll(each -> {is_allowed(name, 'each')}, {column}['{name}'])"
        for name in limits
    )
    return f"({' AND '.join(tests) or 'true'})"


def all_owners(condition: str, *, known_only: bool = False) -> str:
    """Return an aggregate for the owners of the rows that meet the condition, as `together` gives them.

    With `known_only`, a row does not count for a dimension that its run may still name.
    """

    def values(name: str) -> str:
        counts = f"({condition})" + (f" AND NOT has(owners['{NOT_YET}'], '{name}')" if known_only else "")
        return (
            f"if(max(empty(owners['{name}']) AND {counts}), [], arraySort("
            f"groupUniqArrayArrayIf({MAX_OWNERS + 1})(CAST(owners['{name}'], 'Array(String)'), {counts})))"
        )

    lists = ", ".join(f"'{name}', {values(name)}" for name in OWNER_DIMENSIONS)
    return f"mapFilter((dimension, listed) -> length(listed) BETWEEN 1 AND {MAX_OWNERS}, map({lists}))"


def owners_of_agents(store: Store, agents: Collection[str], since: int) -> dict[tuple[str, str], Owners]:
    """Return the owners of the closed runs that arrived since a time, by agent and environment."""
    sql = (
        f"SELECT agent, dimensions['environment'] AS environment, {all_owners('true')} FROM runs"
        " WHERE hour >= {hour:UInt32} AND agent IN {agents:Array(String)} AND state != 'open'"
        " GROUP BY agent, environment"
    )
    return {
        (agent, environment): owners
        for chunk in in_chunks(agents, _AGENTS_PER_QUERY)
        for agent, environment, owners in store.rows(sql, {"hour": max(since, 0) // HOUR, "agents": chunk})
    }
