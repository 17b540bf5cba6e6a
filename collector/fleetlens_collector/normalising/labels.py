"""Dimensions and labels, from spans and from their resources."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from fleetlens_collector.normalising.scalars import LONGEST_NAME, cut
from fleetlens_core.conventions.convention import Dialect, Fact
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS, LABELS

LABEL_MAP = pa.map_(pa.string(), pa.string())


def label_keys(custom: Dialect, dialects: Sequence[Dialect]) -> dict[str, tuple[str, ...]]:
    """Each label's attributes, best first."""
    keys: dict[str, tuple[str, ...]] = {}
    for table in (custom.labels, BUILT_IN_DIMENSIONS, LABELS, *(dialect.labels for dialect in dialects)):
        for name, more in table.items():
            keys[name] = keys.get(name, ()) + more
    return {name: each for name, each in keys.items() if each}


def resource_keys(keys: Mapping[str, tuple[str, ...]], dialects: Sequence[Dialect]) -> list[tuple[str, str]]:
    """Label and attribute, worst first. A resource can also say which agent and model a process runs."""
    pairs = [(name, key) for name, each in keys.items() for key in each]
    for fact in (Fact.AGENT, Fact.MODEL, Fact.PROVIDER):
        origins = (origin for dialect in dialects for origin in dialect.facts.get(fact, ()))
        pairs += [(fact.value, origin) for origin in origins if isinstance(origin, str)]
    return pairs[::-1]


def span_labels(columns: Mapping[str, pl.Series], rows: int) -> pa.Array:
    present = {name: column for name, column in columns.items() if column.null_count() < rows}
    if not present:
        return pa.MapArray.from_arrays(np.zeros(rows + 1, np.int32), *[pa.array([], pa.string())] * 2)
    known = np.column_stack([column.is_not_null().to_numpy() for column in present.values()])
    row, label = np.nonzero(known)
    values = pl.concat(present.values()).gather(label * rows + row).to_frame("value")
    return pa.MapArray.from_arrays(
        np.concatenate([[0], known.sum(axis=1).cumsum()]).astype(np.int32),
        pa.array(present.keys(), pa.string()).take(label),
        values.select(cut(pl.col("value"))).to_series().rechunk().to_arrow().cast(pa.string()),
    )


def resource_labels(
    resources: Sequence[Mapping[str, str]], keys: Sequence[tuple[str, str]], of_span: pl.Series
) -> pa.Array:
    labels = [
        {name: value[:LONGEST_NAME] for name, key in keys if (value := resource.get(key))}
        for resource in resources
    ]
    return pa.array(labels, LABEL_MAP).take(of_span.to_numpy())
