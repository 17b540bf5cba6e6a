"""Users' names as SQL parameters."""

import xxhash


def name_hash(*parts: str) -> int:
    """Return the value of `hashed(...)` for these names. Many long names would not fit a parameter."""
    return xxhash.xxh64_intdigest("\t".join(parts).encode())


def hashed(*expressions: str) -> str:
    """Return the SQL that computes `name_hash`."""
    return f"xxHash64(concatWithSeparator(char(9), {', '.join(expressions)}))"
