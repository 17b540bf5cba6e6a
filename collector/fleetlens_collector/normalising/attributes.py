"""Turns a batch's attributes into one column for each fact, and into maps of labels."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import polars as pl
import pyarrow as pa

from fleetlens_collector.normalising.step_columns import MAX_NAME_CHARS, truncate
from fleetlens_core.conventions.convention import ANY_OTHER_VALUE, Attribute, Convention, Fact, JsonField
from fleetlens_core.conventions.registry import fact_attributes
from fleetlens_core.conventions.vocabulary import RETRIEVAL_OPERATIONS
from fleetlens_core.model.step import RETRIEVAL, StepKind

LABEL_MAP = pa.map_(pa.string(), pa.string())

_VALUE = pl.col("value")
_DERIVED = -1  # in place of a column number: the attribute must be parsed or translated first
_NO_VALUE = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Translated:
    """An attribute whose value is looked up, in lower case, in a table. `*` matches any other value."""

    key: str
    table: Mapping[str, str]


AttributeSource = Attribute | Translated


class AttributePicker:
    """Fills each column with the value of the first of that column's sources that a span has.

    It does one join on the attribute name. So the cost depends on the number of attributes in the batch, and
    not on the number of names that the conventions list.
    """

    def __init__(self, columns: Mapping[str, Sequence[AttributeSource]]) -> None:
        self._names = list(columns)
        self._nulls = [pl.lit(None, pl.String).alias(name) for name in columns]
        direct: list[tuple[str, int, int]] = []
        self._derived: dict[str, list[pl.Expr]] = defaultdict(list)
        self._targets: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for column, sources in enumerate(columns.values()):
            for rank, source in enumerate(sources):
                if isinstance(source, str):
                    direct.append((source, column, rank))
                else:
                    self._derived[source.key].append(_derive(source).alias(f"{column}.{rank}"))
                    self._targets[source.key].append((column, rank))
        direct += [(key, _DERIVED, 0) for key in self._derived]
        schema = {"key": pl.String, "column": pl.Int64, "rank": pl.Int64}
        self._keys = pl.DataFrame(direct, schema=schema, orient="row")

    def with_columns(self, spans: pl.DataFrame, attributes: pl.DataFrame) -> pl.DataFrame:
        """Add a text column for each name. A value is null if the span has no source that is non-empty."""
        rows = spans.height
        known = attributes.select("row", "key", "value").join(self._keys, on="key", maintain_order="left")
        is_derived = known["column"] == _DERIVED
        found = pl.concat([known.drop("key"), *self._derive_all(known.filter(is_derived))], rechunk=True)
        column, row, rank = (found[name].to_numpy() for name in ("column", "row", "rank"))
        sizes = found["value"].str.len_bytes().fill_null(0).to_numpy()
        usable = np.flatnonzero((sizes > 0) & (column != _DERIVED))
        # A batch has few of the columns. A cell is one of those columns in one span.
        is_present = np.bincount(column[usable], minlength=len(self._names)) > 0
        cells = (is_present.cumsum() - 1)[column[usable]] * rows + row[usable]
        # The lowest rank wins, and then the first position. Both fit in one number.
        best = np.full(is_present.sum() * rows, _NO_VALUE)
        np.minimum.at(best, cells, rank[usable] << 32 | usable)
        positions = pa.array(best.astype(np.uint32), mask=best == _NO_VALUE)
        values = found["value"].gather(pl.Series(positions))
        present = list(compress(self._names, is_present))
        picked = [values.slice(at * rows, rows).alias(name) for at, name in enumerate(present)]
        return spans.hstack(picked).with_columns(compress(self._nulls, ~is_present))

    def _derive_all(self, known: pl.DataFrame) -> list[pl.DataFrame]:
        derived = []
        by_key = known.partition_by("key", as_dict=True) if known.height else {}
        for (key,), holders in by_key.items():
            # Values such as a model call's parameters repeat, so parse each distinct value only once.
            distinct = holders.select(_VALUE.unique()).with_columns(self._derived[key])
            parsed = holders.select("row", "value").join(distinct, on="value")
            columns, ranks = np.repeat(np.array(self._targets[key]).T, parsed.height, axis=1)
            values = parsed.drop("row", "value").get_columns()
            rows = np.tile(parsed["row"].to_numpy(), len(values))
            derived.append(
                pl.DataFrame({"row": rows, "value": pl.concat(values), "column": columns, "rank": ranks})
            )
        return derived


def _derive(source: JsonField | Translated) -> pl.Expr:
    if isinstance(source, JsonField):
        # Parsing is slow, and most values do not mention the field.
        words = re.findall("[A-Za-z_]+", source.path) or [""]
        return (
            pl.when(_VALUE.str.contains(words[-1], literal=True))
            .then(_VALUE)
            .str.json_path_match(source.path)
        )
    table = dict(source.table)
    other = table.pop(ANY_OTHER_VALUE, None)
    return _VALUE.str.to_lowercase().replace_strict(table, default=other, return_dtype=pl.String)


def kind_sources(conventions: Sequence[Convention]) -> list[AttributeSource]:
    """Return the sources of a span's declared kind. Each gives text such as `vercel tool`.

    A value that any convention lists takes priority over every convention's `*`. A retrieval has a third
    word, as in `genai chain retrieval`.
    """
    sources: list[AttributeSource] = []
    for catch_all in (False, True):
        for convention in conventions:
            for key, kinds in convention.kinds.items():
                table = {
                    value: f"{convention.name} {kind}"
                    for value, kind in kinds.items()
                    if (value == ANY_OTHER_VALUE) == catch_all
                }
                if not catch_all and kinds.get(ANY_OTHER_VALUE) is StepKind.CHAIN:
                    retrieval = f"{convention.name} {StepKind.CHAIN} {RETRIEVAL}"
                    table = dict.fromkeys(RETRIEVAL_OPERATIONS, retrieval) | table
                if table:
                    sources.append(Translated(key, table))
    return sources


def resource_label_keys(
    label_keys: Mapping[str, tuple[Attribute, ...]], conventions: Sequence[Convention]
) -> list[tuple[str, str]]:
    """Return (label, attribute) pairs for `resource_labels`. The pair with the highest priority is last.

    Besides the usual labels, a resource can say which agent, model and provider its process uses.
    """
    pairs = [(name, key) for name, keys in label_keys.items() for key in keys if isinstance(key, str)]
    for fact in (Fact.AGENT, Fact.MODEL, Fact.PROVIDER):
        pairs += [(fact.value, key) for key in fact_attributes(conventions, fact) if isinstance(key, str)]
    return pairs[::-1]


def span_labels(columns: Mapping[str, pl.Series], rows: int) -> pa.Array:
    """Combine one column for each label into one map for each span, without the null values."""
    present = {name: column for name, column in columns.items() if column.null_count() < rows}
    if not present:
        return pa.MapArray.from_arrays(np.zeros(rows + 1, np.int32), *[pa.array([], pa.string())] * 2)
    known = np.column_stack([column.is_not_null().to_numpy() for column in present.values()])
    row, label = np.nonzero(known)
    values = pl.concat(present.values()).gather(label * rows + row).to_frame("value")
    values = values.select(_VALUE.str.replace(r'^"(.*)"$', "${1}"))  # some SDKs write text as JSON
    return pa.MapArray.from_arrays(
        np.concatenate([[0], known.sum(axis=1).cumsum()]).astype(np.int32),
        pa.array(present.keys(), pa.string()).take(label),
        values.select(truncate(pl.col("value"))).to_series().rechunk().to_arrow().cast(pa.string()),
    )


def resource_labels(
    resources: Sequence[Mapping[str, str]], keys: Sequence[tuple[str, str]], resource_of_span: pl.Series
) -> pa.Array:
    """Return, for each span, a map of the labels in its resource."""
    labels = [
        {name: value[:MAX_NAME_CHARS] for name, key in keys if (value := resource.get(key))}
        for resource in resources
    ]
    return pa.array(labels, LABEL_MAP).take(resource_of_span.to_numpy())
