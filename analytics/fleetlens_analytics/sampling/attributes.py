"""The attributes that rules test, read from the hot spans."""

from collections import defaultdict
from collections.abc import Collection

from fleetlens_analytics.sampling.rules import Attributes
from fleetlens_core.model.run import Run
from fleetlens_core.store import Store, in_chunks

_LONGEST_VALUE = 1000
_MOST_VALUES = 1000
_OF_RESOURCE = "JSONExtract(toString(resource), '{}', 'Array(String)')"
_SPANS = "FROM hot_spans WHERE batch_id >= {first:String} AND trace_id IN {ids:Array(String)}"
_WANTED = "arrayFilter(each -> has({keys:Array(String)}, each.1), arrayZip(%s, %s))"
# A resource is unpacked once for each trace, since a copy for each span can take gigabytes.
_PAIRS = (
    f"SELECT trace_id, {_WANTED % ('span_keys', 'span_values')} AS pairs {_SPANS} UNION ALL"
    f" SELECT trace_id, {_WANTED % (_OF_RESOURCE.format('keys'), _OF_RESOURCE.format('values'))} AS pairs"
    f" FROM (SELECT DISTINCT trace_id, resource {_SPANS})"
)


def read_attributes(store: Store, runs: Collection[Run], keys: Collection[str]) -> dict[str, Attributes]:
    found: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for chunk in in_chunks(sorted(runs, key=lambda run: run.first_batch) if keys else []):
        for trace_id, key, values in store.rows(
            f"SELECT trace_id, pair.1 AS key,"
            f" groupUniqArray({_MOST_VALUES})(leftUTF8(pair.2, {_LONGEST_VALUE}))"
            f" FROM ({_PAIRS}) ARRAY JOIN pairs AS pair GROUP BY trace_id, key",
            {"keys": list(keys), "first": chunk[0].first_batch, "ids": [run.trace_id for run in chunk]},
        ):
            found[trace_id][key] = values
    return dict(found)
