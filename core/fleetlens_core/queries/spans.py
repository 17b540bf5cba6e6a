"""Whole spans. A trace may lie in `hot_spans`, `spans` or both, and a span may be in either twice."""

from collections.abc import Iterable

import msgspec

from fleetlens_core.model.span import Origin, StoredSpan
from fleetlens_core.model.span_export import to_otlp
from fleetlens_core.store import Store, Values
from fleetlens_core.store.errors import StoreError

__all__ = ["StoredSpan", "both_tables", "read_spans", "select_spans", "to_otlp"]

SPAN_BYTES = "content_bytes + length(resource) + length(scope)"
"""About the size of a span once it is written out with its own copy of what it shares."""

_PAGE_BYTES = 16 * 2**20
# Of two spans with one id, the one that ends later is the more finished.
_ONCE_EACH = "ORDER BY trace_id, span_id, end_time DESC, batch_id LIMIT 1 BY trace_id, span_id"


def both_tables(columns: str, condition: str) -> str:
    """A subquery for the hot and the kept rows that meet the condition, repeats included."""
    selects = (f"SELECT {columns} FROM {table} WHERE {condition}" for table in ("hot_spans", "spans"))
    return f"({' UNION ALL '.join(selects)})"


def origin_key(column: str) -> str:
    """A short stand-in for `resource` or `scope`. Selecting either would copy it for every span."""
    return f"hex(sipHash128({column}))"


def read_origins(store: Store, condition: str, values: Values, limits: Values = None) -> dict[str, Origin]:
    """The resources and scopes of the spans that meet an SQL condition, by `origin_key`."""
    rows = store.rows(
        f"SELECT {origin_key('origin')}, origin FROM (SELECT DISTINCT arrayJoin([resource, scope]) AS origin"
        f" FROM (SELECT DISTINCT resource, scope FROM {both_tables('resource, scope', condition)}))",
        values,
        limits,
    )
    return {key: msgspec.json.decode(text or "{}", type=Origin) for key, text in rows}


def select_spans(store: Store, condition: str, values: Values, limits: Values = None) -> list[StoredSpan]:
    """The spans that meet an SQL condition, once each, by trace id and span id."""
    # Each resource and scope comes as an `Origin` that is named by its key, and is then replaced.
    keys = (
        f"""concat('{{"name":"', {origin_key(each)}, '"}}') AS {each}""" for each in ("resource", "scope")
    )
    rows = both_tables(f"* REPLACE ({', '.join(keys)})", condition)
    spans = store.select(StoredSpan, f"FROM {rows} {_ONCE_EACH}", values, limits)
    origins = read_origins(store, condition, values, limits) if spans else {}
    try:
        for span in spans:
            span.resource, span.scope = origins[span.resource.name], origins[span.scope.name]
    except KeyError:
        raise StoreError("The spans were removed while they were being read. Try again.") from None
    return spans


def read_spans(
    store: Store, trace_id: str, *, after: str = "", limit: int, limits: Values = None
) -> list[StoredSpan]:
    """A page of a trace: the first `limit` spans whose ids sort after `after`, or fewer if they are large."""
    # The page's last id is found first, so that the content of the pages beyond it is never read.
    rest = "trace_id = {trace_id:String} AND span_id > {after:String}"
    values = {"trace_id": trace_id, "after": after, "limit": limit}
    rows = both_tables(f"span_id, {SPAN_BYTES} AS size", rest)
    sql = f"SELECT span_id, max(size) FROM {rows} GROUP BY span_id ORDER BY span_id LIMIT {{limit:UInt64}}"
    ids = ids_that_fit(store.rows(sql, values, limits), _PAGE_BYTES)
    if not ids:
        return []
    page = f"{rest} AND span_id <= {{last:String}}"
    return select_spans(store, page, {**values, "last": ids[-1]}, limits)[:limit]


def ids_that_fit(sizes: Iterable[tuple[str, int]], most_bytes: int) -> list[str]:
    """The first span ids whose sizes add up to no more than `most_bytes`, and always at least one."""
    ids: list[str] = []
    for span_id, size in sizes:
        most_bytes -= size
        if ids and most_bytes < 0:
            break
        ids.append(span_id)
    return ids
