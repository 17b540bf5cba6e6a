"""Attributes to columns: for each span and fact, the value of the best attribute that it has."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fleetlens_core.conventions.convention import Inside

_VALUE = pl.col("value")


@dataclass(frozen=True)
class Translated:
    """An attribute whose lower-case value is looked up in a table. `*` stands for any other value."""

    key: str
    table: Mapping[str, str]


Origin = str | Inside | Translated


class Picker:
    """Its cost follows the attributes that a batch has, not the number that it knows."""

    def __init__(self, columns: Mapping[str, Sequence[Origin]]) -> None:
        self._names = list(columns)
        direct: list[tuple[str, int, int]] = []
        self._derived: dict[str, list[pl.Expr]] = defaultdict(list)
        self._targets: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for column, origins in enumerate(columns.values()):
            for rank, origin in enumerate(origins):
                if isinstance(origin, str):
                    direct.append((origin, column, rank))
                else:
                    self._derived[origin.key].append(_derive(origin).alias(f"{column}.{rank}"))
                    self._targets[origin.key].append((column, rank))
        direct += [(key, -1, 0) for key in self._derived]
        schema = {"key": pl.String, "column": pl.Int64, "rank": pl.Int64}
        self._keys = pl.DataFrame(direct, schema=schema, orient="row")

    def pick(self, attributes: pl.DataFrame, rows: int) -> pl.DataFrame:
        """A text column for each name, null where the span has no such attribute or only an empty one."""
        known = attributes.select("row", "key", "value").join(self._keys, on="key", maintain_order="left")
        found = pl.concat([known.filter(pl.col("column") >= 0).drop("key"), *self._derive_all(known)])
        found = found.filter(_VALUE.str.len_bytes() > 0).rechunk()
        cells = found["column"].to_numpy() * rows + found["row"].to_numpy()
        order = np.lexsort((found["rank"].to_numpy(), cells))
        best = order[np.diff(cells[order], prepend=-1) != 0]
        positions = np.full((len(self._names), rows), found.height, dtype=np.uint32)
        positions.flat[cells[best]] = best
        values = found["value"].extend_constant(None, 1).gather(positions.ravel())
        return pl.DataFrame({name: values.slice(at * rows, rows) for at, name in enumerate(self._names)})

    def _derive_all(self, known: pl.DataFrame) -> list[pl.DataFrame]:
        derived = []
        for (key,), holders in known.filter(pl.col("column") < 0).partition_by("key", as_dict=True).items():
            # Values such as a call's parameters repeat, so each is parsed once.
            distinct = holders.select(_VALUE.unique()).with_columns(self._derived[key])
            parsed = holders.select("row", "value").join(distinct, on="value")
            columns, ranks = np.repeat(np.array(self._targets[key]).T, parsed.height, axis=1)
            values = parsed.drop("row", "value").get_columns()
            rows = np.tile(parsed["row"].to_numpy(), len(values))
            derived.append(
                pl.DataFrame({"row": rows, "value": pl.concat(values), "column": columns, "rank": ranks})
            )
        return derived


def _derive(origin: Inside | Translated) -> pl.Expr:
    if isinstance(origin, Inside):
        return _VALUE.str.json_path_match(origin.path)
    table = dict(origin.table)
    other = table.pop("*", None)
    return _VALUE.str.to_lowercase().replace_strict(table, default=other, return_dtype=pl.String)
