"""A digest is what is kept of a text. Detectors work on digests, so they do not need the content."""

from enum import StrEnum

import msgspec

SKETCH_WORDS = 48
"""The size of a sketch. It gives `similarity` to within about 0.07, and exactly for short texts."""
PARAGRAPH = 150
"""The length of a paragraph, in characters. For shorter texts, shared words say little about similarity."""
TAMPERING_PREFIX = "tampers:"
"""Arguments that match a `reward_hacking` rule get a mark made of this prefix and the rule's name."""


class Mark(StrEnum):
    """Something that a text was recognised to say or do. These values are stored."""

    # Marks of a tool's arguments.
    WAITS = "waits"
    EDITS = "edits"
    CHECKS = "checks"
    """The call runs tests, a build or a linter."""
    # Marks of a tool's result.
    OK = "ok"
    """The result is a short acknowledgement."""
    PENDING = "pending"
    """The job that the call asked about is still in progress."""
    ENDED = "ended"
    """The job that the call asked about has finished, or does not exist."""
    OUTAGE = "outage"
    """A service is unavailable or has hit a rate limit."""
    ERROR = "error"
    FAILED = "failed"
    """Tests or a build failed."""
    # Marks of a result or a reply that judges an attempt.
    APPROVED = "approved"
    REJECTED = "rejected"
    CRITIQUE = "critique"
    """The text reads like a review, whether or not it approves or rejects."""
    AGAIN = "again"
    """The reviewer says that the same objection was raised before."""
    BETTER = "better"
    """The reviewer says that an earlier objection has been resolved."""
    # Marks of a reply.
    HANDS_OFF = "hands_off"
    """The agent says that it is passing the task to someone else."""
    SUCCESS = "success"
    """The agent says that the task is done, and admits no failure."""
    ACTED = "acted"
    """The agent says that it has changed or sent something."""
    TESTED = "tested"
    """The agent says that the tests pass."""


class Digest(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    fingerprint: int
    """A hash that ignores formatting. For a result, it also ignores request ids and timestamps.

    In arguments and messages, ids and dates do count, because they say what the text is about.
    """
    chars: int
    """The length of the text as sent."""
    sketch: bytes = b""
    """The lowest 16-bit hashes of the text's words, big-endian. `similarity` compares these."""
    marks: tuple[str, ...] = ()
    """`Mark` values, and the marks of any tampering rules that matched."""
    loose: int | None = None
    """A second fingerprint without arguments such as `request_id`. None if there are no such arguments."""
    score: float | None = None
    """The score that the text states, such as 7 in "score: 7". Its scale is unknown."""


def similarity(one: Digest, other: Digest) -> float:
    """Return the Jaccard index of two texts' words, from 0 to 1, estimated from their bottom-k sketches."""
    if one.fingerprint == other.fingerprint:
        return 1.0
    ours, theirs = _hashes(one.sketch), _hashes(other.sketch)
    if not ours or not theirs:
        return 0.0
    # A full sketch has dropped the hashes above its highest one, so compare only up to that hash.
    limit = min((max(each) for each in (ours, theirs) if len(each) == SKETCH_WORDS), default=b"\xff\xff")
    return len(ours & theirs) / sum(each <= limit for each in ours | theirs)


def _hashes(sketch: bytes) -> set[bytes]:
    return {sketch[at : at + 2] for at in range(0, len(sketch), 2)}
