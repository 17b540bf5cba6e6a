"""What the API's lists of runs and of findings share: filters, and a sort order that supports paging.

A list is sorted by `(rank, id)`. The rank is an integer that is computed from the sort column and always
increases along the list, even for a descending sort. The next page starts after the last `(rank, id)`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from fleetlens_core.model.redacted import hash_suffix, stored_hash_suffix

_LAST_RANK = 2**63 - 1


class Position(NamedTuple):
    """The place of one item in a sorted list."""

    rank: int
    id: str


@dataclass(frozen=True)
class Where:
    """An SQL condition and the values of its parameters. Each method returns a narrower condition."""

    sql: str
    values: Mapping[str, Any] = field(default_factory=dict)

    def also(self, sql: str, **values: Any) -> Self:
        return type(self)(f"{self.sql} AND ({sql})", {**self.values, **values})

    def one_of(self, expression: str, parameter: str, allowed: Sequence[str]) -> Self:
        """Require the expression to have one of the allowed values. An empty `allowed` allows any value."""
        if not allowed:
            return self
        texts = [str(each) for each in allowed]
        return self.also(f"{expression} IN {{{parameter}:Array(String)}}", **{parameter: texts})

    def one_of_before_redaction(self, expression: str, parameter: str, allowed: Sequence[str]) -> Self:
        """Like `one_of`, but also match a stored value that is the redacted form of an allowed value."""
        if not allowed:
            return self
        return self.also(
            f"{expression} IN {{{parameter}:Array(String)}}"
            f" OR {stored_hash_suffix(expression)} IN {{{parameter}_hashes:Array(String)}}",
            **{parameter: list(allowed), f"{parameter}_hashes": [hash_suffix(each) for each in allowed]},
        )

    def dimension(self, template: str, index: int, name: str, allowed: Sequence[str]) -> Self:
        """Require a dimension to have one of the allowed values.

        `template` is the SQL that reads a dimension, with `{0}` in place of the name. Give each dimension a
        different `index`, so that their parameters have different names.
        """
        named = type(self)(self.sql, {**self.values, f"name{index}": name})
        expression = template.format(f"{{name{index}:String}}")
        return named.one_of_before_redaction(expression, f"values{index}", allowed)

    def after(self, rank: str, id_column: str, position: Position | None) -> Self:
        """Require a row to come later in the list than `position`. None means the start of the list."""
        if position is None:
            return self
        condition = f"({rank}, {id_column}) > ({{after:Int64}}, {{after_id:String}})"
        return self.also(condition, after=position.rank, after_id=position.id)

    def up_to(self, rank: str, id_column: str, position: Position) -> Self:
        """Require a row to be at `position`, or earlier in the list."""
        condition = f"({rank}, {id_column}) <= ({{up_to:Int64}}, {{up_to_id:String}})"
        return self.also(condition, up_to=position.rank, up_to_id=position.id)


def rank_expression(sort: str, expressions: Mapping[str, str]) -> str:
    """Return the SQL for a row's rank. Unknown values come last in both directions.

    `sort` is a key of `expressions`, with a leading `-` for descending order.
    """
    sign = "-" if sort.startswith("-") else ""
    return f"ifNull({sign}toInt64({expressions[sort.removeprefix('-')]}), {_LAST_RANK})"


def nanodollars(column: str) -> str:
    """Return the SQL to rank by money. A rank is a whole number because a cursor must store it exactly."""
    return f"if({column} > 1e9, 1e9, {column}) * 1e9"
