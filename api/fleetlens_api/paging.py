"""Lists come in pages. A cursor holds the sort key of a page's last item, so ingest shifts nothing."""

import base64
from collections.abc import Callable, Sequence
from typing import Annotated, Generic, TypeVar

import msgspec
from pydantic import BaseModel, Field

from fleetlens_api.errors import ApiError, Code

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_LIMIT = 100

Limit = Annotated[int, Field(ge=1, le=1000, description="The most items in the page.")]
Cursor = Annotated[str | None, Field(max_length=1000, description="The `next` of the page before.")]

Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
"""An integer in a cursor that is safe to bind."""


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="The `cursor` of the next page, or null on the last.")


def encode_cursor(key: object) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(key)).decode().rstrip("=")


def decode_cursor(cursor: str, key_type: type[T]) -> T:
    """`key_type` is the shape that was encoded, such as `tuple[Int64, str]`."""
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor + "=="), type=key_type)
    except (ValueError, msgspec.DecodeError) as error:
        raise ApiError(Code.INVALID, "cursor: not the `next` of an earlier page of this list.") from error


def paginate(rows: Sequence[R], limit: int, key: Callable[[R], object], item: Callable[[R], T]) -> Page[T]:
    """Make a page from up to `limit + 1` rows. The extra one only shows that there is more."""
    following = encode_cursor(key(rows[limit - 1])) if len(rows) > limit else None
    return Page(items=[item(row) for row in rows[:limit]], next=following)
