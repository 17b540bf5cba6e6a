"""JSON values as protobuf field contents. Each reader raises `ValueError` for what it cannot read."""

import base64
import math
import struct
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation

from fleetlens_collector.otlp.wire import varint

Reader = Callable[[object], bytes]

_URL_SAFE = str.maketrans("-_", "+/")


def text(value: object) -> bytes:
    if isinstance(value, dict | list):
        raise ValueError("not text")
    spelled = str(value).lower() if isinstance(value, bool) else str(value)
    try:
        return spelled.encode()
    except UnicodeEncodeError:
        return spelled.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def binary(value: object) -> bytes:
    if not isinstance(value, str):
        raise ValueError("not base64")
    bare = value.rstrip("=").translate(_URL_SAFE)
    return base64.b64decode(bare + "=" * (-len(bare) % 4), validate=True)


def identifier(size: int) -> Reader:
    """Hex, as OTLP says, or base64, as stock protobuf libraries write. Their lengths tell them apart."""

    def read(value: object) -> bytes:
        if isinstance(value, str) and len(value) == 2 * size:
            return bytes.fromhex(value)
        decoded = binary(value)
        if len(decoded) not in (0, size):
            raise ValueError("not an id")
        return decoded

    return read


def boolean(value: object) -> bytes:
    spelled = str(value).lower() if isinstance(value, int | str) else ""
    if spelled not in ("true", "false", "1", "0"):
        raise ValueError("not a boolean")
    return varint(spelled in ("true", "1"))


def double(value: object) -> bytes:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError("not a number")
    try:
        return struct.pack("<d", float(value))
    except OverflowError:
        return struct.pack("<d", math.nan)


def signed(bits: int) -> Reader:
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1)
    return lambda value: varint(_integer(value, low, high) % 2**64)


def unsigned(bits: int) -> Reader:
    high = 2**bits
    return lambda value: varint(_integer(value, 0, high))


def fixed(bits: int) -> Reader:
    high = 2**bits
    return lambda value: _integer(value, 0, high).to_bytes(bits // 8, "little")


def enum(numbers: Mapping[str, int]) -> Reader:
    """By number, by name, or by the name's last word, so `Error` is `STATUS_CODE_ERROR`."""
    known = {**{name.rpartition("_")[2]: number for name, number in numbers.items()}, **numbers}
    read = signed(32)
    return lambda value: read(known.get(value.upper(), value) if isinstance(value, str) else value)


def _integer(value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError("not a number")
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    try:
        number = value if isinstance(value, int) else Decimal(value)
        # The range comes first: 1e999999999 must not be written out as an integer.
        if low <= number < high and number == int(number):
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError("not a whole number in range")
