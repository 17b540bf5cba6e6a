"""Finds phrases in a text quickly.

A text is first reduced to lower-case words separated by single spaces. So `"is_done": false`, `is-done=False`
and `Is done: false` all match the same phrase.
"""

import re
from functools import cache

_END_CHARS = 400  # a status, summary or verdict is found within this distance of a text's start or end
_SHORT_CHARS = 160  # a text this short reports a status; a longer one may be a document on any subject
_ONLY_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()


def both_ends(text: str, chars: int) -> str:
    """Return the first and the last `chars` characters, or the same object if the text is short enough."""
    return text if len(text) <= 2 * chars else f"{text[:chars]}\n{text[-chars:]}"


def single_spaced(text: str) -> str:
    """Return the text with one space between its words, and none at its ends."""
    if text.isprintable() and "  " not in text:  # no other white space is printable
        return text.strip()
    return " ".join(text.split())


def split_words(text: str) -> list[bytes]:
    if "\\" in text:  # one character is found much faster than two
        text = text.replace("\\n", " ")
    return text.replace("\u2019", " ").encode("utf-8", "replace").translate(_ONLY_WORDS).split()


class Passage:
    """The start and end of a text, prepared for matching phrases."""

    __slots__ = ("is_short", "line", "text", "words")

    def __init__(self, text: str) -> None:
        self.text = both_ends(text, _END_CHARS)
        words = split_words(self.text)
        self.words = set(words)
        self.line = b" %b " % b" ".join(words)
        self.is_short = len(text) <= _SHORT_CHARS


class Phrases:
    """A set of phrases. Each is a pair: the possible first words, and a regular expression for the rest.

    For example, `("exit return", "code [1-9]")` matches "exit code 1" and "return code 2". The second part
    may be empty. A match does not count if it comes after a word in `not_after`, or before a word in
    `not_before`.

    An expression is compiled and tried only if its first word occurs, so most texts cost one set operation.
    """

    def __init__(self, *phrases: tuple[str, str], not_after: str = "", not_before: str = "") -> None:
        following: dict[str, list[str]] = {}
        for first_words, rest in phrases:
            for first in first_words.split():
                following.setdefault(first, []).append(f"{rest} " if rest else "")
        ahead = "".join(f"(?!{word} )" for word in not_before.split())
        self._patterns: dict[bytes, bytes] = {}
        for first, rests in following.items():
            behind = "".join(f"(?<! {word} {first} )" for word in not_after.split())
            # The engine skips ahead to a pattern's first character, so that should not be a space.
            pattern = f"{first} (?<= {first} ){behind}(?:{'|'.join(rests)}){ahead}"
            self._patterns[first.encode()] = pattern.encode()
        self._first_words = frozenset(self._patterns)

    def found_in(self, passage: Passage) -> bool:
        for word in self._first_words & passage.words:
            if _compiled(self._patterns[word]).search(passage.line):
                return True
        return False


@cache
def _compiled(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(pattern)
