"""Finds phrases in a text, cheaply.

They are matched against lower-case words with one space between them, so `"is_done": false`,
`is-done=False` and `Is done: false` read alike.
"""

import re

_EDGE = 400  # characters at either end, where a status, a summary or a verdict is found
_SHORT = 160  # a text this short is about its own state; a longer one may be a document on any subject
_ONLY_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256))


def edges(text: str, reach: int) -> str:
    return text if len(text) <= 2 * reach else f"{text[:reach]}\n{text[-reach:]}"


def split_words(text: str) -> list[bytes]:
    plain = text.replace("\\n", " ").replace("\u2019", " ")
    return plain.encode("utf-8", "replace").lower().translate(_ONLY_WORDS).split()


class Passage:
    """The two ends of a text."""

    def __init__(self, text: str) -> None:
        self.text = edges(text, _EDGE)
        words = split_words(self.text)
        self.words = set(words)
        self.line = b" %b " % b" ".join(words)
        self.short = len(text) <= _SHORT


class Phrases:
    """A phrase is a choice of first words, and a pattern for the words that follow, which may be empty.

    A pattern is tried only if its first word occurs, so most texts cost one set operation.
    """

    def __init__(self, *phrases: tuple[str, str], not_after: str = "", not_before: str = "") -> None:
        following: dict[str, list[str]] = {}
        for firsts, rest in phrases:
            for first in firsts.split():
                following.setdefault(first, []).append(f"{rest} " if rest else "")
        ahead = "".join(f"(?!{word} )" for word in not_before.split())
        self._patterns: dict[bytes, re.Pattern[bytes]] = {}
        for first, rests in following.items():
            behind = "".join(f"(?<! {word} {first} )" for word in not_after.split())
            pattern = f" {first} {behind}(?:{'|'.join(rests)}){ahead}"
            self._patterns[first.encode()] = re.compile(pattern.encode())
        self._firsts = frozenset(self._patterns)

    def occur(self, passage: Passage) -> bool:
        present = self._firsts & passage.words
        return bool(present) and any(self._patterns[word].search(passage.line) for word in present)
