"""Reads a plain span's attributes: an object, a nested object, or a list of keys and values."""

from collections.abc import Iterator
from typing import Any

from fleetlens.replay.files.readers.otlp import Attributes
from fleetlens.replay.files.readers.values import Fields, decoded
from fleetlens_core.conventions.convention import JsonField
from fleetlens_core.conventions.registry import CONVENTIONS

_KNOWN = {
    *(key for convention in CONVENTIONS for key in convention.kinds),
    *(
        source.key if isinstance(source, JsonField) else source
        for convention in CONVENTIONS
        for sources in convention.facts.values()
        for source in sources
    ),
}
_NAMESPACES = {key.partition(".")[0] for key in _KNOWN if "." in key} | {"service", "deployment"}


def read_attributes(value: object) -> Attributes:
    value = decoded(value)
    pairs = value.items() if isinstance(value, dict) else _pairs(value)
    return dict(flat for key, each in pairs for flat in _flattened(key, _unwrapped(each)))


def _pairs(value: object) -> Iterator[tuple[str, Any]]:
    for pair in value if isinstance(value, list) else ():
        match pair:
            case {"key": str(key), "value": each} | {"Key": str(key), "Value": each} | [str(key), each]:
                yield key, each


def _unwrapped(value: Any) -> Any:
    """Return the plain value inside an OTLP `AnyValue`, or inside the Go SDK's {Type, Value}."""
    if not isinstance(value, dict):
        return value
    if value.keys() == {"Type", "Value"}:
        return value["Value"]
    typed = Fields({key: each for key, each in value.items() if each is not None})
    if len(typed.original) != 1:
        return value
    if typed.has("arrayValue"):
        return [_unwrapped(each.original) for each in Fields(typed.get("arrayValue")).objects("values")]
    if typed.has("kvlistValue"):
        return {key: _unwrapped(each) for key, each in _pairs(typed.mapping("kvlistValue").get("values"))}
    (inner,) = typed.original.values()
    if typed.has("intValue") and str(inner).removeprefix("-").isdecimal():
        return int(inner)
    return inner if typed.has("stringValue", "boolValue", "intValue", "doubleValue", "bytesValue") else value


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Undo the nesting of dotted names. An attribute whose own value is an object stays whole."""
    nested = isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict))
    if not nested or key in _KNOWN or key.partition(".")[0] not in _NAMESPACES:
        yield key, value
        return
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flattened(f"{key}.{name}", inner)
