"""Learns a template from several texts, and matches a text against a template.

Method: a patience diff of all the texts at once. What they share at the start and the end is constant. So is
a word, or a run of words, that occurs exactly once in each. Those split the rest, which is searched in the
same way. Words that occur often, as in retrieved passages, therefore never line up by chance.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from fleetlens_core.model.prompt import HASHED_SENTENCE, PLACEHOLDER, SENTENCE_BREAK, Template

_CJK = "\u3040-\u30ff\u3400-\u9fff"  # these scripts have no spaces, so each character is a token
_LETTER = rf"[^\W{_CJK}]"
_TOKEN = re.compile(rf"{PLACEHOLDER}|\n| ?(?:{_LETTER}+|[^\n{PLACEHOLDER}])")
_INSIDE_WORD = re.compile(rf"(?<={_LETTER}){_LETTER}")
_SHORT_HASH = re.compile(rf"{HASHED_SENTENCE}[0-9a-f]{{2}}\b")

_PHRASE_TOKENS = 3
_MAX_DEPTH = 8
_SHORT_VALUE_CHARS = 100
_MIN_CHARS_AFTER_PASSAGE = 6  # a shorter piece, such as "." or " the", would be found inside the passage
_OVERFLOW_CHARS = 10
_NEIGHBOUR_CHARS = 12

Tokens = Sequence[str]
Phrase = tuple[str, ...]


class Gap(NamedTuple):
    """A place where texts differ."""

    starts: list[int]
    ends: list[int]
    """Positions in each text's tokens."""


def tokens(text: str) -> list[str]:
    """Split text into words and signs. Each keeps the space before it, so joining them restores the text."""
    return _TOKEN.findall(text)


def learn(texts: Sequence[str]) -> str:
    """Return the most specific template that fits all the texts, which may be templates themselves."""
    split = [tokens(text) for text in dict.fromkeys(texts)]
    template, done, after_passage = "", 0, False
    for starts, ends in gaps(split):
        values = ["".join(each[start:end]) for each, start, end in zip(split, starts, ends, strict=True)]
        piece = "".join(split[0][done : starts[0]])
        is_passage = max(map(len, values)) > _SHORT_VALUE_CHARS
        is_weak = len(piece) < _MIN_CHARS_AFTER_PASSAGE or (is_passage and starts[0] - done == 1)
        if after_passage and is_weak:
            is_passage = True  # the two placeholders become one
        else:
            space = " " if all(value.startswith(" ") for value in values) else ""
            template += piece + space + PLACEHOLDER
        done, after_passage = ends[0], is_passage
    return re.sub(f"{PLACEHOLDER}+", PLACEHOLDER, template + "".join(split[0][done:]))


def gaps(texts: Sequence[Tokens]) -> list[Gap]:
    """Return, in order, the places where the texts differ."""
    return list(_gaps(texts, [0] * len(texts), [len(each) for each in texts], 0))


def _gaps(texts: Sequence[Tokens], starts: list[int], ends: list[int], depth: int) -> Iterator[Gap]:
    parts = [text[start:end] for text, start, end in zip(texts, starts, ends, strict=True)]
    head = shared_length(parts)
    tail = shared_length([part[head:][::-1] for part in parts])
    parts = [part[head : len(part) - tail] for part in parts]
    if not any(parts):
        return
    starts, ends = [start + head for start in starts], [end - tail for end in ends]
    anchors = (_anchors(parts, _PHRASE_TOKENS) or _anchors(parts, 1)) if depth < _MAX_DEPTH else []
    if not anchors:
        yield Gap(starts, ends)
        return
    after = starts
    for anchor in anchors:
        at = [start + offset for start, offset in zip(starts, anchor, strict=True)]
        if at != after:
            yield from _gaps(texts, after, at, depth + 1)
        after = [position + 1 for position in at]
    yield from _gaps(texts, after, ends, depth + 1)


def shared_length(parts: Sequence[Tokens]) -> int:
    """Return how many items all the parts begin with."""
    differing = (at for at, column in enumerate(zip(*parts, strict=False)) if len(set(column)) > 1)
    return next(differing, min(map(len, parts)))


def _anchors(parts: Sequence[Tokens], size: int) -> list[list[int]]:
    """Return where phrases of `size` tokens start in each part, if they occur once and in the same order."""
    found = [_single_phrases(part, size) for part in parts]
    shared = set(found[0]).intersection(*found[1:])
    # A sign alone is too weak to line texts up.
    anchors = sorted(
        [each[phrase] for each in found] for phrase in shared if size > 1 or phrase[0][-1].isalnum()
    )
    for column in range(1, len(parts)):
        anchors = _longest_rising(anchors, column)
    return anchors


def _single_phrases(part: Tokens, size: int) -> dict[Phrase, int]:
    phrases = list(zip(*(part[offset:] for offset in range(size)), strict=False))
    counts = Counter(phrases)
    return {phrase: at for at, phrase in enumerate(phrases) if counts[phrase] == 1}


def _longest_rising(rows: list[list[int]], column: int) -> list[list[int]]:
    """Return the longest subsequence of rows in which the column rises."""
    lowest_ends: list[int] = []
    lengths = []
    for row in rows:
        length = bisect_left(lowest_ends, row[column])
        lowest_ends[length : length + 1] = [row[column]]
        lengths.append(length)
    wanted, kept = len(lowest_ends) - 1, []
    for row, length in zip(reversed(rows), reversed(lengths), strict=True):
        if length == wanted:
            kept.append(row)
            wanted -= 1
    return kept[::-1]


def phrases(text: str) -> set[Phrase]:
    """Return the runs of three tokens that occur once in the text. There is one centred on each token."""
    return set(_single_phrases(["\n", *tokens(text), "\n"], _PHRASE_TOKENS))


@lru_cache(maxsize=32)
def constant_phrases(template: str) -> set[Phrase]:
    return {phrase for phrase in phrases(template) if PLACEHOLDER not in phrase}


def chars_of(found: set[Phrase]) -> int:
    """Return how many characters of text the phrases stand for."""
    return sum(len(phrase[1]) for phrase in found)


def wording_length(text: str) -> int:
    """Return the text's length. A short sentence's hash may stand for only a bracket, so it counts as 1."""
    return len(_SHORT_HASH.sub(".", text))


def placeholder_values(template: str, text: str) -> list[str] | None:
    """Return each placeholder's value, which is never part of a word, or None if the text does not fit."""
    if PLACEHOLDER not in template:
        return [] if text == template else None
    first, *middle, last = template.split(PLACEHOLDER)
    at, end = len(first), len(text) - len(last)
    if at > end or not (text.startswith(first) and text.endswith(last)) or _splits_word(text, at, end):
        return None
    values = []
    for piece in middle:
        found = text.find(piece, at, end)
        while found >= 0 and _splits_word(text, found, found + len(piece)):
            found = text.find(piece, found + 1, end)
        if found < 0:
            return None
        values.append(text[at:found])
        at = found + len(piece)
    return [*values, text[at:end]]


def _splits_word(text: str, start: int, end: int) -> bool:
    return bool(_INSIDE_WORD.match(text, start) or _INSIDE_WORD.match(text, end))


def longest_values(template: str, texts: Sequence[str], earlier: Template | None = None) -> list[int | None]:
    """Return `Template.longest` for these texts. Each placeholder also inherits its own from `earlier`."""
    rows = [values for text in texts if (values := placeholder_values(template, text)) is not None]
    inherited = list(zip(_neighbours(earlier.text), earlier.longest, strict=False)) if earlier else []
    longest: list[int | None] = []
    for placeholder, (before, after) in enumerate(_neighbours(template)):
        sizes = [None if SENTENCE_BREAK.search(row[placeholder]) else len(row[placeholder]) for row in rows]
        sizes += [size for around, size in inherited if around[0] == before or around[1] == after]
        longest.append(None if None in sizes else max((size or 0 for size in sizes), default=None))
    return longest


def _neighbours(template: str) -> list[tuple[str, str]]:
    """Return the constant text just before and just after each placeholder."""
    pieces = pairwise(template.split(PLACEHOLDER))
    return [(before[-_NEIGHBOUR_CHARS:], after[:_NEIGHBOUR_CHARS]) for before, after in pieces]


def overflows(value: str, longest: int | None) -> bool:
    """Return True if a placeholder that has held only parts of a sentence now seems to hold another."""
    return (
        longest is not None and len(value) > longest + _OVERFLOW_CHARS and bool(SENTENCE_BREAK.search(value))
    )
