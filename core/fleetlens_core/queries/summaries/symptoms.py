"""The summaries that symptoms are learned from, and counts of symptoms."""

from collections.abc import Sequence
from typing import NamedTuple

from fleetlens_core.model.symptom import (
    LATER_TURN,
    SYMPTOM,
    SYMPTOM_RATE,
    USED_TOOLS,
    Symptom,
)
from fleetlens_core.queries.summaries.baselines import RecentRuns
from fleetlens_core.store import Store

_MAX_GROUPS = 20_000
_HABIT_KEY = f"concat(agent, '\\n', name, '\\n', toString(toUInt8(measures['{LATER_TURN}'])))"
_COULD_USE_TOOLS = f"mapContains(measures, '{USED_TOOLS}')"
_USED = f"measures['{USED_TOOLS}']"


class ToolUse(NamedTuple):
    """How many runs of an agent, or of one of its releases, used a tool or a retrieval."""

    key: str
    """Three lines: the agent's name, the root span's name, and 1 for later turns or else 0."""
    release: str
    """`dimension=value`, or empty for all of the agent's runs."""
    runs: int
    used: int
    first_used: list[int]
    """0 or 1 for each of the earliest runs."""
    first_seen: int


def tool_use(
    store: Store, recent: RecentRuns, release_dimensions: Sequence[str], min_runs: int, first_runs: int
) -> list[ToolUse]:
    """Return the groups with at least `min_runs` runs. Any dimension that ends in `version` is a release."""
    rows = recent.rows(
        store,
        f"SELECT {_HABIT_KEY} AS habit, release, count() AS runs, countIf({_USED} > 0),"
        f" arrayMap(run -> run.2, groupArraySorted({first_runs:d})((started_at, {_USED} > 0))),"
        f" min(first_seen) FROM {recent.table}"
        " ARRAY JOIN arrayPushFront(arrayMap(key -> concat(key, '=', dimensions[key]),"
        " arrayFilter(key -> has({releases:Array(String)}, key) OR endsWith(key, 'version'),"
        " mapKeys(dimensions))), '') AS release"
        f" WHERE {_COULD_USE_TOOLS} GROUP BY habit, release HAVING runs >= {min_runs:d}"
        f" ORDER BY runs DESC, release LIMIT {_MAX_GROUPS}",
        releases=list(release_dimensions),
    )
    return [ToolUse(*row) for row in rows]


def unmarked_runs_without_tools(store: Store, recent: RecentRuns, key: str, limit: int) -> list[str]:
    """Return the ids of an agent's latest runs that used no tool, and do not yet have that symptom."""
    rows = recent.rows(
        store,
        f"SELECT trace_id FROM {recent.table} WHERE {_HABIT_KEY} = {{key:String}} AND {_COULD_USE_TOOLS}"
        f" AND {_USED} = 0 AND measures['{SYMPTOM}{Symptom.NO_TOOL_USED}'] = 0"
        f" ORDER BY started_at DESC LIMIT {limit:d}",
        key=key,
    )
    return [trace_id for (trace_id,) in rows]


def symptom_totals(store: Store) -> tuple[int, int, dict[str, int]]:
    """Return how many runs could show all symptoms, how many of those have one, and the runs of each."""
    [(shown, affected, (names, counts))] = store.rows(
        f"SELECT countIf(mapContains(measures, '{SYMPTOM_RATE}')), countIf(measures['{SYMPTOM_RATE}'] > 0),"
        " sumMap(mapKeys(measures), mapValues(measures)) FROM runs"
    )
    runs = {name: int(count) for name, count in zip(names, counts, strict=True) if name.startswith(SYMPTOM)}
    return shown, affected, {name.removeprefix(SYMPTOM): count for name, count in runs.items() if count}
