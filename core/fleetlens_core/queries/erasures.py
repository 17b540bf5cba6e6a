"""The `erasures` table, and the statements that find and delete an erasure's traces in the other tables.

A trace is "marked" for an erasure once it has an `ERASED` note whose key is the erasure's id.
"""

import re

from fleetlens_core.model.erasure import Erasure, Target
from fleetlens_core.model.note import COPY, ERASED, WHOLE_TRACE
from fleetlens_core.model.redacted import hash_suffix, stored_hash_suffix
from fleetlens_core.queries.owners import inside, is_allowed, limit_values
from fleetlens_core.store import Store, Values
from fleetlens_core.store.migrations import tables

_MARKED = f"(SELECT trace_id FROM notes WHERE kind = '{ERASED}' AND key = {{id:String}})"
_WHOLE_COPIES = (
    f"SELECT trace_id FROM notes WHERE kind = '{COPY}' AND key = '{WHOLE_TRACE}'"
    " AND JSONExtractString(notes.value, 'of') = {value:String}"
)

# Each searched table, with its time column and the columns that may name a tenant. Steps reveal a trace that
# has no summary yet. Summaries and findings reveal a trace whose steps have expired.
_SEARCHED = {
    "steps": ("started_at", ["labels['tenant']", "resource_labels['tenant']"]),
    "summaries": ("started_at", ["dimensions['tenant']"]),
    "findings": ("detected_at", ["dimensions['tenant']"]),
}
_SEARCH_LIMITS = {"max_execution_time": 3600}  # searching a large table takes longer than the default limit


def save_erasure(store: Store, erasure: Erasure) -> None:
    store.insert("erasures", [erasure])


def find_erasure(store: Store, erasure_id: str, limits: Values = None) -> Erasure | None:
    found = store.select(Erasure, "FROM erasures FINAL WHERE id = {id:String}", {"id": erasure_id}, limits)
    return found[0] if found else None


def next_due_erasure(store: Store, now: int) -> Erasure | None:
    clauses = "FROM erasures FINAL WHERE due_at <= {now:Int64} ORDER BY due_at LIMIT 1"
    found = store.select(Erasure, clauses, {"now": now})
    return found[0] if found else None


def unmarked_traces(store: Store, erasure: Erasure, *, inserted_after: int, limit: int) -> list[str]:
    """Return matching traces that are not marked yet. Traces that began after the request do not match."""
    if erasure.target is Target.TRACE:
        candidates = f"SELECT {{value:String}} AS trace_id UNION ALL {_WHOLE_COPIES}"
    else:
        # Only a summary says whose a whole trace is.
        searched = {"summaries FINAL": _SEARCHED["summaries"]} if erasure.within else _SEARCHED
        candidates = " UNION ALL ".join(
            f"SELECT trace_id FROM {table} WHERE inserted_at >= {{after:Int64}}"
            f" AND least({time}, inserted_at) <= {{requested_at:Int64}} AND {inside(erasure.within)}"
            f" AND {_matches(tenant_columns if erasure.target is Target.TENANT else [erasure.target.value])}"
            for table, (time, tenant_columns) in searched.items()
            if (table, erasure.target) != ("findings", Target.USER)  # a finding names no user
        )
    rows = store.rows(
        f"SELECT DISTINCT trace_id FROM ({candidates})"
        f" WHERE trace_id != '' AND trace_id NOT IN {_MARKED} LIMIT {limit:d}",
        {"id": erasure.id, "after": inserted_after, **_match_values(erasure)},
        _SEARCH_LIMITS,
    )
    return [trace_id for (trace_id,) in rows]


def count_skipped(store: Store, erasure: Erasure) -> int:
    """Count the matching runs that have a limited caller's dimensions, but are not inside their limits.

    A run's dimensions hold one value each, so they do not show whether it has another team's spans too.
    """
    if not erasure.within or erasure.target is Target.TRACE:
        return 0
    column = "dimensions['tenant']" if erasure.target is Target.TENANT else erasure.target.value
    look_own = " AND ".join(is_allowed(name, f"dimensions['{name}']") for name in erasure.within)
    sql = (
        f"SELECT count() FROM summaries FINAL WHERE {_matches([column])} AND {look_own}"
        f" AND least(started_at, inserted_at) <= {{requested_at:Int64}} AND NOT {inside(erasure.within)}"
    )
    return int(store.rows(sql, _match_values(erasure), _SEARCH_LIMITS)[0][0])


def delete_marked_traces(store: Store, erasure: Erasure) -> int:
    """Delete every row of the marked traces, except the marks. Return the number of marked traces."""
    values = {"id": erasure.id}
    # Scores that name only a response go first, while the steps still link responses to these traces.
    responses = f"(SELECT response_id FROM steps WHERE response_id != '' AND trace_id IN {_MARKED})"
    store.delete("scores", "trace_id = ''", values, among=("response_id", responses))
    # The list of tables comes from the migrations, so a table that is added later is covered too.
    for table in tables():
        if re.search(r"\btrace_id\s+String", table.columns):
            condition = f"kind != '{ERASED}'" if table.name == "notes" else "true"
            store.delete(table.name, condition, values, among=("trace_id", _MARKED))
    if erasure.target is Target.TENANT:
        of_tenant = _matches(["cohort['tenant']", "dimensions['tenant']"])
        condition = f"{of_tenant} AND detected_at <= {{requested_at:Int64}} AND {inside(erasure.within)}"
        store.delete("findings", condition, _match_values(erasure))
    return int(store.scalar(f"SELECT uniqExact(trace_id) FROM {_MARKED}", values))


def _matches(columns: list[str]) -> str:
    """Return a condition that one of the columns holds the erasure's value, either as sent or redacted."""
    tests = (f"{c} = {{value:String}} OR {stored_hash_suffix(c)} = {{suffix:String}}" for c in columns)
    return f"({' OR '.join(tests)})"


def _match_values(erasure: Erasure) -> dict[str, object]:
    return {
        "value": erasure.value,
        "suffix": hash_suffix(erasure.value),
        "requested_at": erasure.requested_at,
        **limit_values(erasure.within),
    }
