"""Splits a WHERE clause into the conditions that every row must meet. If in doubt, it finds none."""

import re

_WHERE = re.compile(r"\s+WHERE\s")
_ENDS_CLAUSE = r"GROUP BY|ORDER BY|HAVING|LIMIT|UNION|SETTINGS|EXCEPT|INTERSECT|QUALIFY|WINDOW"
_TOKEN = re.compile(
    rf"'(?:[^'\\]|\\.)*'|(?P<open>[(\[])|(?P<close>[)\]])|\b(?P<end>{_ENDS_CLAUSE})\b|\b(?P<both>AND)\b"
    r"|(?P<either>\b(?:OR|CASE)\b|\?|--|/\*)",
    re.IGNORECASE,
)
# In a WHERE clause, such an alias would take the place of the table's column.
_HIDES_COLUMN = re.compile(r"\bAS\s+(?:trace_id|hour|batch_id|source|kind|inserted_at)\b", re.IGNORECASE)


def required_conditions(sql: str, at: int) -> list[str]:
    """Return the parts that AND joins in the WHERE clause that begins at `at`, if one does."""
    if not (where := _WHERE.match(sql, at)) or _HIDES_COLUMN.search(sql):
        return []
    return _split(sql, where.end())[0]


def is_one_condition(text: str) -> bool:
    """Return True if the text is a whole WHERE clause, with nothing after it."""
    return _split(text, 0)[1] == len(text)


def _split(sql: str, start: int) -> tuple[list[str], int]:
    """Return a clause's required conditions, and where it ends."""
    parts, depth, end, has_alternatives = [], 0, len(sql), False
    for token in _TOKEN.finditer(sql, start):
        kind = token.lastgroup
        depth += (kind == "open") - (kind == "close")
        if depth < 0 or (depth == 0 and kind == "end"):
            end = token.start()
            break
        if depth == 0 and kind == "both":
            parts.append(sql[start : token.start()].strip())
            start = token.end()
        has_alternatives |= depth == 0 and kind == "either"
    if has_alternatives:
        return [], end
    return [each for part in (*parts, sql[start:end].strip()) for each in _unwrapped(part)], end


def _unwrapped(part: str) -> list[str]:
    """Split a part again if it is all in one pair of brackets."""
    if part.startswith("(") and (inner := _split(part, 1))[1] == len(part) - 1:
        return inner[0]
    return [part]
