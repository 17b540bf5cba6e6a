"""An identifier that redaction changes ends in a mark, by which its original value still finds it."""

import xxhash


def mark(original: str) -> str:
    return f"#{xxhash.xxh3_64_hexdigest(original.encode())}"


def mark_of(expression: str) -> str:
    """SQL for the end of a stored text, where its mark is if it has one."""
    return f"right({expression}, {len(mark(''))})"
