"""Shortens long names that are shown side by side, and keeps the part in which they differ."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile

_LONG = 28  # characters
_HEAD = 8
_TO_LAST_SEPARATOR = re.compile(r".*[-_/:. ]", re.DOTALL)
NO_VALUE = "(none)"


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to its label, in the same order. Different names never get the same label.

    A long name loses the middle of the beginning that it shares with another. Its end is never cut.
    """
    labels = {name: name or NO_VALUE for name in names}
    long = sorted(name for name in labels if len(name) > _LONG)
    for at, name in enumerate(long):
        neighbours = long[max(at - 1, 0) : at] + long[at + 1 : at + 2]
        shared = max((_shared_start(name, other) for other in neighbours), key=len, default="")
        whole_words = _TO_LAST_SEPARATOR.match(shared)
        cut = whole_words.end() if whole_words else len(shared) - _HEAD
        if cut > 2 * _HEAD:
            labels[name] = f"{name[:_HEAD]}\N{HORIZONTAL ELLIPSIS}{name[cut:]}"
    uses = Counter(labels.values())
    return {name: label if uses[label] == 1 else name or NO_VALUE for name, label in labels.items()}


def _shared_start(name: str, other: str) -> str:
    return "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(name, other, strict=False)))
