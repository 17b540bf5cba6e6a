"""Reads, writes and repairs protobuf's wire format, where the official parser cannot be used.

The official parser refuses a whole request for one string that is not UTF-8, or one value that is nested too
deeply. `repair` fixes those two problems, so that the request's spans are not lost.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from fleetlens_collector.otlp.errors import MalformedError

_Bytes = TypeVar("_Bytes", bytes, memoryview)

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
MAX_VARINT_BYTES = 10

# The official parser stops at 100 nested messages, and each level of a map takes three messages.
MAX_VALUE_DEPTH = 97
_ONE_BYTE = [bytes([number]) for number in range(128)]
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}

# Down to this depth (a span's attributes), a message that parses is copied as it is. That is much faster than
# walking through it in Python.
_MAX_SHORTCUT_DEPTH = 4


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
"""The encoded `AnyValue` that replaces a value at `MAX_VALUE_DEPTH` or deeper."""


def fields(message: _Bytes) -> Iterator[tuple[int, int, _Bytes]]:
    """Yield the number, wire type and content of each field. The content excludes the tag and length."""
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
    """Return the number that begins at `start`, and the position after it."""
    if start < len(message) and message[start] < 128:
        return message[start], start + 1
    number = 0
    for index, byte in enumerate(message[start : start + MAX_VARINT_BYTES]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, start + index + 1
    raise MalformedError("Not OTLP protobuf, or cut short: a number has no end.")


def repair(request_type: type[Message], body: bytes) -> bytes:
    """Replace invalid UTF-8 and cut deep nesting. Raise `MalformedError` if the structure is broken."""
    return _repair_message(request_type, request_type.DESCRIPTOR, body, ())


def _repair_message(
    request_type: type[Message], descriptor: Any, message: bytes, path: tuple[int, ...]
) -> bytes:
    """`path` holds the field numbers that lead from the request to this message."""
    if descriptor.name == "AnyValue" and len(path) >= MAX_VALUE_DEPTH:
        return TOO_DEEP
    if 0 < len(path) <= _MAX_SHORTCUT_DEPTH and _parses(request_type, message, path):
        return message
    parts = []
    for number, wire_type, content in fields(message):
        if wire_type != DELIMITED:
            parts.append(tag(number, wire_type) + content)
            continue
        field = descriptor.fields_by_number.get(number)
        if field and field.message_type:
            content = _repair_message(request_type, field.message_type, content, (*path, number))
        elif field and field.type == field.TYPE_STRING:
            content = content.decode(errors="replace").encode()
        parts.append(delimited(number, content))
    return b"".join(parts)


def _parses(request_type: type[Message], message: bytes, path: tuple[int, ...]) -> bool:
    # Wrap the message in its parents first, because the parser counts depth from the top.
    for number in reversed(path):
        message = delimited(number, message)
    try:
        request_type.FromString(message)
    except DecodeError:
        return False
    return True
