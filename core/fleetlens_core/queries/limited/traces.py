"""The rows that a limited caller sees of the tables that are read by trace id.

These rows do not say whose they are: their trace's summary does. A set of all of a team's trace ids could
hold millions, so each statement checks only the traces that it can reach. A mistake in working those out can
hide a row, but cannot show one.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from operator import indexOf
from typing import Any

from fleetlens_core.clock import HOUR
from fleetlens_core.model import Row
from fleetlens_core.model.owners import Limits, Owners, is_inside, named_by
from fleetlens_core.queries.notes import is_erased
from fleetlens_core.queries.owners import inside, is_allowed, limit_values
from fleetlens_core.queries.summaries import find_summaries
from fleetlens_core.queries.trace_index import first_seen_times
from fleetlens_core.queries.verdicts import read_verdicts
from fleetlens_core.store import Store, Values, in_chunks
from fleetlens_core.store.feeds import LOOKBACK, TRACKER, progress

_SPAN_TABLES = ("hot_spans", "spans")
_WITH_CONTENT = (*_SPAN_TABLES, "steps", "prompts")
TRACE_TABLES = (*_WITH_CONTENT, "trace_index", "verdicts", "scores", "notes", "pins", "stop_events")

MAX_SPANS_OF_SHARED = 5000
"""A shared trace with more spans than this is hidden whole."""
_MAX_REMEMBERED = 50_000

# `trace_id = {a}`, `trace_id IN {a}`, `(trace_id, x) IN {a}` and `(hour, trace_id) IN arrayZip({h}, {a})`.
_NAMES_TRACES = re.compile(r"\btrace_id(?:, \w+)?\)? (?:=|IN) (?:arrayZip\(\{[^}]+\}, )?\{(\w+):")
_OF_SUMMARIES = re.compile(r"\s+WHERE trace_id IN \(SELECT trace_id FROM summaries WHERE ")
_FIRST_CONDITION = re.compile(r"\s+WHERE (\w+ (?:=|>=|>) (?:\{[^}]+\}|'\w*'))")


class _Step(Row, kw_only=True):
    span_id: str
    parent_span_id: str
    agent: str
    labels: dict[str, str]
    resource_labels: dict[str, str]


class VisibleTraces:
    """Finds out which traces are inside a caller's limits. It remembers, so use one for each request."""

    def __init__(self, store: Store, limits: Limits, query_limits: Values) -> None:
        self._store, self._limits, self._query_limits = store, limits, query_limits
        self._is_inside: dict[str, bool] = {}
        self._own_spans: dict[str, list[str]] = {}
        # This is read before any summary, so that every span is either in its summary or after this time.
        self._analysed_until = progress(store, TRACKER) - 2 * LOOKBACK

    def among(self, trace_ids: Collection[str]) -> list[str]:
        known = self._is_inside if len(self._is_inside) < _MAX_REMEMBERED else {}
        first_seen = first_seen_times(self._store, set(trace_ids) - known.keys(), self._query_limits)
        found: set[str] = set()
        for ids in in_chunks(sorted(first_seen, key=first_seen.__getitem__)):
            rows = self._store.rows(
                "SELECT trace_id FROM summaries FINAL WHERE hour IN {hours:Array(UInt32)}"
                " AND (hour, trace_id) IN arrayZip({hours:Array(UInt32)}, {ids:Array(String)})"
                f" AND {inside(self._limits)}",
                {"hours": [first_seen[each] // HOUR for each in ids], "ids": ids}
                | limit_values(self._limits),
                self._query_limits,
            )
            found.update(trace_id for (trace_id,) in rows)
        return [each for each in trace_ids if known.setdefault(each, each in found)]

    def condition(self, table: str, sql: str, end: int, values: dict[str, Any]) -> str:
        """Return the condition on the table whose name ends at `end` in a statement, and add its values."""
        if names := _NAMES_TRACES.findall(sql):
            named = {text for name in names for text in _texts(values.get(name))}
            visible = values["visible_traces"] = self.among(named)
            if table in _SPAN_TABLES and len(named) == 1 and not visible:
                values["shared_trace"] = trace_id = named.pop()
                values["own_spans"] = self._own_spans_of(trace_id)
                return "trace_id = {shared_trace:String} AND span_id IN {own_spans:Array(String)}"
            reached = condition = "trace_id IN {visible_traces:Array(String)}"
        else:
            runs = f"{inside(self._limits)} AND ({_reachable_summaries(table, sql, end)})"
            reached, condition = "true", f"trace_id IN (SELECT trace_id FROM summaries FINAL WHERE {runs})"
        if table not in _WITH_CONTENT:
            return condition
        # Another team's span may have arrived since the summary was made.
        recent = f"SELECT trace_id FROM steps WHERE inserted_at >= {self._analysed_until:d} AND {reached}"
        return f"{condition} AND trace_id NOT IN ({recent} AND ({self._names_another}))"

    @cached_property
    def _names_another(self) -> str:
        columns = [
            (name, f"{labels}['{name}']") for name in self._limits for labels in ("labels", "resource_labels")
        ]
        columns += [("agent", "agent")] if "agent" in self._limits else []
        return " OR ".join(f"({value} != '' AND NOT {is_allowed(name, value)})" for name, value in columns)

    def _own_spans_of(self, trace_id: str) -> list[str]:
        if trace_id not in self._own_spans:
            self._own_spans = {trace_id: own_spans(self._steps_of(trace_id), self._limits)}
        return self._own_spans[trace_id]

    def _steps_of(self, trace_id: str) -> list[_Step]:
        """Return the steps of a trace whose spans may be served, or else nothing."""
        store, limits = self._store, self._query_limits
        run = find_summaries(store, [trace_id], limits).get(trace_id)
        if run is None or run.spans > MAX_SPANS_OF_SHARED or is_erased(store, trace_id, limits):
            return []
        verdict = read_verdicts(store, {trace_id: run.first_seen}, limits).get(trace_id)
        if verdict and verdict.final and not verdict.kept:
            return []
        steps = f"SELECT {', '.join(_Step.__struct_fields__)} FROM steps WHERE trace_id = {{id:String}}"
        return store.select(
            _Step,
            f"FROM ({steps} AND kind != 'log' AND batch_id BETWEEN {{first:String}} AND {{last:String}}"
            f" UNION ALL {steps} AND kind != 'log' AND inserted_at >= {self._analysed_until:d})",
            {"id": trace_id, "first": run.first_batch, "last": run.last_batch},
            limits,
        )


def own_spans(steps: Collection[_Step], limits: Limits) -> list[str]:
    """Return the ids of the spans that are inside the limits. What a span does not name, it inherits."""
    copies: dict[str, list[_Step]] = {}
    for step in steps:
        copies.setdefault(step.span_id, []).append(step)
    children: dict[str | None, list[str]] = {}
    for span_id, (step, *_) in copies.items():
        children.setdefault(step.parent_span_id if step.parent_span_id in copies else None, []).append(
            span_id
        )
    found = []
    waiting: list[tuple[str, Owners]] = [(span_id, {}) for span_id in children.get(None, ())]
    while waiting:
        span_id, inherited = waiting.pop()
        owners = inherited | named_by(copies[span_id])
        if is_inside(owners, limits):
            found.append(span_id)
        waiting += [(child, owners) for child in children.get(span_id, ())]
    return found


def _reachable_summaries(table: str, sql: str, end: int) -> str:
    """Return a condition on `summaries`, from the start of the WHERE clause that follows a table's name."""
    if subquery := _OF_SUMMARIES.match(sql, end):
        depths = accumulate((each == "(") - (each == ")") for each in sql[subquery.end() :])
        return sql[subquery.end() :][: indexOf(depths, -1)]
    if first := _FIRST_CONDITION.match(sql, end):
        return f"trace_id IN (SELECT trace_id FROM {table} WHERE {first[1]})"
    return "true"


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Collection) and not isinstance(value, Mapping):
        for each in value:
            yield from _texts(each)
