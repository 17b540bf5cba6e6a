"""The counts behind the coverage report: gaps by agent, names that hold an id, and clock offsets.

There can be as many different names as runs, so the names are grouped here and not in Python.
`analytics/coverage/ids_in_names.py` explains how a name with an id is told from a real name.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

from fleetlens_core.clock import HOUR
from fleetlens_core.model.run import CLOCK_OFFSET
from fleetlens_core.store import Store, Values
from fleetlens_core.store.feeds import batch_floor

_MAX_AGENTS = 1000
_MAX_SERVICES = 100
_MAX_PATTERNS = 50  # per attribute
_MAX_PATTERN_LENGTH = 300
_MAX_TOOL_CALLS = 200_000

_FEW_RUNS = 10  # a name with more runs is a real name. A name with a session's id may have several runs.
# A pattern with a long id is reported if it has this many rarely used names, and they are this share of it.
_MIN_NAMES = 20
_SHARE_WITH_FEW_RUNS = 0.8
# Real names often hold a short number. Such a pattern needs more names, and nearly all must be used once.
_MIN_NUMBERED = 50
_SHARE_USED_ONCE = 0.9
_SHARED_START = 4  # characters

_UUID_OR_EMAIL = "(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-z._+]+@[0-9a-z.-]+[.][a-z]{2,}"
# A word of hexadecimal digits, or a long word in which digits and letters alternate.
_IS_ID = "(match(word, '^[0-9a-fA-F]{6,}$') OR (length(word) >= 8 AND match(word, '[0-9][A-Za-z]+[0-9]')))"
_WORDS = f"extractAll(replaceRegexpAll(name, '{_UUID_OR_EMAIL}', '000000'), '[0-9A-Za-z]+|[^0-9A-Za-z]+')"
_WITHOUT_LONG_IDS = f"arrayStringConcat(arrayMap(word -> if({_IS_ID}, '<id>', word), {_WORDS}))"
_WITHOUT_NUMBERS = f"replaceRegexpAll({_WITHOUT_LONG_IDS}, '[0-9]+', '<id>')"
# The pattern of the column `name`, such as `support-<id>`. It is slow, so apply it after grouping by name.
_PATTERN = (
    f"leftUTF8(replaceRegexpAll({_WITHOUT_NUMBERS}, '<id>([-_.:]?<id>)+', '<id>'), {_MAX_PATTERN_LENGTH})"
)

_ARRIVED = "hour >= {hour:UInt32} AND first_seen >= {since:Int64} AND first_seen < {until:Int64}"
_IN_PERIOD = f"is_run AND {_ARRIVED} AND ({{agent:String}} = '' OR agent = {{agent:String}})"


class Period(NamedTuple):
    """Selects the runs that first arrived from `since` until just before `until`."""

    since: int
    until: int
    agent: str = ""
    """Empty for all agents."""

    def parameters(self) -> dict[str, object]:
        return {**self._asdict(), "hour": self.since // HOUR}


class NameGroup(NamedTuple):
    """Names of one attribute that seem to differ only by an id."""

    attribute: str
    pattern: str
    """Empty if the names were grouped because they have the same start and length."""
    lowest_name: str
    highest_name: str
    names: int
    example_name: str
    example_trace: str


# An agent without a name uses its service's name. An id in that name is reported for the service only.
_RUN_NAMES = f"""
    SELECT named.1 AS attribute, named.2 AS name, count() AS runs, max(trace_id) AS example
    FROM summaries FINAL ARRAY JOIN [
        ('agent', if(agent = service, '', toString(agent))), ('service', toString(service)),
        ('environment', toString(dimensions['environment'])), ('model', toString(model))
    ] AS named
    WHERE {_IN_PERIOD} AND named.2 != '' GROUP BY attribute, named.2
"""
_TOOL_NAMES = f"""
    SELECT 'tool' AS attribute, toString(tool) AS name, uniqExact(trace_id) AS runs, max(trace_id) AS example
    FROM (
        SELECT tool, trace_id FROM steps WHERE batch_id >= {{first:String}} AND batch_id < {{last:String}}
            AND kind = 'tool' ORDER BY batch_id DESC LIMIT {_MAX_TOOL_CALLS}
    ) GROUP BY tool
"""
_NAMES_WITH_PATTERNS = f"""
    SELECT attribute, name, runs, example,
        if(
            countIf(long_id AND runs <= {_FEW_RUNS}) OVER alike
                >= greatest({_MIN_NAMES}, {_SHARE_WITH_FEW_RUNS} * count() OVER alike)
            OR countIf(runs = 1) OVER alike
                >= greatest({_MIN_NUMBERED}, {_SHARE_USED_ONCE} * count() OVER alike),
            own_pattern, ''
        ) AS pattern
    FROM (
        SELECT attribute, name, runs, example, {_PATTERN} AS own_pattern,
            {_WITHOUT_LONG_IDS} != name AS long_id
        FROM ({_RUN_NAMES} UNION ALL {_TOOL_NAMES})
    )
    WINDOW alike AS (PARTITION BY attribute, own_pattern)
"""
# Names that no pattern explains are grouped by their start and length.
_NAME_GROUPS = f"""
    SELECT attribute, pattern, min(name), max(name), countIf(runs <= {_FEW_RUNS}) AS names,
        argMin(name, (runs, name)), argMin(example, (runs, name))
    FROM ({_NAMES_WITH_PATTERNS})
    GROUP BY attribute, pattern,
        if(pattern = '', (leftUTF8(name, {_SHARED_START}), lengthUTF8(name)), ('', 0))
    HAVING pattern != '' OR countIf(runs = 1) >= greatest({_MIN_NUMBERED}, {_SHARE_USED_ONCE} * count())
    ORDER BY names DESC, pattern, min(name) LIMIT {_MAX_PATTERNS} BY attribute
"""


def name_groups(store: Store, period: Period, limits: Values = None) -> list[NameGroup]:
    """Return the groups of names that seem to hold an id, largest first."""
    batches = {"first": batch_floor(period.since), "last": batch_floor(period.until + 1)}
    return [NameGroup(*row) for row in store.rows(_NAME_GROUPS, period.parameters() | batches, limits)]


class GapCount(NamedTuple):
    agent: str
    gap: str
    """Every run is also counted under the empty gap, which gives the agent's total."""
    runs: int
    closed_runs: int
    models: list[str]
    """The three most common models in these runs."""
    example_trace: str
    sources: list[str]
    """The three most common instrumentation scopes that left the gap. Empty text is an unknown one."""


# There may be as many agents as runs. Until only the busiest are left, use only aggregates with small states.
# The last three gaps can change after a run's steps have expired, so they come from the summary's columns.
_GAPS_OF_EVERY_AGENT = f"""
    SELECT toString(agent) AS name,
        groupArray((gap, toString(model), runs, closed, example, source)) AS counts,
        sumIf(runs, gap = '') AS total
    FROM (
        SELECT agent, gap, model, count() AS runs, countIf(state != 'open') AS closed,
            max(trace_id) AS example, toString(gap_sources[gap]) AS source
        FROM summaries FINAL
        ARRAY JOIN arrayConcat(
            [''],
            gaps,
            if(score_details IN ('', '[]'), ['no_scores'], []),
            if(position(score_details, '"quality":null') > 0, ['unknown_score_scale'], []),
            if(orphans > 0 AND state != 'open', ['orphans'], [])
        ) AS gap
        WHERE {_IN_PERIOD} GROUP BY agent, gap, model, source
    ) GROUP BY agent
"""
_GAPS_OF_BUSIEST = f"""
    WITH {_PATTERN} AS pattern, arrayFirst(
        (head, size) -> startsWith(name, head) AND lengthUTF8(name) = size,
        {{starts:Array(String)}}, {{lengths:Array(UInt32)}}
    ) AS start
    SELECT multiIf(total > {_FEW_RUNS}, name, has({{patterns:Array(String)}}, pattern), pattern,
            start != '', concat(start, '<id>'), name) AS listed,
        groupArrayArray(counts) AS all_counts
    FROM ({_GAPS_OF_EVERY_AGENT}) GROUP BY listed ORDER BY sum(total) DESC, listed LIMIT {_MAX_AGENTS}
"""
_GAP_COUNTS = f"""
    SELECT listed, each.1, sum(each.3), sum(each.4), topKWeighted(3)(each.2, each.3), max(each.5),
        topKWeighted(3)(each.6, each.3)
    FROM ({_GAPS_OF_BUSIEST}) ARRAY JOIN all_counts AS each GROUP BY listed, each.1
"""


def gap_counts(
    store: Store,
    period: Period,
    patterns: Sequence[str],
    starts: Sequence[tuple[str, int]],
    limits: Values = None,
) -> list[GapCount]:
    """Count the runs with each gap for the busiest agents, sorted by agent and gap.

    Rarely used agent names are counted together if they have one of the `patterns`, or if they have one of
    the (start, length) pairs in `starts`.
    """
    values = period.parameters() | {
        "patterns": list(patterns),
        "starts": [start for start, _ in starts],
        "lengths": [length for _, length in starts],
    }
    return sorted(GapCount(*row) for row in store.rows(_GAP_COUNTS, values, limits))


def agents_without_runs(store: Store, period: Period, agents: Set[str], limits: Values = None) -> list[str]:
    """Return those of the agents that have no run in the period, sorted."""
    if not agents:
        return []
    rows = store.rows(
        f"SELECT DISTINCT agent FROM summaries FINAL WHERE {_IN_PERIOD}"
        " AND agent IN {agents:Array(String)}",
        period.parameters() | {"agents": sorted(agents)},
        limits,
    )
    return sorted(agents - {agent for (agent,) in rows})


def dimensions_in_use(store: Store, period: Period, limits: Values = None) -> set[str]:
    rows = store.rows(
        f"SELECT DISTINCT arrayJoin(mapKeys(dimensions)) FROM summaries WHERE {_IN_PERIOD}",
        period.parameters(),
        limits,
    )
    return {name for (name,) in rows}


# A run's first spans may be plain ones, so a trace counts only once its root has arrived or it has closed.
_SERVICES_OUTSIDE_RUNS = f"""
    SELECT toString(sender), countIf(has_root OR state != 'open') AS traces,
        maxIf(trace_id, has_root OR state != 'open')
    FROM summaries FINAL ARRAY JOIN if(empty(services), [service], services) AS sender
    WHERE {_ARRIVED} GROUP BY sender HAVING traces > 0 AND NOT max(is_run)
    ORDER BY traces DESC, sender LIMIT {_MAX_SERVICES}
"""


def services_outside_runs(store: Store, period: Period, limits: Values = None) -> list[tuple[str, int, str]]:
    """Return the services that have spans but none in a run, each with its number of traces and one's id."""
    return store.rows(_SERVICES_OUTSIDE_RUNS, period.parameters(), limits)


class ServiceOffset(NamedTuple):
    service: str
    runs: int
    median_seconds: float
    spread_seconds: float
    last_seen: int
    example_trace: str
    nodes: list[str]


_CLOCK_OFFSETS = f"""
    SELECT substring(measure.1, {len(CLOCK_OFFSET) + 1}) AS sender, count() AS affected,
        quantileExactLow(measure.2), max(measure.2) - min(measure.2), max(last_seen),
        argMax(trace_id, last_seen),
        arraySort(groupUniqArrayIf(5)(toString(dimensions['node']) AS node, sender = service AND node != ''))
    FROM summaries FINAL ARRAY JOIN measures AS measure
    WHERE {_IN_PERIOD} AND startsWith(measure.1, '{CLOCK_OFFSET}')
    GROUP BY sender ORDER BY affected DESC, sender LIMIT {_MAX_SERVICES}
"""


def clock_offsets(store: Store, period: Period, limits: Values = None) -> list[ServiceOffset]:
    """Return the services whose runs record a clock offset. Those with the most such runs come first."""
    return [ServiceOffset(*row) for row in store.rows(_CLOCK_OFFSETS, period.parameters(), limits)]
