"""Mends what makes the official parser refuse a whole request: invalid UTF-8 and deep nesting."""

from typing import Any

from google.protobuf.message import DecodeError, Message

from fleetlens_collector.otlp import wire

# Down to a span's attributes, a part that parses is copied without being walked in Python.
_DEEPEST_SHORTCUT = 4


def repair(kind: type[Message], body: bytes) -> bytes:
    """Raises `MalformedError` if the structure itself is broken."""
    return _mend(kind, kind.DESCRIPTOR, body, ())


def _mend(kind: type[Message], descriptor: Any, message: bytes, path: tuple[int, ...]) -> bytes:
    if descriptor.name == "AnyValue" and len(path) >= wire.DEEPEST_VALUE:
        return wire.TOO_DEEP
    if 0 < len(path) <= _DEEPEST_SHORTCUT and _parses(kind, message, path):
        return message
    parts = []
    for number, wire_type, content in wire.fields(message):
        if wire_type != wire.DELIMITED:
            parts.append(wire.tag(number, wire_type) + content)
            continue
        field = descriptor.fields_by_number.get(number)
        if field and field.message_type:
            content = _mend(kind, field.message_type, content, (*path, number))
        elif field and field.type == field.TYPE_STRING:
            content = content.decode(errors="replace").encode()
        parts.append(wire.delimited(number, content))
    return b"".join(parts)


def _parses(kind: type[Message], message: bytes, path: tuple[int, ...]) -> bool:
    # The part is tried in its place, because the parser counts depth from the top.
    for number in reversed(path):
        message = wire.delimited(number, message)
    try:
        kind.FromString(message)
    except DecodeError:
        return False
    return True
