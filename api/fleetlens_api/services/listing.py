"""What the lists of runs and of findings share: filters, and an order that a cursor can resume."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import Field

from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models import Model
from fleetlens_api.models.kinds import FindingKind
from fleetlens_api.paging import DEFAULT_LIMIT, Cursor, Int64, Limit, decode_cursor
from fleetlens_api.parameters import LATEST, DimensionValue, Since, Text, Until, dimension_values
from fleetlens_core.model.redacted import mark, mark_of
from fleetlens_core.settings import Settings

Repeatable = Field(max_length=50)


class ListQuery(Model):
    """Different filters must all hold. A repeated one holds if any of its values does."""

    since: Since = None
    until: Until = None
    agent: Text | None = None
    """Short for `dimension=agent=NAME`."""
    dimension: Annotated[list[DimensionValue], Repeatable] = []
    """`NAME=VALUE`, for any built-in or configured dimension. `NAME=` matches where it is not known."""
    session_id: Text | None = None
    kind: Annotated[list[FindingKind], Repeatable] = []
    """The kind of a finding, or of any finding on a run."""
    limit: Limit = DEFAULT_LIMIT
    cursor: Cursor = None

    def dimensions(self, settings: Settings) -> dict[str, list[str]]:
        return dimension_values([*self.dimension, *([f"agent={self.agent}"] if self.agent else [])], settings)


@dataclass(frozen=True)
class Where:
    """Conditions, with the values that they bind."""

    sql: str
    values: Mapping[str, Any] = field(default_factory=dict)

    def also(self, sql: str, **values: Any) -> Self:
        return type(self)(f"{self.sql} AND ({sql})", {**self.values, **values})

    def one_of(self, expression: str, name: str, allowed: list[Any]) -> Self:
        """No condition at all if `allowed` is empty."""
        texts = [str(each) for each in allowed]
        return self.also(f"{expression} IN {{{name}:Array(String)}}", **{name: texts}) if texts else self

    def sent_as(self, expression: str, name: str, allowed: list[str]) -> Self:
        """As `one_of`, for a sender's text, which may have been redacted on its way in."""
        if not allowed:
            return self
        return self.also(
            f"{expression} IN {{{name}:Array(String)}}"
            f" OR {mark_of(expression)} IN {{{name}_marks:Array(String)}}",
            **{name: allowed, f"{name}_marks": [mark(each) for each in allowed]},
        )

    def dimension(self, template: str, index: int, name: str, allowed: list[str]) -> Self:
        """`template` reads a dimension, with `{0}` where its name goes. `index` keeps parameters apart."""
        named = type(self)(self.sql, {**self.values, f"name{index}": name})
        return named.sent_as(template.format(f"{{name{index}:String}}"), f"values{index}", allowed)


def rank_of(sort: str, expressions: Mapping[str, str]) -> str:
    """An Int64 that rises along the list in either direction, with unknown values last."""
    sign = "-" if sort.startswith("-") else ""
    return f"ifNull({sign}toInt64({expressions[sort.removeprefix('-')]}), {LATEST})"


def dollars(column: str) -> str:
    """Money as a whole number to rank by, since a float does not survive a cursor exactly."""
    return f"if({column} > 1e9, 1e9, {column}) * 1e9"


def resume(cursor: str, sort: str) -> tuple[int, str]:
    """The rank and the id of the last item served."""
    made_for, rank, last_id = decode_cursor(cursor, tuple[str, Int64, str])
    if made_for != sort:
        raise ApiError(Code.INVALID, "cursor: it belongs to another sort. Repeat the first page's query.")
    return rank, last_id
