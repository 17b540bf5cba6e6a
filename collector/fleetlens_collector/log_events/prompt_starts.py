"""Moves a coding agent's events into the run of the latest prompt in their session.

Many events name only their session. The prompt may have reached another collector, so prompts are recorded
in the store. That is why this is done when rows are loaded, and not when the spans are made: with
`redaction.store_content: false` they are made before the spool, where the store may be down.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fleetlens_collector.derived import DerivedRows
from fleetlens_core.model.step import LoggedAs, TraceSource
from fleetlens_core.queries.prompt_starts import PromptStart, insert_prompt_starts, latest_prompt_starts
from fleetlens_core.store import Store

_COLUMNS = ["session_id", "ended_at", "trace_id", "span_id", "trace_source", "logged_as"]


def in_runs_of_prompts(store: Store, rows: DerivedRows) -> DerivedRows:
    """Record the prompts among the rows, and return the rows with each event in its prompt's trace."""
    logged = [event for steps in rows.steps for event in _logged(steps)]
    new = [_as_start(event) for event in logged if event["logged_as"] == LoggedAs.PROMPT]
    events = [event for event in logged if event["logged_as"] != LoggedAs.PROMPT]
    if new:
        insert_prompt_starts(store, new)
    if not events:
        return rows
    sessions, until = {event["session_id"] for event in events}, max(event["ended_at"] for event in events)
    starts: dict[str, list[PromptStart]] = defaultdict(list)
    for start in sorted([*latest_prompt_starts(store, sessions, until), *new], key=_by_time):
        starts[start.session_id].append(start)
    moves = {
        event["span_id"]: found
        for event in events
        if (found := _start_of(event, starts[event["session_id"]]))
    }
    steps, spans = ([_moved(table, moves) for table in tables] for tables in (rows.steps, rows.spans))
    return replace(rows, steps=steps, spans=spans)


def _logged(steps: pa.Table) -> list[dict[str, Any]]:
    if "logged_as" not in steps.column_names:  # an earlier release left these rows in the spool
        return []
    if not pc.max(pc.binary_length(steps["logged_as"])).as_py():
        return []
    has_session = (pc.field("logged_as") != "") & (pc.field("session_id") != "")
    wanted = has_session & (pc.field("trace_source") != TraceSource.PROMPT_ID.value)
    found: list[dict[str, Any]] = steps.select(_COLUMNS).filter(wanted).to_pylist()
    return found


def _as_start(prompt: Mapping[str, Any]) -> PromptStart:
    return PromptStart(
        session_id=prompt["session_id"],
        started_at=prompt["ended_at"],
        trace_id=prompt["trace_id"],
        span_id=prompt["span_id"],
        trace_source=TraceSource(prompt["trace_source"]),
    )


def _by_time(start: PromptStart) -> int:
    return start.started_at


def _start_of(event: Mapping[str, Any], starts: Sequence[PromptStart]) -> PromptStart | None:
    """Return None if the event stays: no prompt is known, or both it and its prompt name their trace."""
    count = bisect_right(starts, event["ended_at"], key=_by_time)
    if not count or TraceSource.SENT == event["trace_source"] == starts[count - 1].trace_source:
        return None
    return starts[count - 1]


def _moved(rows: pa.Table, moves: Mapping[str, PromptStart]) -> pa.Table:
    """Put steps or spans under the prompt that `moves` gives for their span id."""
    at = pc.index_in(rows["span_id"], pa.array(list(moves), rows["span_id"].type))
    fields = {"trace_id": "trace_id", "parent_span_id": "span_id", "trace_source": "trace_source"}
    for column in fields.keys() & rows.column_names if at.null_count < len(at) else ():
        values = pa.array([getattr(start, fields[column]) for start in moves.values()], rows[column].type)
        rows = rows.set_column(
            rows.column_names.index(column), column, pc.coalesce(values.take(at), rows[column])
        )
    return rows
