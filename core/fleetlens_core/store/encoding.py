"""How rows and query parameters travel to and from ClickHouse.

Rows travel as JSON lines, which both ClickHouse and msgspec handle in compiled code.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec

from fleetlens_core.model import Row

R = TypeVar("R", bound=Row)
T = TypeVar("T")

_ENCODER = msgspec.json.Encoder()
_BYTES_AT_ONCE = 2**19  # decoding holds the interpreter lock, for about 2 ms at this size
_MAX_PARAMETER_BYTES = 120_000  # a server accepts at most 128 KiB in one parameter


def encode_rows(rows: Sequence[Row], inserted_at: int | None) -> bytes:
    """Return the rows as JSON lines. ClickHouse stores a nested value in a String column as JSON text."""
    array_like = rows[0].__struct_config__.array_like
    lines = _ENCODER.encode_lines(map(msgspec.structs.asdict, rows) if array_like else rows)
    # JSON escapes the line feeds in strings, so this matches only the ends of rows.
    return lines if inserted_at is None else lines.replace(b"}\n", b',"inserted_at":%d}\n' % inserted_at)


@cache
def row_as_json(row_type: type[Row]) -> str:
    """Return an SQL expression for a row as one JSON line. Columns that hold JSON are copied in unquoted."""
    plain = ", ".join(name for name in row_type.__struct_fields__ if name not in row_type.json_fields)
    if row_type.__struct_config__.array_like:  # such a type has its JSON fields last, defaulting to None
        nested = "".join(f"',', if({name} = '', 'null', {name}), " for name in row_type.json_fields)
        return f"concat(substring(formatRowNoNewline('JSONCompactEachRow', {plain}), 1, -1), {nested}']\\n')"
    nested = "".join(
        f"""if({name} = '', '', concat(',"{name}":', {name})), """ for name in row_type.json_fields
    )
    return f"concat(substring(formatRowNoNewline('JSONEachRow', {plain}), 1, -1), {nested}char(125, 10))"


@cache
def _decoder(row_type: type[Row]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(row_type)


def decode_rows(row_type: type[R], lines: bytes) -> list[R]:
    rows: list[R] = []
    start = 0
    while start < len(lines):
        end = lines.find(b"\n", start + _BYTES_AT_ONCE) + 1 or len(lines)
        rows += _decoder(row_type).decode_lines(memoryview(lines)[start:end])
        start = end
    return rows


def split_by_bytes(items: list[T]) -> Iterator[list[T]]:
    """Halve the list until each piece fits in one parameter. The order is kept."""
    # This is an upper bound on what the client sends. The client also escapes quotes and backticks.
    text = ascii(items)
    if len(items) < 2 or len(text) + text.count("'") + text.count("`") <= _MAX_PARAMETER_BYTES:
        yield items
    else:
        yield from split_by_bytes(items[: len(items) // 2])
        yield from split_by_bytes(items[len(items) // 2 :])


def split_large_parameters(sql: str, values: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Split each array that is too large into several parameters, and make the statement join them."""
    fitted = dict(values)
    for name, value in values.items():
        if isinstance(value, list | tuple) and len(pieces := list(split_by_bytes(list(value)))) > 1:
            names = [f"{name}_piece{number}" for number in range(len(pieces))]
            joined = ", ".join(rf"{{{each}:\1}}" for each in names)
            sql, uses = re.subn(rf"\{{{name}:(Array\([^}}]*)\}}", f"arrayConcat({joined})", sql)
            del fitted[name]
            if uses:
                fitted.update(zip(names, pieces, strict=True))
    return sql, fitted
