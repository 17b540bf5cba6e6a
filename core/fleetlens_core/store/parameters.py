"""Keeps bound parameters within the size that a server accepts."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_BYTES = 120_000  # a server takes at most 128 KiB in one parameter


def split_by_bytes(items: list[T]) -> Iterator[list[T]]:
    """Halve the list until each piece fits in one parameter. The order is kept."""
    # No shorter than what the client sends, which also escapes these two characters.
    text = ascii(items)
    if len(items) < 2 or len(text) + text.count("'") + text.count("`") <= _MOST_BYTES:
        yield items
    else:
        yield from split_by_bytes(items[: len(items) // 2])
        yield from split_by_bytes(items[len(items) // 2 :])


def fit(sql: str, values: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The same statement, with each array that is too large sent as several and joined by the server."""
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
