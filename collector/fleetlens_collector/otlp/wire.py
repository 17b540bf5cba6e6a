"""Protobuf's wire format, for the requests that the official parser cannot take as they are."""

from collections.abc import Iterator
from typing import TypeVar

from fleetlens_collector.otlp.errors import MalformedError

_Bytes = TypeVar("_Bytes", bytes, memoryview)

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
LONGEST_VARINT = 10

# The official parser stops at 100 nested messages, and a level of a map takes three.
DEEPEST_VALUE = 97
_ONE_BYTE = [bytes([number]) for number in range(128)]
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}


def varint(number: int) -> bytes:
    if number < 128:
        return _ONE_BYTE[number]
    encoded = bytearray()
    while number >= 128:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def tag(number: int, wire_type: int) -> bytes:
    return varint(number << 3 | wire_type)


def delimited(number: int, content: bytes) -> bytes:
    return tag(number, DELIMITED) + varint(len(content)) + content


TOO_DEEP = delimited(1, b"[cut: nested too deeply]")
"""The `AnyValue` that stands for one at `DEEPEST_VALUE` or below."""


def fields(message: _Bytes) -> Iterator[tuple[int, int, _Bytes]]:
    """Each field's number, wire type and content, without its tag and length."""
    position = 0
    while position < len(message):
        key, start = read_varint(message, position)
        number, wire_type = key >> 3, key & 7
        if wire_type == VARINT:
            position = read_varint(message, start)[1]
        elif wire_type == DELIMITED:
            size, start = read_varint(message, start)
            position = start + size
        elif wire_type in _FIXED_SIZES:
            position = start + _FIXED_SIZES[wire_type]
        else:
            raise MalformedError("Not OTLP protobuf: a field has an unknown wire type.")
        if not number:
            raise MalformedError("Not OTLP protobuf: a field has the number 0.")
        if position > len(message):
            raise MalformedError("Not OTLP protobuf, or cut short: a field runs past the end.")
        yield number, wire_type, message[start:position]


def read_varint(message: bytes | memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    if start < len(message) and message[start] < 128:
        return message[start], start + 1
    number = 0
    for index, byte in enumerate(message[start : start + LONGEST_VARINT]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, start + index + 1
    raise MalformedError("Not OTLP protobuf, or cut short: a number has no end.")
