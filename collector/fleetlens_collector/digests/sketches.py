"""Reduces a text to a sketch: a small sample of its words, as hashes. `model/digest.py` compares them."""

import re
import struct
from itertools import filterfalse
from zlib import crc32

from fleetlens_collector.digests.phrases import Passage, both_ends, split_words
from fleetlens_core.model.digest import SKETCH_WORDS

_END_CHARS = 4096  # a sketch covers this many characters at each end of a text
_RESULT_END_CHARS = 400  # results are many and long, and a repeated one need only be recognised
# Almost all English texts contain these words, so they say nothing about similarity.
_STOP_WORDS = frozenset(
    b"a an and are as at be been but by can do for from had has have he her his i if in into is it its of on "
    b"or our s she so t than that the their them then there these they this to us was we were what when "
    b"which who will with would you your".split()
)
_FRACTION = re.compile(r"0\.(?<!\d0\.)\d+")
_PUNCTUATION = r"\u00a0-\u00bf\u060c\u061f\u0964\u2000-\u206f\u3000-\u303f\uff00-\uff0f\uff1a-\uff20"
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese
_WORD_OR_UNSPACED = re.compile(f"([^ {_PUNCTUATION}{_UNSPACED}]+)|([{_UNSPACED}]+)")


def sketch(text: str, passage: Passage) -> bytes:
    return _sketch_of_words(_words(both_ends(text, _END_CHARS), passage))


def result_sketch(text: str, passage: Passage) -> bytes:
    """Leave out fractions, because a search gives the same hits other scores for each wording of a query."""
    return _sketch_of_words(_words(_FRACTION.sub("", both_ends(text, _RESULT_END_CHARS)), passage))


def _words(text: str, passage: Passage) -> set[bytes]:
    """The passage often has the same text, and has split it already."""
    return passage.words if text == passage.text else set(split_words(text))


def _sketch_of_words(words: set[bytes]) -> bytes:
    """`words` are from `split_words`, which knows only ASCII's punctuation and capitals."""
    if not b"".join(words).isascii():
        others = set(filterfalse(bytes.isascii, words))
        words = words - others | _words_in_any_script(b" ".join(others).decode().lower())
    lowest = sorted({value >> 16 for value in map(crc32, words - _STOP_WORDS)})[:SKETCH_WORDS]
    return struct.pack(f">{len(lowest)}H", *lowest)


def _words_in_any_script(line: str) -> set[bytes]:
    """In a script without spaces, each pair of neighbouring characters stands in for a word."""
    found: set[str] = set()
    for word, unspaced in _WORD_OR_UNSPACED.findall(line):
        found.update([word] if word else (unspaced[at : at + 2] for at in range(max(1, len(unspaced) - 1))))
    return {word.encode() for word in found}
