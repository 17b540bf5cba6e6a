"""Hashes that are stored, so they must never change."""

import struct
from zlib import crc32

from xxhash import xxh3_64_intdigest

from fleetlens_core.model.digest import SKETCH_WORDS

# Any two English texts share these, so they say nothing about likeness.
_COMMON = frozenset(
    b"a an and are as at be been but by can do for from had has have he her his i if in into is it its of on "
    b"or our s she so t than that the their them then there these they this to us was we were what when "
    b"which who will with would you your".split()
)


def exact_hash(text: str) -> int:
    """53 bits, so that it survives any JSON reader."""
    return xxh3_64_intdigest(text.encode("utf-8", "replace")) >> 11


def sketch(words: set[bytes]) -> bytes:
    lowest = sorted({value >> 16 for value in map(crc32, words - _COMMON)})[:SKETCH_WORDS]
    return struct.pack(f">{len(lowest)}H", *lowest)
