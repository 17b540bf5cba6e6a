"""The rows that a limited caller sees of the tables that are read by trace id.

These rows do not say whose they are: their trace's summary does. A set of all of a team's trace ids could
hold millions, so each statement checks only the traces that it can reach.

Those are found by matching the statement's text. That is safe, because a pattern must match the whole of a
condition that every row has to meet (see `conditions.py`). A statement that is worded in another way is
checked against all the caller's summaries, which is slower and gives the same rows of the runs that are
inside. One thing does need a match: a shared trace's spans are served only for `trace_id = {a}` or `IN {a}`.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fleetlens_core.clock import HOUR
from fleetlens_core.model import Row
from fleetlens_core.model.owners import Limits, is_inside
from fleetlens_core.model.span_owners import OWNER_LABELS, owners_of_spans
from fleetlens_core.queries.limited.conditions import is_one_condition, required_conditions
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
_NAMES_TRACES = re.compile(
    r"(?:trace_id (?:=|IN) |\(trace_id, \w+\) IN |\(\w+, trace_id\) IN arrayZip\(\{[^}]+\}, )"
    r"\{(\w+):[^}]+\}\)?"
)
_OF_SUMMARIES = re.compile(r"trace_id IN \(SELECT trace_id FROM summaries WHERE (.*)\)", re.DOTALL)
_COMPARISON = re.compile(r"(?:hour|batch_id|source|kind|inserted_at) (?:=|>=|>) (?:\{[^}]+\}|'\w*')")


class _Step(Row, kw_only=True):
    span_id: str
    parent_span_id: str
    parent_remote: bool
    agent: str
    labels: dict[str, str]
    resource_labels: dict[str, str]


class VisibleTraces:
    """Finds out which traces are inside a caller's limits. It remembers, so use one for each request."""

    def __init__(
        self, store: Store, limits: Limits, query_limits: Values, shared_services: Collection[str]
    ) -> None:
        self._store, self._limits, self._query_limits = store, limits, query_limits
        self._shared_services = shared_services
        self._hours: dict[str, int | None] = {}
        """For each trace that was checked, the hour of its summary, or None if it is not inside."""
        self._own_spans: dict[str, list[str]] = {}
        # This is read before any summary, so that every span is either in its summary or after this time.
        self._analysed_until = progress(store, TRACKER) - 2 * LOOKBACK

    def among(self, trace_ids: Collection[str]) -> list[str]:
        known = self._hours = self._hours if len(self._hours) < _MAX_REMEMBERED else {}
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
        known.update((each, first_seen[each] // HOUR) for each in found)
        return [each for each in trace_ids if known.setdefault(each, None) is not None]

    def condition(self, table: str, sql: str, end: int, values: dict[str, Any]) -> str:
        """Return the condition on the table whose name ends at `end` in a statement, and add its values."""
        required = required_conditions(sql, end)
        values["shared_services"] = list(self._shared_services)
        if names := [found[1] for each in required if (found := _NAMES_TRACES.fullmatch(each))]:
            named, key = set(_texts(values.get(names[0]))), f"of_{names[0]}"
            visible = values[f"visible_{key}"] = self.among(named)
            if table in _SPAN_TABLES and len(named) == 1 and not visible:
                values[f"trace_{key}"] = trace_id = named.pop()
                values[f"spans_{key}"] = self._own_spans_of(trace_id)
                return f"trace_id = {{trace_{key}:String}} AND span_id IN {{spans_{key}:Array(String)}}"
            values[f"hours_{key}"] = list({self._hours[each] for each in visible})
            reached = condition = f"trace_id IN {{visible_{key}:Array(String)}}"
            summaries = f"hour IN {{hours_{key}:Array(UInt32)}} AND {reached}"
        else:
            runs = f"{inside(self._limits)} AND ({_reachable_summaries(table, required)})"
            reached, condition = "true", f"trace_id IN (SELECT trace_id FROM summaries FINAL WHERE {runs})"
            summaries = f"inserted_at >= {self._analysed_until:d}"  # an older one has no recent step
        if table not in _WITH_CONTENT:
            return condition
        return f"{condition} AND {self._without_doubtful(table, reached, summaries)}"

    def _without_doubtful(self, table: str, reached: str, summaries: str) -> str:
        """Return a condition for the spans that arrived after their summary, whose owners may not be theirs.

        Such a span is shown only if it names its own owners. If it names another team, the trace is hidden.
        """
        recent = f"FROM steps WHERE inserted_at >= {self._analysed_until:d} AND {reached}"
        named = {name: _naming_columns(name) for name in self._limits}
        names_another = " OR ".join(
            f"({value} != '' AND NOT {self._is_harmless(name, value)})"
            for name, columns in named.items()
            for value in columns
        )
        names_own = " AND ".join(
            f"({' OR '.join(is_allowed(name, value) for value in columns)})"
            for name, columns in named.items()
        )
        key = "batch_id" if table == "prompts" else "span_id"
        unnamed = (
            f"SELECT trace_id, toString({key}) AS row_key, toString(min(batch_id)) AS arrived_in,"
            f" '' AS analysed {recent} AND NOT ({names_own}) GROUP BY trace_id, row_key"
        )
        doubtful = (
            "SELECT trace_id, row_key FROM (SELECT trace_id, row_key, arrived_in,"
            f" max(analysed) OVER (PARTITION BY trace_id) AS analysed_until FROM ({unnamed} UNION ALL"
            f" SELECT trace_id, '', '', toString(last_batch) FROM summaries WHERE {summaries}))"
            " WHERE arrived_in > analysed_until"
        )
        # Engine 25.8 cannot add GLOBAL by itself to a subquery that reads two tables.
        return (
            f"trace_id NOT IN (SELECT trace_id {recent} AND ({names_another}))"
            f" AND (trace_id, toString({key})) GLOBAL NOT IN ({doubtful})"
        )

    def _is_harmless(self, name: str, value: str) -> str:
        shared = f" OR {value} IN {{shared_services:Array(String)}}" if name == "service" else ""
        return f"({is_allowed(name, value)}{shared})"

    def _own_spans_of(self, trace_id: str) -> list[str]:
        if trace_id not in self._own_spans:
            owners = owners_of_spans(self._steps_of(trace_id), self._shared_services)
            self._own_spans = {trace_id: [each for each in owners if is_inside(owners[each], self._limits)]}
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


def _naming_columns(name: str) -> list[str]:
    """Return the expressions on `steps` that may name a value of the dimension."""
    labels = [label for label, dimension in OWNER_LABELS.items() if dimension == name]
    columns = [f"{column}['{label}']" for label in labels for column in ("labels", "resource_labels")]
    return [*columns, "agent"] if name == "agent" else columns


def _reachable_summaries(table: str, required: list[str]) -> str:
    """Return a condition that holds for the summary of each row that meets the required conditions."""
    for each in required:
        if (subquery := _OF_SUMMARIES.fullmatch(each)) and is_one_condition(subquery[1]):
            return subquery[1]
        if _COMPARISON.fullmatch(each):
            return f"trace_id IN (SELECT trace_id FROM {table} WHERE {each})"
    return "true"


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Collection) and not isinstance(value, Mapping):
        for each in value:
            yield from _texts(each)
