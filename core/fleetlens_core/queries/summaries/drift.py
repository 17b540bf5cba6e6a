"""The values that each agent's runs have had, and how the runs around a new value behaved."""

from collections.abc import Sequence

import polars as pl

from fleetlens_core.queries.summaries import CLOSED, KNOWN_LLM_CALLS, SINCE_HOUR
from fleetlens_core.queries.summaries.cohort_runs import EXCLUDED, map_as_lists
from fleetlens_core.store import Store

BEHAVIOUR = "behaviour"
"""The key in `Run.details` for the tools that a run called and for how it ended."""


def values_by_hour(store: Store, since_hour: int, dimensions: Sequence[str], limit: int) -> pl.DataFrame:
    """Count closed runs by hour, agent and value, in these dimensions and all that end in `version`."""
    return store.frame(
        f"""SELECT toInt64(hour) AS seen_hour, CAST(agent, 'String') AS agent_name,
            CAST(key, 'String') AS dimension, CAST(val, 'String') AS value,
            toInt64(count()) AS runs, min(started_at) AS onset
        FROM runs ARRAY JOIN mapKeys(dimensions) AS key, mapValues(dimensions) AS val
        WHERE {SINCE_HOUR} AND {CLOSED} AND val != ''
            AND (has({{names:Array(String)}}, key) OR endsWith(key, 'version'))
        GROUP BY hour, agent, key, val ORDER BY runs DESC LIMIT {limit:d}""",
        {"hour": since_hour, "names": list(dimensions)},
    )


def runs_around(
    store: Store, agent: str, dimension: str, value: str, onset: int, hours: tuple[int, int], limit: int
) -> pl.DataFrame:
    """Return the value's first runs, the agent's first other runs since `onset`, and its last runs before.

    Each part has up to `limit` whole runs. `hours` holds the oldest hour to read and the value's first hour.
    """
    select = f"""SELECT trace_id, session_id, started_at, ended_at, CAST(name, 'String') AS root_name,
            CAST(labels['task_id'], 'String') AS task_id, {map_as_lists("dimension")},
            toFloat64({KNOWN_LLM_CALLS}) AS model_count, toFloat64(tool_calls) AS tool_count,
            JSONExtractRaw(details, '{BEHAVIOUR}') AS behaviour
        FROM runs WHERE agent = {{agent:String}} AND state = 'complete'
            AND NOT ({EXCLUDED})"""
    has_value = "dimensions[{dimension:String}] = {value:String}"
    since = "hour >= {first:UInt32} AND started_at >= {onset:Int64} ORDER BY hour, started_at"
    before = "hour BETWEEN {oldest:UInt32} AND {first:UInt32} AND started_at < {onset:Int64}"
    parts = (
        f"{has_value} AND {since}",
        f"NOT ({has_value}) AND {since}",
        f"NOT ({has_value}) AND {before} ORDER BY hour DESC, started_at DESC",
    )
    values = {"agent": agent, "dimension": dimension, "value": value, "onset": onset}
    values |= {"oldest": hours[0], "first": hours[1]}
    frames = [store.frame(f"{select} AND {part} LIMIT {limit:d}", values) for part in parts]
    return pl.concat([each for each in frames if not each.is_empty()] or frames[:1])
