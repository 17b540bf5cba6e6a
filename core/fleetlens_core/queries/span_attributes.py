"""The short attribute values of some traces, and the names of the attributes that spans have."""

from collections.abc import Collection

from fleetlens_core.model.run import Run
from fleetlens_core.queries.common import OF_TRACES
from fleetlens_core.store import Store, Values, in_chunks
from fleetlens_core.store.feeds import batch_floor

_MAX_VALUE_BYTES = 100
_MAX_PER_TRACE = 200
_MAX_SPANS = 1_000_000
_MAX_NAMES = 50_000


def short_attributes(
    store: Store, runs: Collection[Run], skipped_keys: str, limits: Values
) -> dict[str, list[tuple[str, str]]]:
    """Return the distinct (key, value) pairs of each trace's spans and resources, by trace id.

    Keys that match the regular expression `skipped_keys` are left out, and so are traces with no hot span.
    `spans` is not read. It holds only the kept traces, among which bad runs are far too common.
    """
    resource = "JSONExtract(toString(resource), '{}', 'Array(String)')"
    pairs = (
        "arrayZip(arrayConcat(CAST(span_keys, 'Array(String)'), {}), arrayConcat(span_values, {}))"
    ).format(resource.format("keys"), resource.format("values"))
    wanted = f"each -> length(each.2) BETWEEN 1 AND {_MAX_VALUE_BYTES} AND NOT match(each.1, {{skip:String}})"
    found: dict[str, list[tuple[str, str]]] = {}
    for chunk in in_chunks(runs):
        rows = store.rows(
            f"SELECT trace_id, groupUniqArrayArray({_MAX_PER_TRACE})(arrayFilter({wanted}, {pairs}))"
            f" FROM hot_spans WHERE batch_id BETWEEN {{first:String}} AND {{last:String}} AND {OF_TRACES}"
            " GROUP BY trace_id",
            {
                "ids": [run.trace_id for run in chunk],
                "first": min(run.first_batch for run in chunk),
                "last": max(run.last_batch for run in chunk),
                "skip": skipped_keys,
            },
            limits,
        )
        found.update((trace_id, [(key, value) for key, value in own]) for trace_id, own in rows)
    return found


def attribute_names(store: Store, since: int, until: int, limits: Values) -> set[str]:
    """Return the attribute names of a period's stored spans, with those of their events and resources.

    It reads a bounded number of spans, and returns nothing if they have too many names to list.
    """
    keys = (
        "arrayConcat(CAST(span_keys, 'Array(String)'), CAST(arrayFlatten(event_keys), 'Array(String)'),"
        " JSONExtract(toString(resource), 'keys', 'Array(String)'))"
    )
    spans = " UNION ALL ".join(
        f"(SELECT {keys} AS names FROM {table}"
        f" WHERE batch_id >= {{first:String}} AND batch_id < {{last:String}} LIMIT {_MAX_SPANS})"
        for table in ("hot_spans", "spans")
    )
    rows = store.rows(
        f"SELECT DISTINCT arrayJoin(names) FROM ({spans}) LIMIT {_MAX_NAMES}",
        {"first": batch_floor(since), "last": batch_floor(until + 1)},
        limits,
    )
    return {name for (name,) in rows} if len(rows) < _MAX_NAMES else set()
