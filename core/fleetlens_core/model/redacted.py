"""Keeps identifiers searchable after redaction.

When redaction changes an identifier, such as a session id that is an e-mail address, it appends a hash of the
original. A search or an erasure can then find the rows from the original value.
"""

import xxhash


def hash_suffix(original: str) -> str:
    return f"#{xxhash.xxh3_64_hexdigest(original.encode())}"


def stored_hash_suffix(expression: str) -> str:
    """Return an SQL expression for the end of a stored text, where its hash suffix would be."""
    return f"right({expression}, {len(hash_suffix(''))})"
