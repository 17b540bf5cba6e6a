"""Matches agent, service and environment names by hash.

Users choose these names, so a list of them can be too large for a query parameter. A list of hashes fits.
"""

import xxhash


def name_hash(*parts: str) -> int:
    """Return the hash that `name_hash_sql` computes in ClickHouse for the same values."""
    return xxhash.xxh64_intdigest("\t".join(parts).encode())


def name_hash_sql(*expressions: str) -> str:
    return f"xxHash64(concatWithSeparator(char(9), {', '.join(expressions)}))"
