"""Checks and converts the parameters that several services take: times, dimensions and cursors.

A cursor holds the sort key of the last item on a page, so new data does not shift the later pages.
"""

import base64
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Annotated, TypeVar

import msgspec

from fleetlens_analytics.cohorts.selection import check_dimensions
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.base import Item, ListQuery, Page
from fleetlens_core.clock import DAY, END_OF_TIME, from_datetime
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS
from fleetlens_core.queries.listing import Position
from fleetlens_core.settings import Settings

_Row = TypeVar("_Row")
_Key = TypeVar("_Key")

_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
"""An integer from a cursor that is safe to use as a query parameter."""


def to_nanoseconds(time: datetime) -> int:
    """Convert a time to nanoseconds since the epoch, clamped so that any year fits in an Int64."""
    return min(max(from_datetime(time), 0), END_OF_TIME)


def time_range(since: datetime | None, until: datetime | None) -> tuple[int, int]:
    """Return the range in nanoseconds. An end that is not given is unbounded."""
    start = to_nanoseconds(since) if since else 0
    end = to_nanoseconds(until) if until else END_OF_TIME
    if start > end:
        raise ApiError(Code.INVALID, "since: must not be later than until.")
    return start, end


def day_or_range(since: datetime | None, until: datetime | None, now: int) -> tuple[int, int]:
    """Like `time_range`, but by default the range ends now and is one day long."""
    start, end = time_range(since, until)
    end = end if until else max(now, start)
    return start if since else max(end - DAY, 0), end


def dimension_names(settings: Settings) -> list[str]:
    return sorted({*BUILT_IN_DIMENSIONS, *settings.dimensions})


def parse_dimensions(pairs: Sequence[str], settings: Settings) -> dict[str, list[str]]:
    """Group `NAME=VALUE` pairs by name. Refuse an unknown name, which would silently match nothing."""
    values: dict[str, list[str]] = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        values.setdefault(name, []).append(value)
    check_dimensions(values, settings)
    return values


def dimension_filter(query: ListQuery, settings: Settings) -> dict[str, list[str]]:
    """Return the values that a list query allows for each dimension."""
    agent = [f"agent={query.agent}"] if query.agent else []
    return parse_dimensions([*query.dimension, *agent], settings)


def encode_cursor(key: object) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(key)).decode().rstrip("=")


def decode_cursor(cursor: str, key_type: type[_Key]) -> _Key:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor + "=="), type=key_type)
    except (ValueError, msgspec.DecodeError) as error:
        raise ApiError(
            Code.INVALID, "cursor: not a `next` value from an earlier page of this list."
        ) from error


def encode_position(position: Position | None, sort: str) -> str | None:
    """Return the cursor for a list whose sort order the caller can choose."""
    return encode_cursor((sort, *position)) if position else None


def decode_position(cursor: str | None, sort: str) -> Position | None:
    if not cursor:
        return None
    cursor_sort, rank, last_id = decode_cursor(cursor, tuple[str, _Int64, str])
    if cursor_sort != sort:
        raise ApiError(
            Code.INVALID, "cursor: it was made for another sort. Use the same `sort` on every page."
        )
    return Position(rank, last_id)


def decode_time_and_id(cursor: str | None) -> tuple[int, str] | None:
    """Decode a cursor that `paginate` made."""
    return decode_cursor(cursor, tuple[_Int64, str]) if cursor else None


def paginate(
    rows: Sequence[_Row],
    limit: int,
    time_and_id: Callable[[_Row], tuple[int, str]],
    model: Callable[[_Row], Item],
) -> Page[Item]:
    """Make a page from up to `limit + 1` rows. The extra row only shows that there is another page."""
    next_cursor = encode_cursor(time_and_id(rows[limit - 1])) if len(rows) > limit else None
    return Page(items=[model(row) for row in rows[:limit]], next=next_cursor)
