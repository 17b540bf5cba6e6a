"""The `steps` table: the normalised form of each span, without its content.

The table is sorted by batch id, so every query limits the batches. A span that was sent twice has two rows.
On a server, each batch is sorted by slot (`store/migrations/by_slot.py`).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa

from fleetlens_core.model.run import Run
from fleetlens_core.model.slots import Slots
from fleetlens_core.model.step import Step
from fleetlens_core.queries.common import IN_BATCHES, OF_TRACES
from fleetlens_core.queries.slots import owned_by
from fleetlens_core.store import Store, Values, in_chunks
from fleetlens_core.store.feeds import batch_floor

TABLE = "steps"

_RANGES_PER_QUERY = 50
_RESPONSE_IDS_PER_QUERY = 400  # a response id can be 256 characters long
_BETWEEN = "batch_id >= {floor:String} AND inserted_at <= {until:Int64}"
_CALL_COLUMNS = """
    trace_id, span_id, parent_span_id = '' AS lone, toString(instrumentation) AS instrumentation,
    started_at, ended_at, output_tokens, response_id, cityHash64(response_id) AS response,
    if(input_tokens IS NULL AND error = '', toUInt64(0), cityHash64(
        resource_labels['service'], ifNull(input_tokens, -1), ifNull(output_tokens, -1), error
    )) AS usage
"""


@dataclass
class _BatchRange:
    first: str
    last: str
    trace_ids: list[str]


def insert_steps(store: Store, rows: pa.Table, batch_id: str) -> None:
    """Insert rows that already have a `batch_id` column. A repeat of the same batch is skipped."""
    store.insert_arrow(TABLE, rows, batch_id)


def steps_in_batches(store: Store, batch_ids: Sequence[str], slots: Slots) -> list[Step]:
    clauses = f"FROM steps WHERE {IN_BATCHES} AND trace_id != '' AND {owned_by(slots)}"
    return store.select(Step, clauses, {"ids": list(batch_ids)})


def steps_of_runs(store: Store, runs: Iterable[Run], limits: Values = None) -> list[Step]:
    """Return the steps that these summaries were made from, with any repeats. Expired steps are missing."""
    found: list[Step] = []
    for ranges in in_chunks(_batch_ranges(runs), _RANGES_PER_QUERY):
        values: dict[str, object] = {}
        within = []
        for n, batches in enumerate(ranges):
            values |= {f"first{n}": batches.first, f"last{n}": batches.last}
            within.append(f"batch_id BETWEEN {{first{n}:String}} AND {{last{n}:String}}")
        for ids in in_chunks(trace_id for batches in ranges for trace_id in batches.trace_ids):
            clauses = f"FROM steps WHERE ({' OR '.join(within)}) AND {OF_TRACES}"
            found += store.select(Step, clauses, {**values, "ids": ids}, limits)
    return found


def _batch_ranges(runs: Iterable[Run]) -> list[_BatchRange]:
    """Merge the runs' ranges of batches where they overlap, so that the gaps between them are not read."""
    merged: list[_BatchRange] = []
    for run in sorted(runs, key=lambda run: run.first_batch):
        if not merged or run.first_batch > merged[-1].last:
            merged.append(_BatchRange(run.first_batch, run.last_batch, []))
        merged[-1].last = max(merged[-1].last, run.last_batch)
        merged[-1].trace_ids.append(run.trace_id)
    return merged


def step_of_span(store: Store, run: Run, span_id: str, limits: Values = None) -> Step | None:
    """Return the step for one span of the run. If the span was sent twice, the later end time wins."""
    steps = store.select(
        Step,
        "FROM steps WHERE batch_id BETWEEN {first:String} AND {last:String} AND trace_id = {trace_id:String}"
        " AND span_id = {span_id:String} AND kind != 'log' ORDER BY ended_at DESC LIMIT 1",
        {"first": run.first_batch, "last": run.last_batch, "trace_id": run.trace_id, "span_id": span_id},
        limits,
    )
    return steps[0] if steps else None


def agents_in_batch(store: Store, batch_id: str) -> set[str]:
    rows = store.rows("SELECT DISTINCT agent FROM steps WHERE batch_id = {id:String}", {"id": batch_id})
    return {agent for (agent,) in rows}


def oldest_step_time(store: Store) -> int:
    """Return when the oldest stored step was inserted, or 0 if the table is empty."""
    return int(store.scalar("SELECT min(inserted_at) FROM steps"))


def coding_agent_traces(store: Store, batch_ids: Sequence[str], dialects: Sequence[str]) -> pl.DataFrame:
    """Return the session and times of each trace that was built from events, or has an agent's spans."""
    return _coding_agent_traces(store, IN_BATCHES, {"ids": list(batch_ids)}, dialects)


def coding_agent_traces_between(
    store: Store, since: int, until: int, dialects: Sequence[str]
) -> pl.DataFrame:
    return _coding_agent_traces(store, _BETWEEN, {"floor": batch_floor(since), "until": until}, dialects)


def _coding_agent_traces(
    store: Store, condition: str, values: dict[str, object], dialects: Sequence[str]
) -> pl.DataFrame:
    return store.frame(
        "SELECT session_id, toString(dialect) AS coding_agent, trace_id, trace_source != '' AS from_events,"
        " min(started_at) AS first, max(ended_at) AS last"
        f" FROM steps WHERE {condition} AND dialect IN {{dialects:Array(String)}} AND session_id != ''"
        " AND (logged_as = '' OR trace_source != '')"
        " GROUP BY session_id, coding_agent, trace_id, from_events",
        {**values, "dialects": list(dialects)},
    )


def llm_calls_in_batches(store: Store, batch_ids: Sequence[str]) -> pl.DataFrame:
    return _llm_calls(store, IN_BATCHES, {"ids": list(batch_ids)})


def latest_llm_calls(store: Store, since: int, until: int, limit: int) -> pl.DataFrame:
    """Return the latest LLM calls that were received after `since` and stored by `until`, oldest first."""
    clauses = f"{_BETWEEN} ORDER BY batch_id DESC LIMIT {limit:d}"
    return _llm_calls(store, clauses, {"floor": batch_floor(since), "until": until}).reverse()


def llm_calls_by_response(store: Store, response_ids: Iterable[str], limit_each: int) -> list[pl.DataFrame]:
    """Return the latest calls with each response id, in one frame for each query that this takes."""
    clauses = (
        f"response_id IN {{ids:Array(String)}} ORDER BY ended_at DESC LIMIT {limit_each:d} BY response_id"
    )
    chunks = in_chunks(response_ids, _RESPONSE_IDS_PER_QUERY)
    return [_llm_calls(store, clauses, {"ids": ids}) for ids in chunks]


def _llm_calls(store: Store, clauses: str, values: Values) -> pl.DataFrame:
    """Read the columns by which the linker recognises two records of the same call."""
    calls = store.frame(f"SELECT {_CALL_COLUMNS} FROM steps WHERE kind = 'llm' AND {clauses}", values)
    return calls.with_columns(pl.col("lone").cast(pl.Boolean)) if calls.height else calls
