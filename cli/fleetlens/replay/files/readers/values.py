"""Reads the ids, times and fields that saved files spell in many ways."""

import base64
import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

from fleetlens_collector.otlp.errors import MalformedError
from fleetlens_core.clock import EARLIEST_PLAUSIBLE, LATEST_PLAUSIBLE, SECOND

Warn = Callable[[str], None]
"""Tells the user what was assumed or left out. A repeated message is shown once."""

MICROSECOND = 1000
MILLISECOND = 1000 * MICROSECOND
_EPOCH = datetime.fromtimestamp(0, UTC)
_NUMBER = re.compile(r"\d{1,30}(\.\d+)?([eE][+-]?\d{1,2})?")
_HEX = re.compile(r"[0-9a-f]+")
_BASE64 = {16: re.compile(r"[A-Za-z0-9+/]{22}=="), 8: re.compile(r"[A-Za-z0-9+/]{11}=")}
_NO_ID = ("", "none", "null", "nan")
_WORD_SEPARATORS = str.maketrans("", "", "_. ")


class Fields:
    """A JSON object in which `trace_id`, `traceId` and `TraceID` are the same key. Anything else is empty."""

    def __init__(self, value: object) -> None:
        self.original: dict[str, Any] = value if isinstance(value, dict) else {}
        self._values = {_plain_key(key): each for key, each in self.original.items()}

    def has(self, *keys: str) -> bool:
        return not self._values.keys().isdisjoint(map(_plain_key, keys))

    def get(self, *keys: str) -> Any:
        """Return the first of these fields that is neither null nor an empty string."""
        values = map(self._values.get, map(_plain_key, keys))
        return next((value for value in values if value is not None and value != ""), None)

    def text(self, *keys: str) -> str:
        value = self.get(*keys)
        return value if isinstance(value, str) else ""

    def mapping(self, *keys: str) -> dict[str, Any]:
        value = decoded(self.get(*keys))
        return value if isinstance(value, dict) else {}

    def objects(self, *keys: str) -> list["Fields"]:
        value = decoded(self.get(*keys))
        return [Fields(each) for each in value if isinstance(each, dict)] if isinstance(value, list) else []


@lru_cache(maxsize=4096)
def _plain_key(key: str) -> str:
    return key.translate(_WORD_SEPARATORS).lower()


def decoded(value: object) -> Any:
    """Return the object, list or string that a string holds as JSON. Return anything else unchanged."""
    if isinstance(value, str) and value.startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def trace_id(value: object) -> str:
    return _hex_id(value, 16)


def span_id(value: object) -> str:
    return _hex_id(value, 8)


def _hex_id(value: object, size: int) -> str:
    """Return an OTLP id of `size` bytes, or "" for none. The same value always gives the same id."""
    text = str(value).strip()
    if text.lower() in _NO_ID:
        return ""
    # Python's SDK holds ids as integers. Digits that are too many for hex are such an integer, too.
    is_integer = type(value) is int or (text.isdecimal() and 2 * size < len(text) < 5 * size)
    digits = f"{int(text):x}" if is_integer else text.lower().removeprefix("0x")
    if len(digits) == 36:  # a UUID
        digits = digits.replace("-", "")
    if _HEX.fullmatch(digits) and len(digits) <= 2 * size:
        return digits.zfill(2 * size) if int(digits, 16) else ""
    if _BASE64[size].fullmatch(text):
        return base64.b64decode(text).hex()
    return hashlib.sha256(text.encode(errors="replace")).digest()[:size].hex()


def number(value: object) -> Decimal | None:
    """Return a number that is not negative, whether or not it is in quotes."""
    return Decimal(str(value)) if _NUMBER.fullmatch(str(value)) else None


def unit_of_time(count: Decimal) -> int:
    """Return the only unit that puts a count since 1970 in this century."""
    for unit in (1, MICROSECOND, MILLISECOND, SECOND):
        if EARLIEST_PLAUSIBLE <= count * unit < LATEST_PLAUSIBLE:
            return unit
    raise MalformedError(f"The time {count} is not in this century in any unit. Give times since 1970.")


def nanoseconds(value: object, warn: Warn) -> int:
    """Read a time: ISO 8601, a count since 1970, or JavaScript's [seconds, nanoseconds]. None gives 0."""
    match value:
        case None | 0 | "0":
            return 0
        case [int(seconds), int(rest)]:
            return seconds * SECOND + rest
    if (count := number(value)) is not None:
        return int(count * unit_of_time(count))
    try:
        time = datetime.fromisoformat(str(value).strip().replace(" UTC", "Z"))
    except ValueError:
        raise MalformedError(f"Cannot read the time {value!r:.60}. Use ISO 8601, or a number.") from None
    if not time.tzinfo:
        warn("Times with no time zone were read as UTC.")
        time = time.replace(tzinfo=UTC)
    return (time - _EPOCH) // timedelta(microseconds=1) * MICROSECOND
