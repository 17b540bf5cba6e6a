"""Recognises a reply that has got stuck on one word, sentence or passage."""

import re

_MIN_CHARS = 400  # the repeats must fill this much, so a ruled line or a refrain does not count
_MIN_REPEATS = 4
_READ_CHARS = 8192
_PROBE_CHARS = 80
_LIST_NUMBER = re.compile(r"\n[ *#]*\d+[.)]")


def repeats_itself(text: str) -> bool:
    """Return True if the text ends with one passage over and over, even as items of a numbered list."""
    if len(text) < _MIN_CHARS:
        return False
    tail = _LIST_NUMBER.sub("\n", text[-_READ_CHARS:])[:-10]  # the last item may be cut inside its number
    probe, found = tail[-_PROBE_CHARS:], len(tail) - _PROBE_CHARS
    for _ in range(_MIN_REPEATS):  # the probe may also occur inside the passage
        if (found := tail.rfind(probe, 0, found + _PROBE_CHARS - 1)) < 0:
            return False
        period = len(tail) - _PROBE_CHARS - found
        needed = max(_MIN_CHARS, _MIN_REPEATS * period)
        if needed <= len(tail) and tail[-needed:-period] == tail[period - needed :]:
            return True
    return False
