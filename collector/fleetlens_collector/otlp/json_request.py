"""Converts OTLP/JSON to protobuf, following the official schema.

Protobuf's own JSON parser is not used. It reads hex ids as base64, and it refuses a whole request for one bad
value. Here, a value that cannot be read is left out and counted.
"""

import base64
import codecs
import json
import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Any

import msgspec
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from fleetlens_collector.otlp import wire
from fleetlens_collector.otlp.errors import MalformedError
from fleetlens_collector.otlp.wire import varint

_ID_SIZES = {"trace_id": 16, "span_id": 8, "parent_span_id": 8}
# The names that these fields had before OTLP 0.15.
_FORMER_NAMES = {
    "scope_spans": "instrumentationLibrarySpans",
    "scope_logs": "instrumentationLibraryLogs",
    "scope": "instrumentationLibrary",
}
# Spans and log records are at this depth. If a list above them is broken, the lost items cannot be counted,
# so the whole request is refused.
_ITEM_DEPTH = 3

_Reader = Callable[[object], bytes]
"""Encodes a JSON value as a protobuf field's content. Raises `ValueError` if it cannot read the value."""

_URL_SAFE = str.maketrans("-_", "+/")


@dataclass(frozen=True, slots=True)
class _Field:
    tag: bytes
    repeated: bool
    delimited: bool
    read: _Reader | None
    """None if the field holds a nested message."""
    fields: "dict[str, _Field]"
    is_value: bool
    """True if the field holds an `AnyValue`."""


def load(body: bytes) -> object:
    """Parse JSON. Accept a BOM, NaN, invalid UTF-8, lone surrogates and raw control characters."""
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        try:
            return msgspec.json.decode(body)
        except (msgspec.DecodeError, UnicodeError):
            return json.loads(body.decode(errors="replace"), strict=False)
    except json.JSONDecodeError as error:
        raise MalformedError(f"Not valid JSON: {error}.") from None
    except RecursionError:
        raise MalformedError("The JSON is nested too deeply.") from None
    except ValueError:
        raise MalformedError("The JSON holds a number with thousands of digits.") from None


class JsonEncoder:
    """Encodes one request as protobuf, and counts the values that it had to leave out."""

    def __init__(self) -> None:
        self.unreadable = 0
        self.first_unreadable = ""
        """The key of the first value that was left out."""

    def encode(self, request_type: type[Message], document: object) -> bytes:
        if not isinstance(document, dict):
            raise MalformedError("Not OTLP/JSON: a request is a JSON object.")
        return self._message(_schema(request_type.DESCRIPTOR), document, 0)

    def _message(self, fields: dict[str, _Field], document: dict[str, object], depth: int) -> bytes:
        parts: list[bytes] = []
        for key, value in document.items():
            field = fields.get(key)
            if field is None or value is None:
                continue
            if field.repeated and not isinstance(value, list):
                self._skip_unreadable(key, required=field.read is None and depth < _ITEM_DEPTH)
                continue
            for each in value if field.repeated and isinstance(value, list) else (value,):
                try:
                    content = field.read(each) if field.read else self._nested(field, each, depth + 1)
                except ValueError:
                    self._skip_unreadable(key, required=field.repeated and depth + 1 < _ITEM_DEPTH)
                    if field.read or not field.repeated or depth + 1 != _ITEM_DEPTH:
                        continue
                    content = b""  # an empty item has no ids, so it is counted as rejected
                parts += (
                    (field.tag, varint(len(content)), content) if field.delimited else (field.tag, content)
                )
        return b"".join(parts)

    def _nested(self, field: _Field, value: object, depth: int) -> bytes:
        if not isinstance(value, dict):
            raise ValueError("not an object")
        if field.is_value and depth >= wire.MAX_VALUE_DEPTH:
            return wire.TOO_DEEP
        return self._message(field.fields, value, depth)

    def _skip_unreadable(self, key: str, *, required: bool) -> None:
        if required:
            raise MalformedError(f"Not OTLP/JSON: {key} must be a list of objects.")
        self.unreadable += 1
        self.first_unreadable = self.first_unreadable or key


@cache
def _schema(descriptor: Any) -> dict[str, _Field]:
    return _fields(descriptor, {})


def _fields(descriptor: Any, known: dict[str, dict[str, _Field]]) -> dict[str, _Field]:
    """Map every accepted name of a message's fields to the field.

    `known` holds the messages seen so far. It ends the recursion, since a value can contain values.
    """
    if descriptor.full_name not in known:
        fields = known[descriptor.full_name] = {}
        for field in descriptor.fields:
            names = (field.name, field.json_name, _FORMER_NAMES.get(field.name, field.name))
            fields.update(dict.fromkeys(names, _compile(field, known)))
    return known[descriptor.full_name]


def _compile(field: Any, known: dict[str, dict[str, _Field]]) -> _Field:
    read: _Reader | None
    if field.message_type:
        wire_type, read = wire.DELIMITED, None
    elif field.enum_type:
        wire_type, read = wire.VARINT, _enum_reader({v.name: v.number for v in field.enum_type.values})
    elif field.name in _ID_SIZES:
        wire_type, read = wire.DELIMITED, _id_reader(_ID_SIZES[field.name])
    else:
        wire_type, read = _SCALARS[field.type]
    return _Field(
        tag=wire.tag(field.number, wire_type),
        repeated=field.is_repeated,
        delimited=wire_type == wire.DELIMITED,
        read=read,
        fields=_fields(field.message_type, known) if field.message_type else {},
        is_value=bool(field.message_type) and field.message_type.name == "AnyValue",
    )


def _read_text(value: object) -> bytes:
    if isinstance(value, dict | list):
        raise ValueError("not text")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _read_bytes(value: object) -> bytes:
    if not isinstance(value, str):
        raise ValueError("not base64")
    bare = value.rstrip("=").translate(_URL_SAFE)
    return base64.b64decode(bare + "=" * (-len(bare) % 4), validate=True)


def _id_reader(size: int) -> _Reader:
    """Read an id as hex (the OTLP rule) or base64 (as protobuf libraries write), told apart by length."""

    def read(value: object) -> bytes:
        if isinstance(value, str) and len(value) == 2 * size:
            return bytes.fromhex(value)
        decoded = _read_bytes(value)
        if len(decoded) not in (0, size):
            raise ValueError("not an id")
        return decoded

    return read


def _read_boolean(value: object) -> bytes:
    text = str(value).lower() if isinstance(value, int | str) else ""
    if text not in ("true", "false", "1", "0"):
        raise ValueError("not a boolean")
    return varint(text in ("true", "1"))


def _read_double(value: object) -> bytes:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError("not a number")
    try:
        return struct.pack("<d", float(value))
    except OverflowError:
        return struct.pack("<d", math.nan)


def _signed_reader(bits: int) -> _Reader:
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1)
    return lambda value: varint(_integer(value, low, high) % 2**64)


def _unsigned_reader(bits: int) -> _Reader:
    high = 2**bits
    return lambda value: varint(_integer(value, 0, high))


def _fixed_reader(bits: int) -> _Reader:
    high = 2**bits
    return lambda value: _integer(value, 0, high).to_bytes(bits // 8, "little")


def _enum_reader(numbers: Mapping[str, int]) -> _Reader:
    """Read an enum by number, by name, or by the name's last word: `Error` is `STATUS_CODE_ERROR`."""
    known = {**{name.rpartition("_")[2]: number for name, number in numbers.items()}, **numbers}
    read = _signed_reader(32)
    return lambda value: read(known.get(value.upper(), value) if isinstance(value, str) else value)


def _integer(value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError("not a number")
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    try:
        number = value if isinstance(value, int) else Decimal(value)
        # Check the range first, so that 1e999999999 is never expanded into an integer.
        if low <= number < high and number == int(number):
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError("not a whole number in range")


_SCALARS: dict[int, tuple[int, _Reader]] = {
    FieldDescriptor.TYPE_STRING: (wire.DELIMITED, _read_text),
    FieldDescriptor.TYPE_BYTES: (wire.DELIMITED, _read_bytes),
    FieldDescriptor.TYPE_BOOL: (wire.VARINT, _read_boolean),
    FieldDescriptor.TYPE_INT32: (wire.VARINT, _signed_reader(32)),
    FieldDescriptor.TYPE_INT64: (wire.VARINT, _signed_reader(64)),
    FieldDescriptor.TYPE_UINT32: (wire.VARINT, _unsigned_reader(32)),
    FieldDescriptor.TYPE_DOUBLE: (wire.FIXED64, _read_double),
    FieldDescriptor.TYPE_FIXED32: (wire.FIXED32, _fixed_reader(32)),
    FieldDescriptor.TYPE_FIXED64: (wire.FIXED64, _fixed_reader(64)),
}
