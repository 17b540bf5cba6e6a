"""The `hot_spans` and `spans` tables, which hold whole spans with their content.

Every span is first written to `hot_spans`. The sweep later copies the kept traces to `spans`. A trace may be
in either table or in both, and a span may be stored more than once.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec
import pyarrow as pa

from fleetlens_core.conventions.logged import with_logged_content
from fleetlens_core.model.run import Run
from fleetlens_core.model.span import CONTENT_SPAN, Origin, StoredSpan
from fleetlens_core.queries.common import OF_TRACES
from fleetlens_core.store import Store, Values, in_chunks
from fleetlens_core.store.errors import StoreError

_SPAN_BYTES = "content_bytes + length(resource) + length(scope)"
"""The approximate size of a span that is written out with its own copy of its resource and scope."""

IS_CONTENT_SPAN = f"name = '{CONTENT_SPAN}'"

_PAGE_BYTES = 16 * 2**20
_MAX_ATTRIBUTE_VALUES = 1000
_MAX_ATTRIBUTE_LENGTH = 1000
_OF_TRACE = "trace_id = {trace_id:String}"
_OF_RUNS = f"{OF_TRACES} AND batch_id BETWEEN {{first:String}} AND {{last:String}}"
_HAS_REMOTE_PARENT = "bitAnd(flags, 512) != 0"  # OTLP's SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK
# If a span was sent twice, the copy that ends later is the more complete one.
_ONCE_EACH = "ORDER BY trace_id, span_id, end_time DESC, batch_id LIMIT 1 BY trace_id, span_id"


class SpanOutline(NamedTuple):
    """Where a span is in its trace and in the store, without its content."""

    span_id: str
    parent_span_id: str
    started_at: int
    resource: str | None
    """A key into the result of `resources_with_remote_parent`. None unless the span's parent is remote."""
    inserted_at: int
    size: int
    """In bytes, approximately."""


class SpanTiming(NamedTuple):
    span_id: str
    parent_span_id: str
    name: str
    start_time: int
    end_time: int
    status_code: int
    tool: str


class ListedSpan(NamedTuple):
    trace_id: str
    span_id: str
    parent_span_id: str
    start_time: int
    end_time: int
    content_bytes: int


def insert_hot_spans(store: Store, rows: pa.Table, batch_id: str) -> None:
    """Insert rows that already have a `batch_id` column. A repeat of the same batch is skipped."""
    store.insert_arrow("hot_spans", rows, batch_id)


def has_spans(store: Store, trace_id: str, limits: Values = None) -> bool:
    sql = f"SELECT 1 FROM {_both_tables('span_id', _OF_TRACE)} LIMIT 1"
    return bool(store.rows(sql, {"trace_id": trace_id}, limits))


def read_span(store: Store, trace_id: str, span_id: str, limits: Values = None) -> StoredSpan | None:
    """Return the span, with the content that log events added to it."""
    its_content = f"parent_span_id = {{span_id:String}} AND {IS_CONTENT_SPAN}"
    condition = f"{_OF_TRACE} AND (span_id = {{span_id:String}} OR {its_content})"
    spans = select_spans(store, condition, {"trace_id": trace_id, "span_id": span_id}, limits)
    return next((span for span in with_logged_content(spans) if span.span_id == span_id), None)


def read_spans(
    store: Store, trace_id: str, *, after: str = "", limit: int, limits: Values = None
) -> list[StoredSpan]:
    """Return the first `limit` spans of a trace whose ids sort after `after`, or fewer if they are large."""
    # Find the page's last id first, so that the content of later pages is never read.
    rest = f"{_OF_TRACE} AND span_id > {{after:String}}"
    values = {"trace_id": trace_id, "after": after, "limit": limit}
    rows = _both_tables(f"span_id, {_SPAN_BYTES} AS size", rest)
    sql = f"SELECT span_id, max(size) FROM {rows} GROUP BY span_id ORDER BY span_id LIMIT {{limit:UInt64}}"
    ids = ids_that_fit(store.rows(sql, values, limits), _PAGE_BYTES)
    if not ids:
        return []
    page = f"{rest} AND span_id <= {{last:String}}"
    return select_spans(store, page, {**values, "last": ids[-1]}, limits)[:limit]


def ids_that_fit(sizes: Iterable[tuple[str, int]], max_bytes: int) -> list[str]:
    """Return the first span ids whose sizes add up to at most `max_bytes`. The first id always fits."""
    ids: list[str] = []
    for span_id, size in sizes:
        max_bytes -= size
        if ids and max_bytes < 0:
            break
        ids.append(span_id)
    return ids


def spans_between(
    store: Store,
    trace_id: str,
    first_id: str,
    last_id: str,
    *,
    inserted: tuple[int, int] | None = None,
    limits: Values = None,
) -> list[StoredSpan]:
    """Return a trace's spans with ids from `first_id` to `last_id`.

    `inserted` is an inclusive range of insert times. With it, ClickHouse reads only those partitions.
    """
    condition = f"{_OF_TRACE} AND span_id BETWEEN {{first:String}} AND {{last:String}}"
    values: dict[str, object] = {"trace_id": trace_id, "first": first_id, "last": last_id}
    if inserted:
        condition += " AND inserted_at BETWEEN {from:Int64} AND {to:Int64}"
        values["from"], values["to"] = inserted
    return select_spans(store, condition, values, limits)


def span_outlines(store: Store, trace_id: str, limits: Values = None) -> list[SpanOutline]:
    """Return an outline of every stored row of a trace, with any repeats, sorted by end time."""
    columns = "span_id, parent_span_id, flags, start_time, end_time, inserted_at"
    columns += f", {_origin_key('resource')} AS resource_key, {_SPAN_BYTES} AS size"
    rows = store.rows(
        "SELECT span_id, parent_span_id, start_time,"
        f" if({_HAS_REMOTE_PARENT}, toString(resource_key), NULL), inserted_at, size"
        f" FROM {_both_tables(columns, _OF_TRACE)} ORDER BY end_time",
        {"trace_id": trace_id},
        limits,
    )
    return [SpanOutline(*row) for row in rows]


def resources_with_remote_parent(store: Store, trace_id: str, limits: Values = None) -> dict[str, Origin]:
    """Return the resources of the trace's spans that have a remote parent, by `SpanOutline.resource`."""
    return _read_origins(store, f"{_OF_TRACE} AND {_HAS_REMOTE_PARENT}", {"trace_id": trace_id}, limits)


def span_timings(
    store: Store, trace_id: str, max_name_length: int, tool_keys: Sequence[str], limits: Values = None
) -> list[SpanTiming]:
    """Return the name and times of every stored row of a trace, with any repeats, sorted by end time.

    `tool` is the value of an attribute in `tool_keys`. If there are no such keys, no attribute is read.
    """
    find_tool = "arrayFirst((value, key) -> has({keys:Array(String)}, key), span_values, span_keys)"
    tool = find_tool if tool_keys else "''"
    columns = f"span_id, parent_span_id, name, start_time, end_time, status_code, {tool} AS tool"
    rows = store.rows(
        f"SELECT span_id, parent_span_id, leftUTF8(name, {max_name_length:d}), start_time, end_time,"
        f" status_code, leftUTF8(tool, {max_name_length:d})"
        f" FROM {_both_tables(columns, _OF_TRACE)} WHERE NOT {IS_CONTENT_SPAN} ORDER BY end_time",
        {"trace_id": trace_id, "keys": list(tool_keys)},
        limits,
    )
    return [SpanTiming(*row) for row in rows]


def list_spans(store: Store, runs: Collection[Run]) -> list[ListedSpan]:
    """List the spans of these traces without reading their content, sorted by trace id and span id."""
    rows = store.rows(
        f"SELECT * FROM {_both_tables(', '.join(ListedSpan._fields), _OF_RUNS)}"
        " ORDER BY trace_id, span_id LIMIT 1 BY trace_id, span_id",
        _run_values(runs),
    )
    return [ListedSpan(*row) for row in rows]


def read_listed_spans(store: Store, runs: Collection[Run], listed: Sequence[ListedSpan]) -> list[StoredSpan]:
    """Read some of the spans that `list_spans` returned. `runs` are the summaries of their traces."""
    return select_spans(
        store,
        f"{_OF_RUNS} AND span_id BETWEEN {{low:String}} AND {{high:String}}"
        " AND concat(trace_id, span_id) IN {keys:Array(String)}",
        {
            **_run_values(runs),
            "low": min(span.span_id for span in listed),
            "high": max(span.span_id for span in listed),
            "keys": [span.trace_id + span.span_id for span in listed],
        },
    )


def _run_values(runs: Collection[Run]) -> dict[str, object]:
    """Bind `_OF_RUNS`. The range of batches keeps a query's cost from growing with the stored history."""
    return {
        "ids": [run.trace_id for run in runs],
        "first": min(run.first_batch for run in runs),
        "last": max(run.last_batch for run in runs),
    }


def attribute_values(
    store: Store, runs: Iterable[Run], keys: Collection[str]
) -> dict[str, dict[str, list[str]]]:
    """Return, by trace id and key, the distinct values of span and resource attributes in the hot spans."""
    spans = f"FROM hot_spans WHERE batch_id >= {{first:String}} AND {OF_TRACES}"
    wanted = "each -> has({keys:Array(String)}, each.1)"
    of_resource = ", ".join(
        f"JSONExtract(toString(resource), '{field}', 'Array(String)')" for field in ("keys", "values")
    )
    # Each resource is unpacked once per trace, because a copy for each span can take gigabytes.
    pairs = (
        f"SELECT trace_id, arrayFilter({wanted}, arrayZip(span_keys, span_values)) AS pairs {spans}"
        f" UNION ALL SELECT trace_id, arrayFilter({wanted}, arrayZip({of_resource})) AS pairs"
        f" FROM (SELECT DISTINCT trace_id, resource {spans})"
    )
    found: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for chunk in in_chunks(sorted(runs, key=lambda run: run.first_batch)):
        for trace_id, key, values in store.rows(
            "SELECT trace_id, pair.1 AS key,"
            f" groupUniqArray({_MAX_ATTRIBUTE_VALUES})(leftUTF8(pair.2, {_MAX_ATTRIBUTE_LENGTH}))"
            f" FROM ({pairs}) ARRAY JOIN pairs AS pair GROUP BY trace_id, key",
            {"keys": list(keys), "first": chunk[0].first_batch, "ids": [run.trace_id for run in chunk]},
        ):
            found[trace_id][key] = values
    return dict(found)


def _both_tables(columns: str, condition: str) -> str:
    """Return a subquery for the rows of both tables that meet the condition, with any repeats."""
    selects = (f"SELECT {columns} FROM {table} WHERE {condition}" for table in ("hot_spans", "spans"))
    return f"({' UNION ALL '.join(selects)})"


def select_spans(store: Store, condition: str, values: Values, limits: Values = None) -> list[StoredSpan]:
    """Return the spans that meet the condition, without repeats, sorted by trace id and span id.

    The condition is SQL, so this is only for query modules and tests.
    """
    # Selecting `resource` and `scope` would copy them for every span. So each span first gets a placeholder
    # whose name is a hash of the real value, and a second query reads each distinct value once.
    keys = (
        f"""concat('{{"name":"', {_origin_key(each)}, '"}}') AS {each}""" for each in ("resource", "scope")
    )
    rows = _both_tables(f"* REPLACE ({', '.join(keys)})", condition)
    spans = store.select(StoredSpan, f"FROM {rows} {_ONCE_EACH}", values, limits)
    origins = _read_origins(store, condition, values, limits) if spans else {}
    try:
        for span in spans:
            span.resource, span.scope = origins[span.resource.name], origins[span.scope.name]
    except KeyError:
        raise StoreError("The spans were removed while they were being read. Try again.") from None
    return spans


def _origin_key(column: str) -> str:
    """Return an SQL expression for a short hash of a resource or scope."""
    return f"hex(sipHash128({column}))"


def _read_origins(store: Store, condition: str, values: Values, limits: Values = None) -> dict[str, Origin]:
    """Return the resources and scopes of the spans that meet the condition, by their hash."""
    rows = store.rows(
        f"SELECT {_origin_key('origin')}, origin FROM (SELECT DISTINCT arrayJoin([resource, scope]) AS origin"
        f" FROM (SELECT DISTINCT resource, scope FROM {_both_tables('resource, scope', condition)}))",
        values,
        limits,
    )
    return {key: msgspec.json.decode(text or "{}", type=Origin) for key, text in rows}
