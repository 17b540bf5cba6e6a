"""Rows to and from JSON lines, which both ClickHouse and msgspec handle in compiled code."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec

from fleetlens_core.model import Row

R = TypeVar("R", bound=Row)

_ENCODER = msgspec.json.Encoder()
_BYTES_AT_ONCE = 2**19  # decoding holds the interpreter lock, for about 2 ms at this size


def encode(rows: Sequence[Row], inserted_at: int | None) -> bytes:
    """A nested value that meets a String column is stored as its JSON text."""
    nameless = rows[0].__struct_config__.array_like
    lines = _ENCODER.encode_lines(map(msgspec.structs.asdict, rows) if nameless else rows)
    # JSON escapes the line feeds in strings, so this matches only the ends of rows.
    return lines if inserted_at is None else lines.replace(b"}\n", b',"inserted_at":%d}\n' % inserted_at)


@cache
def projection(row_type: type[Row]) -> str:
    """An expression that gives a row as one JSON line, with its JSON columns spliced in as they are."""
    plain = ", ".join(name for name in row_type.__struct_fields__ if name not in row_type.json_fields)
    if row_type.__struct_config__.array_like:  # its JSON fields come last, and default to None
        nested = "".join(f"',', if({name} = '', 'null', {name}), " for name in row_type.json_fields)
        return f"concat(substring(formatRowNoNewline('JSONCompactEachRow', {plain}), 1, -1), {nested}']\\n')"
    nested = "".join(
        f"""if({name} = '', '', concat(',"{name}":', {name})), """ for name in row_type.json_fields
    )
    return f"concat(substring(formatRowNoNewline('JSONEachRow', {plain}), 1, -1), {nested}char(125, 10))"


@cache
def _decoder(row_type: type[Row]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(row_type)


def decode(row_type: type[R], lines: bytes) -> list[R]:
    rows: list[R] = []
    start = 0
    while start < len(lines):
        end = lines.find(b"\n", start + _BYTES_AT_ONCE) + 1 or len(lines)
        rows += _decoder(row_type).decode_lines(memoryview(lines)[start:end])
        start = end
    return rows
