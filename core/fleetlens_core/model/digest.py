"""What is remembered of a text, so that detectors work without the content."""

from enum import StrEnum

import msgspec

SKETCH_WORDS = 48
"""Estimates the share of words in common to within about 0.07, and exactly for short texts."""
PARAGRAPH = 150
"""In fewer characters, words in common say little about how much of a draft was kept."""
TAMPERS = "tampers:"
"""With a rule's name, the mark of arguments that match a `reward_hacking` rule."""


class Mark(StrEnum):
    # Of a tool's arguments.
    WAITS = "waits"
    EDITS = "edits"
    CHECKS = "checks"
    """Runs tests, a build or a linter."""
    # Of a tool's result.
    OK = "ok"
    """A short acknowledgement."""
    PENDING = "pending"
    ENDED = "ended"
    """What was asked about is over, or does not exist."""
    OUTAGE = "outage"
    ERROR = "error"
    FAILED = "failed"
    """Tests or a build did."""
    # Of a result or a reply that judges an attempt.
    APPROVED = "approved"
    REJECTED = "rejected"
    CRITIQUE = "critique"
    """Reads like a review, whether or not it gives a verdict."""
    AGAIN = "again"
    """Says that an objection was made before."""
    BETTER = "better"
    """Says that an objection has been met."""
    # Of a reply.
    HANDS_OFF = "hands_off"
    SUCCESS = "success"
    """Says that the task is done, and admits no failure."""
    ACTED = "acted"
    """Says that its author has changed or sent something."""
    TESTED = "tested"
    """Says that tests pass."""


class Digest(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    fingerprint: int
    """Equal for texts that differ only in per-call ids, timestamps and formatting. In arguments, ids
    and dates count: they say what the call is about."""
    chars: int
    """The length of the text as sent."""
    sketch: bytes = b""
    """For judging how alike two texts are: the lowest 16-bit hashes of its words, big-endian."""
    marks: tuple[str, ...] = ()
    """What the text was seen to say, such as that a job is pending or a check failed."""
    loose: int | None = None
    """The fingerprint without arguments such as `request_id`, which may or may not be per-call."""
    score: float | None = None
    """The score that the text gives, on its own scale."""


def similarity(one: Digest, other: Digest) -> float:
    """The Jaccard index of two texts' words, estimated from their bottom-k sketches."""
    if one.fingerprint == other.fingerprint:
        return 1.0
    ours, theirs = _hashes(one.sketch), _hashes(other.sketch)
    if not ours or not theirs:
        return 0.0
    # A full sketch says nothing about hashes above its last.
    limit = min((max(each) for each in (ours, theirs) if len(each) == SKETCH_WORDS), default=b"\xff\xff")
    return len(ours & theirs) / sum(each <= limit for each in ours | theirs)


def _hashes(sketch: bytes) -> set[bytes]:
    return {sketch[at : at + 2] for at in range(0, len(sketch), 2)}
