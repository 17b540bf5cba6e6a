"""The base classes and field types that the other models share."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Generic, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetPydanticSchema
from pydantic_core import core_schema

from fleetlens_core.model.kinds import FINDING_KINDS, Kind

Item = TypeVar("Item")

DEFAULT_LIMIT = 100

Text = Annotated[str, Field(min_length=1, max_length=1000)]
Id = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$", description="32 hex digits.")]
"""The id of an incident or a silence."""
TraceId = Annotated[
    str, Field(pattern=r"^[0-9a-fA-F]{32}$", description="32 hex digits."), AfterValidator(str.lower)
]
SpanId = Annotated[
    str, Field(pattern=r"^[0-9a-fA-F]{16}$", description="16 hex digits."), AfterValidator(str.lower)
]
DimensionValue = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*=", max_length=1000)]
Since = Annotated[
    datetime | None,
    Field(description="The start of the time range, inclusive, in RFC 3339. A time without a zone is UTC."),
]
Until = Annotated[datetime | None, Field(description="The end of the time range, exclusive.")]
Limit = Annotated[int, Field(ge=1, le=1000, description="The maximum number of items in the page.")]
Cursor = Annotated[str | None, Field(max_length=1000, description="The `next` value of the previous page.")]
Repeatable = Field(max_length=50)
"""Marks a filter that can be given several times."""


def _kind_enum(name: str, allowed: Iterable[Kind]) -> GetPydanticSchema:
    """Accept only the allowed kinds, and list them in the OpenAPI document as an enum with this name.

    A validated value is a member of `Kind` itself, so other code can compare it with `is`.
    """
    values = [kind.value for kind in allowed]
    return GetPydanticSchema(
        get_pydantic_core_schema=lambda *_: core_schema.no_info_after_validator_function(
            Kind,
            core_schema.literal_schema(values),
            ref=name,
            metadata={"pydantic_js_updates": {"title": name}},
        )
    )


FindingKind = Annotated[Kind, _kind_enum("FindingKind", FINDING_KINDS)]
IncidentKind = Annotated[Kind, _kind_enum("IncidentKind", Kind)]


class Model(BaseModel):
    """The base class of request and response bodies. A field's docstring is its OpenAPI description."""

    model_config = ConfigDict(use_attribute_docstrings=True, extra="forbid")


class Health(Model):
    status: str


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(description="Pass this as `cursor` to get the next page. Null on the last page.")


class ListQuery(Model):
    """The parameters that the lists of runs and of findings share.

    An item must match every filter. It matches a repeated filter if it matches any of the filter's values.
    """

    since: Since = None
    until: Until = None
    agent: Text | None = None
    """Short for `dimension=agent=NAME`."""
    dimension: Annotated[list[DimensionValue], Repeatable] = []
    """`NAME=VALUE`, for any built-in or configured dimension. `NAME=` matches items that have no value."""
    session_id: Text | None = None
    kind: Annotated[list[FindingKind], Repeatable] = []
    """Matches findings of this kind, or runs that have a finding of this kind."""
    limit: Limit = DEFAULT_LIMIT
    cursor: Cursor = None
