"""OTLP/JSON to protobuf, led by the official schema.

The stock JSON parser reads hex ids as base64 and gives up a whole request for one bad value. Here a
value that cannot be read is left out and counted.
"""

import codecs
import json
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from fleetlens_collector.otlp import json_scalars as scalars
from fleetlens_collector.otlp import wire
from fleetlens_collector.otlp.errors import MalformedError
from fleetlens_collector.otlp.wire import varint

_SCALARS: dict[int, tuple[int, scalars.Reader]] = {
    FieldDescriptor.TYPE_STRING: (wire.DELIMITED, scalars.text),
    FieldDescriptor.TYPE_BYTES: (wire.DELIMITED, scalars.binary),
    FieldDescriptor.TYPE_BOOL: (wire.VARINT, scalars.boolean),
    FieldDescriptor.TYPE_INT32: (wire.VARINT, scalars.signed(32)),
    FieldDescriptor.TYPE_INT64: (wire.VARINT, scalars.signed(64)),
    FieldDescriptor.TYPE_UINT32: (wire.VARINT, scalars.unsigned(32)),
    FieldDescriptor.TYPE_DOUBLE: (wire.FIXED64, scalars.double),
    FieldDescriptor.TYPE_FIXED32: (wire.FIXED32, scalars.fixed(32)),
    FieldDescriptor.TYPE_FIXED64: (wire.FIXED64, scalars.fixed(64)),
}
_ID_SIZES = {"trace_id": 16, "span_id": 8, "parent_span_id": 8}
# As they were called before OTLP 0.15.
_FORMER_NAMES = {
    "scope_spans": "instrumentationLibrarySpans",
    "scope_logs": "instrumentationLibraryLogs",
    "scope": "instrumentationLibrary",
}
# Requests, resources and scopes hold lists of items. If one is broken, nobody can say what was lost.
_ITEM_DEPTH = 3


@dataclass(frozen=True, slots=True)
class _Field:
    tag: bytes
    repeated: bool
    delimited: bool
    read: scalars.Reader | None
    """None for a message."""
    fields: "dict[str, _Field]"
    is_value: bool


def load(body: bytes) -> object:
    """Parse JSON, forgiving a BOM, NaN, invalid UTF-8, lone surrogates and raw control characters."""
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
    """Encodes one request."""

    def __init__(self) -> None:
        self.unreadable = 0
        self.first_unreadable = ""
        """The key of the first value that was left out."""

    def encode(self, kind: type[Message], document: object) -> bytes:
        if not isinstance(document, dict):
            raise MalformedError("Not OTLP/JSON: a request is a JSON object.")
        return self._message(_schema(kind.DESCRIPTOR), document, 0)

    def _message(self, fields: dict[str, _Field], document: dict[str, object], depth: int) -> bytes:
        parts: list[bytes] = []
        for key, value in document.items():
            field = fields.get(key)
            if field is None or value is None:
                continue
            if field.repeated and not isinstance(value, list):
                self._leave_out(key, must_read=field.read is None and depth < _ITEM_DEPTH)
                continue
            for each in value if field.repeated and isinstance(value, list) else (value,):
                try:
                    content = field.read(each) if field.read else self._nested(field, each, depth + 1)
                except ValueError:
                    self._leave_out(key, must_read=field.repeated and depth + 1 < _ITEM_DEPTH)
                    if field.read or not field.repeated or depth + 1 != _ITEM_DEPTH:
                        continue
                    content = b""  # an empty item, so that it is counted as refused
                parts += (
                    (field.tag, varint(len(content)), content) if field.delimited else (field.tag, content)
                )
        return b"".join(parts)

    def _nested(self, field: _Field, value: object, depth: int) -> bytes:
        if not isinstance(value, dict):
            raise ValueError("not an object")
        if field.is_value and depth >= wire.DEEPEST_VALUE:
            return wire.TOO_DEEP
        return self._message(field.fields, value, depth)

    def _leave_out(self, key: str, *, must_read: bool) -> None:
        if must_read:
            raise MalformedError(f"Not OTLP/JSON: {key} must be a list of objects.")
        self.unreadable += 1
        self.first_unreadable = self.first_unreadable or key


@cache
def _schema(descriptor: Any) -> dict[str, _Field]:
    return _fields(descriptor, {})


def _fields(descriptor: Any, known: dict[str, dict[str, _Field]]) -> dict[str, _Field]:
    """By every name that a field goes by. `known` ends the recursion of values within values."""
    if descriptor.full_name not in known:
        fields = known[descriptor.full_name] = {}
        for field in descriptor.fields:
            names = (field.name, field.json_name, _FORMER_NAMES.get(field.name, field.name))
            fields.update(dict.fromkeys(names, _compile(field, known)))
    return known[descriptor.full_name]


def _compile(field: Any, known: dict[str, dict[str, _Field]]) -> _Field:
    read: scalars.Reader | None
    if field.message_type:
        wire_type, read = wire.DELIMITED, None
    elif field.enum_type:
        wire_type, read = wire.VARINT, scalars.enum({v.name: v.number for v in field.enum_type.values})
    elif field.name in _ID_SIZES:
        wire_type, read = wire.DELIMITED, scalars.identifier(_ID_SIZES[field.name])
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
