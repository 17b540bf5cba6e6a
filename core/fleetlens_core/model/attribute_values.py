"""Converts attribute values to text for storage, and back again.

A value is stored as text that people can read and search. Its type is stored beside it, so that the exact
value can be restored. Arrays and maps are stored as plain JSON. If one holds something that JSON cannot
express, it gets the type `TAGGED` and uses these tags:

- Bytes are `{"$bytes": base64}`.
- A NaN or an infinity is `{"$double": text}`.
- A map with a repeated key, or with a key that looks like a tag, is `{"$map": [{key: value}, ...]}`.
"""

import math
from base64 import b64decode, b64encode
from enum import IntEnum
from typing import Any

import msgspec
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

_TAGS = ("$bytes", "$double", "$map")


class ValueType(IntEnum):
    """The type of an attribute's value. These numbers are stored, so they must never change."""

    STRING = 0
    BOOL = 1
    INT = 2
    DOUBLE = 3
    BYTES = 4
    NESTED = 5
    TAGGED = 6
    EMPTY = 7
    """A value with none of its fields set."""
    ABSENT = 8
    """A key with no value at all."""


def nested_texts(value: AnyValue) -> tuple[str, str | None]:
    """Return an array or a map as plain JSON, and also as tagged JSON if the plain form loses information."""
    losses: list[str] = []
    plain = msgspec.json.encode(_plain(value, losses)).decode()
    return plain, msgspec.json.encode(_tagged(value)).decode() if losses else None


def to_python(value_type: int, text: str) -> Any:
    """Return a stored value as a JSON type. Bytes stay in base64, and a NaN or an infinity stays text."""
    match value_type:
        case ValueType.BOOL:
            return text == "true"
        case ValueType.INT:
            return int(text)
        case ValueType.DOUBLE:
            return number if math.isfinite(number := float(text)) else text
        case ValueType.NESTED:
            return msgspec.json.decode(text)
        case ValueType.TAGGED:
            restore(value := AnyValue(), value_type, text)
            return _plain(value, [])
        case ValueType.EMPTY | ValueType.ABSENT:
            return None
    return text


def restore(into: AnyValue, value_type: int, text: str) -> None:
    """Set `into` to the value as it was received."""
    match value_type:
        case ValueType.STRING:
            into.string_value = text
        case ValueType.BOOL:
            into.bool_value = text == "true"
        case ValueType.INT:
            into.int_value = int(text)
        case ValueType.DOUBLE:
            into.double_value = float(text)
        case ValueType.BYTES:
            into.bytes_value = b64decode(text)
        case ValueType.NESTED | ValueType.TAGGED:
            _fill(into, msgspec.json.decode(text), tagged=value_type == ValueType.TAGGED)
        case ValueType.EMPTY:
            into.SetInParent()


def _plain(value: AnyValue, losses: list[str]) -> Any:
    """Return the value as JSON types, and append to `losses` for each part that JSON cannot express."""
    match field := value.WhichOneof("value"):
        case "string_value" | "int_value" | "bool_value":
            return getattr(value, field)
        case "kvlist_value":
            pairs = value.kvlist_value.values
            mapping = {pair.key: _plain(pair.value, losses) for pair in pairs}
            if len(mapping) < len(pairs):
                losses.append(field)
            return mapping
        case "array_value":
            return [_plain(each, losses) for each in value.array_value.values]
        case "double_value":
            if math.isfinite(value.double_value):
                return value.double_value
            losses.append(field)
            return str(value.double_value)
        case "bytes_value":
            losses.append(field)
            return b64encode(value.bytes_value).decode()
    return None


def _tagged(value: AnyValue) -> Any:
    match value.WhichOneof("value"):
        case "kvlist_value":
            pairs = [(pair.key, _tagged(pair.value)) for pair in value.kvlist_value.values]
            mapping = dict(pairs)
            if len(mapping) < len(pairs) or any(tag in mapping for tag in _TAGS):
                return {"$map": [{key: each} for key, each in pairs]}
            return mapping
        case "array_value":
            return [_tagged(each) for each in value.array_value.values]
        case "double_value" if not math.isfinite(value.double_value):
            return {"$double": str(value.double_value)}
        case "bytes_value":
            return {"$bytes": b64encode(value.bytes_value).decode()}
    return _plain(value, [])


def _fill(into: AnyValue, item: Any, *, tagged: bool) -> None:
    match item:
        case str():
            into.string_value = item
        case bool():
            into.bool_value = item
        case int():
            into.int_value = item
        case float():
            into.double_value = item
        case list():
            into.array_value.SetInParent()
            for each in item:
                _fill(into.array_value.values.add(), each, tagged=tagged)
        case {"$bytes": text} if tagged:
            into.bytes_value = b64decode(text, validate=True)
        case {"$double": text} if tagged:
            into.double_value = float(text)
        case dict():
            into.kvlist_value.SetInParent()
            for mapping in item["$map"] if tagged and "$map" in item else [item]:
                for key, each in mapping.items():
                    _fill(into.kvlist_value.values.add(key=key).value, each, tagged=tagged)
        case _:
            into.SetInParent()
