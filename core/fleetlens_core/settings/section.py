"""The base of every settings section, and the units that settings are written in."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d|w)\s*")
_LONGEST = timedelta(days=3650)  # keeps expiry dates inside ClickHouse's DateTime


class Section(BaseModel):
    """A field's docstring is its entry in the settings reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )


def parse_duration(value: object) -> timedelta:
    """Read `30s`, `1h30m` and the like. A bare number is seconds."""
    if isinstance(value, timedelta):
        return value
    text = str(value).strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        text += "s"
    if not text or _PART.sub("", text):
        raise ValueError(f"{text[:40]!r} is not a duration; write it like 500ms, 30s, 5m, 6h or 7d")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(text))
    if seconds > _LONGEST.total_seconds():
        raise ValueError("a duration can be at most 3650d")
    return timedelta(seconds=seconds)


Duration = Annotated[timedelta, BeforeValidator(parse_duration)]
Bytes = Annotated[ByteSize, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
