"""Hashes that are stored, so they must never change."""

from xxhash import xxh3_64_intdigest


def exact_hash(text: str) -> int:
    """53 bits, so that it survives any JSON reader."""
    return xxh3_64_intdigest(text.encode("utf-8", "replace")) >> 11
