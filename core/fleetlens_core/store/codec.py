"""Rows to and from JSON lines, which both ClickHouse and msgspec handle in compiled code."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec

from fleetlens_core.rows import Row

R = TypeVar("R", bound=Row)

_ENCODER = msgspec.json.Encoder()


def encode(rows: Sequence[Row], inserted_at: int | None) -> bytes:
    """A nested value that meets a String column is stored as its JSON text."""
    lines = _ENCODER.encode_lines(rows)
    # JSON escapes the line feeds in strings, so this matches only the ends of rows.
    return lines if inserted_at is None else lines.replace(b"}\n", b',"inserted_at":%d}\n' % inserted_at)


@cache
def projection(row_type: type[Row]) -> str:
    """An expression that gives a row as one JSON line, with its JSON columns spliced in as they are."""
    plain = ", ".join(name for name in row_type.__struct_fields__ if name not in row_type.json_fields)
    nested = "".join(
        f"""if({name} = '', '', concat(',"{name}":', {name})), """ for name in row_type.json_fields
    )
    return f"concat(substring(formatRowNoNewline('JSONEachRow', {plain}), 1, -1), {nested}char(125, 10))"


@cache
def _decoder(row_type: type[Row]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(row_type)


def decode(row_type: type[R], lines: bytes) -> list[R]:
    return _decoder(row_type).decode_lines(lines)
