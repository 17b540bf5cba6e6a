"""Values that several routes take."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, Field

from fleetlens_api.errors import ApiError, Code
from fleetlens_core.clock import from_datetime
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS
from fleetlens_core.settings import Settings

LATEST = 2**63 - 1

Text = Annotated[str, Field(min_length=1, max_length=1000)]
TraceId = Annotated[
    str, Field(pattern=r"^[0-9a-fA-F]{32}$", description="32 hex digits."), AfterValidator(str.lower)
]
SpanId = Annotated[
    str, Field(pattern=r"^[0-9a-fA-F]{16}$", description="16 hex digits."), AfterValidator(str.lower)
]
Since = Annotated[datetime | None, Field(description="From this time on. RFC 3339; UTC without a zone.")]
Until = Annotated[datetime | None, Field(description="Before this time.")]
DimensionValue = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*=", max_length=1000)]


def instant(moment: datetime) -> int:
    """Nanoseconds that fit an Int64, whatever the year."""
    return min(max(from_datetime(moment), 0), LATEST)


def time_range(since: datetime | None, until: datetime | None) -> tuple[int, int]:
    """From and before, in nanoseconds. An end that is not given is open."""
    start, end = instant(since) if since else 0, instant(until) if until else LATEST
    if start > end:
        raise ApiError(Code.INVALID, "since: must not be later than until.")
    return start, end


def dimension_values(pairs: Sequence[str], settings: Settings) -> dict[str, list[str]]:
    """Read `NAME=VALUE` pairs. A misspelt name is an error, since it would silently match nothing."""
    known = sorted({*BUILT_IN_DIMENSIONS, *settings.dimensions})
    values: dict[str, list[str]] = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if name not in known:
            raise ApiError(Code.INVALID, f"{name[:60]!r} is not a dimension. There are: {', '.join(known)}.")
        values.setdefault(name, []).append(value)
    return values
