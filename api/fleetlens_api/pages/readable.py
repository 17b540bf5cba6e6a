"""Lays out a span's value for a person. The export has the exact text."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from fleetlens_core.conventions.messages import parse_json

_MAX_LENGTH = 20_000  # characters shown of one value
_MAX_PYTHON_LENGTH = 100_000  # Python's parser is slow
_MAX_DEPTH = 40
_INDENT = "  "

# The start of a dict or a list as Python prints it, or as JSON.
_COLLECTION = r"""[\[(]*[\[{]\s*["']"""
_COLLECTION_LINE = re.compile(rf"^{_COLLECTION}.*[\]}})]$", re.MULTILINE)
# Python prints an object as `Name(field=...)`, and Pydantic also as `field='...'`.
_SERIALISED = re.compile(rf"""{_COLLECTION}|[\[(]*[A-Z][\w.]*\(\w+=|\w+=['"].*['"] \w+=""")
_ESCAPE = re.compile(r"\\(.)")
_ESCAPED = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_PYTHON_ESCAPES = frozenset("\\'\"nrtxuU")


def readable(value: Any) -> str:
    """Indent JSON and Python's dicts and lists, with real line breaks. Plain text is unchanged."""
    value = parse_json(value) if isinstance(value, str) else value
    parts, length = [], 0
    for part in [_text(value)] if isinstance(value, str) else _layout(value, 0):
        parts.append(part)
        if (length := length + len(part)) > _MAX_LENGTH:
            return f"{''.join(parts)[:_MAX_LENGTH]}\n[The rest is in the export]"
    return "".join(parts)


def _text(text: str) -> str:
    """Some frameworks print a collection on a line of its own, below a sentence."""
    text = text[:_MAX_PYTHON_LENGTH]
    laid_out = _COLLECTION_LINE.sub(lambda line: _collection(line[0]), text)
    return _unescaped(text) if laid_out == text else laid_out


def _collection(text: str) -> str:
    value = parse_json(text)
    # Python warns about an escape that it would not have printed.
    if isinstance(value, str) and _PYTHON_ESCAPES.issuperset(_ESCAPE.findall(text)):
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return text
    return text if isinstance(value, str) else "".join(_layout(value, 0))


def _unescaped(text: str) -> str:
    """Restore the line breaks of a value that cannot be parsed, such as an object or cut-off JSON."""
    if "\n" in text or not _SERIALISED.match(text[:1000]):
        return text
    return _ESCAPE.sub(lambda escape: _ESCAPED.get(escape[1], escape[0]), text)


def _layout(value: Any, depth: int) -> Iterator[str]:
    inner = "\n" + _INDENT * (depth + 1)
    if not isinstance(value, dict | list | tuple):
        yield _scalar(value).replace("\n", inner)
    elif depth == _MAX_DEPTH:
        yield "(nested too deeply to show)"
    else:
        is_dict = isinstance(value, dict)
        yield "{" if is_dict else "["
        for at, item in enumerate(value):
            yield f",{inner}" if at else inner
            if isinstance(value, dict):
                yield f"{_scalar(item)}: "
            yield from _layout(value[item] if is_dict else item, depth + 1)
        yield (inner.removesuffix(_INDENT) if value else "") + ("}" if is_dict else "]")


def _scalar(value: Any) -> str:
    if isinstance(value, str):
        return f'"{_unescaped(value[: _MAX_LENGTH + 1])}"'
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    try:
        return str(value)
    except ValueError:
        return "(a number too long to show)"
