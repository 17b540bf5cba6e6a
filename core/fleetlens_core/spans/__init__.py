"""Whole spans. A trace may lie in `hot_spans`, `spans` or both, and a span may be in either twice."""

from fleetlens_core.spans.export import to_otlp
from fleetlens_core.spans.stored import StoredSpan
from fleetlens_core.store import Store, Values

__all__ = ["StoredSpan", "both_tables", "read_spans", "select_spans", "to_otlp"]

# Of two spans with one id, the one that ends later is the more finished.
_ONCE_EACH = "ORDER BY trace_id, span_id, end_time DESC, batch_id LIMIT 1 BY trace_id, span_id"


def both_tables(columns: str, condition: str) -> str:
    """A subquery for the hot and the kept rows that meet the condition, repeats included."""
    selects = (f"SELECT {columns} FROM {table} WHERE {condition}" for table in ("hot_spans", "spans"))
    return f"({' UNION ALL '.join(selects)})"


def select_spans(store: Store, condition: str, values: Values, limits: Values = None) -> list[StoredSpan]:
    """The spans that meet an SQL condition, once each, by trace id and span id."""
    return store.select(StoredSpan, f"FROM {both_tables('*', condition)} {_ONCE_EACH}", values, limits)


def read_spans(
    store: Store, trace_id: str, *, after: str = "", limit: int, limits: Values = None
) -> list[StoredSpan]:
    """A page of a trace: the first `limit` spans whose ids sort after `after`."""
    # The page's last id is found first, so that the content of the pages beyond it is never read.
    rest = "trace_id = {trace_id:String} AND span_id > {after:String}"
    values = {"trace_id": trace_id, "after": after, "limit": limit}
    rows = both_tables("span_id", rest)
    ids = store.rows(f"SELECT DISTINCT span_id FROM {rows} ORDER BY 1 LIMIT {{limit:UInt64}}", values, limits)
    if not ids:
        return []
    page = f"{rest} AND span_id <= {{last:String}}"
    return select_spans(store, page, {**values, "last": ids[-1][0]}, limits)[:limit]
