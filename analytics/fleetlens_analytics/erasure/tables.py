"""Where a trace, a session or a tenant can be, and deleting it there."""

import re

from fleetlens_core.model.note import ERASED
from fleetlens_core.model.redacted import mark, mark_of
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import tables

_MARKED = f"(SELECT trace_id FROM notes WHERE kind = '{ERASED}' AND key = {{id:String}})"

# Steps know a trace that is not summarised yet. Summaries and findings know one whose steps have expired.
_SEARCHED = {
    "steps": ("started_at", ["labels['tenant']", "resource_labels['tenant']"]),
    "summaries": ("started_at", ["dimensions['tenant']"]),
    "findings": ("detected_at", ["dimensions['tenant']"]),
}

_SEARCHING = {"max_execution_time": 3600}  # a large table takes longer than an ordinary statement may


def _named_in(columns: list[str]) -> str:
    """Whether any of them holds the request's value, as it was sent or as redaction left it."""
    tests = (f"{column} = {{value:String}} OR {mark_of(column)} = {{mark:String}}" for column in columns)
    return f"({' OR '.join(tests)})"


def unmarked_traces(
    store: Store, erasure_id: str, target: str, value: str, *, begun_by: int, inserted_after: int, most: int
) -> list[str]:
    """The traces of a request that have no note yet. Those begun after it are not its own."""
    if target == "trace_id":
        candidates = "SELECT {value:String} AS trace_id"
    else:
        candidates = " UNION ALL ".join(
            f"SELECT trace_id FROM {table} WHERE inserted_at >= {{after:Int64}}"
            f" AND least({time}, inserted_at) <= {{begun_by:Int64}}"
            f" AND {_named_in(of_tenant if target == 'tenant' else ['session_id'])}"
            for table, (time, of_tenant) in _SEARCHED.items()
        )
    rows = store.rows(
        f"SELECT DISTINCT trace_id FROM ({candidates})"
        f" WHERE trace_id != '' AND trace_id NOT IN {_MARKED} LIMIT {most:d}",
        {
            "id": erasure_id,
            "value": value,
            "mark": mark(value),
            "after": inserted_after,
            "begun_by": begun_by,
        },
        _SEARCHING,
    )
    return [trace_id for (trace_id,) in rows]


def delete_marked(store: Store, erasure_id: str, *, tenant: str | None, begun_by: int) -> int:
    """Delete every row of a request's marked traces, and return how many traces those are."""
    values = {"id": erasure_id, "value": tenant or "", "mark": mark(tenant or ""), "begun_by": begun_by}
    # First, while the steps can still say which responses are these traces'.
    responses = f"(SELECT response_id FROM steps WHERE response_id != '' AND trace_id IN {_MARKED})"
    store.delete("scores", "trace_id = ''", values, among=("response_id", responses))
    # Read from the migrations, so that a table added later is covered.
    for table in tables():
        if re.search(r"\btrace_id\s+String", table.columns):
            condition = f"kind != '{ERASED}'" if table.name == "notes" else "true"
            store.delete(table.name, condition, values, among=("trace_id", _MARKED))
    if tenant is not None:
        named = _named_in(["cohort['tenant']", "dimensions['tenant']"])
        store.delete("findings", f"{named} AND detected_at <= {{begun_by:Int64}}", values)
    return int(store.scalar(f"SELECT uniqExact(trace_id) FROM {_MARKED}", values))
