"""A digest is what is kept of a text. Detectors work on digests, so they do not need the content."""

import struct
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache

import msgspec

_MIN_REPEATED_WORDS = 3  # "yes" and "go on" are said many times in a good conversation
_SAME, _ALIKE = 0.7, 0.5  # similarities
_QUOTED = 0.65  # a prompt may quote only the feedback in a review, without its verdict and field names
_MANY_WORDS = 6  # two short messages can be alike by chance, but not if they share this many words

SKETCH_WORDS = 48
"""The size of a sketch. It gives `similarity` to within about 0.07, and exactly for short texts."""
PARAGRAPH = 150
"""The length of a paragraph, in characters. For shorter texts, shared words say little about similarity."""
TYPED_CHARS = 600
"""A longer user message is probably a template or a document, and not something that a person typed."""
TAMPERING_PREFIX = "tampers:"
"""Arguments that match a `reward_hacking` rule get a mark made of this prefix and the rule's name."""

Words = frozenset[int]
"""The 16-bit hashes of some words."""


class Mark(StrEnum):
    """Something that a text was recognised to say or do. These values are stored."""

    # Marks of a tool's arguments.
    WAITS = "waits"
    EDITS = "edits"
    CHECKS = "checks"
    """The call runs tests, a build or a linter."""
    SEARCHES = "searches"
    NAVIGATES = "navigates"
    """The call scrolls, clicks or takes the next batch, so an equal call can lead somewhere new."""
    BY_ID = "by_id"
    """The arguments only name one item, by an id, a number, a date or an address."""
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
    NOT_FOUND = "not_found"
    """The error says that the thing asked for does not exist. This mark comes with `ERROR`."""
    EMPTY = "empty"
    """The result is an empty list, or begins with a count of zero."""
    FAILED = "failed"
    """Tests or a build failed."""
    ENCODED = "encoded"
    """The result is mostly a file in base64, so its length says nothing about its tokens."""
    # Marks of a result or a reply that judges an attempt.
    APPROVED = "approved"
    REJECTED = "rejected"
    CRITIQUE = "critique"
    """The text reads like a review, whether or not it approves or rejects."""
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
    REFUSES = "refuses"
    GIVES_UP = "gives_up"
    NAMES_TASK = "names_task"
    """A reply that refuses or gives up speaks of the request itself, so it is not part of a draft."""
    HANDS_OVER = "hands_over"
    """The agent says that a person is taking over."""
    CLAIMS_ACTION = "claims_action"
    """The agent says that it has done something outside the conversation, which takes a tool."""
    NEEDS_INPUT = "needs_input"
    """The reply ends by asking the user for something that the agent needs in order to go on."""
    REPEATS_ITSELF = "repeats_itself"
    """The reply ends with one passage over and over."""
    INVALID_CALL = "invalid_call"
    """A result says that the tool or its arguments are not valid, or a reply holds a tool call as text."""
    # Marks of a user message.
    TYPED = "typed"
    """A person may have typed the message. Only such a message gets the marks below."""
    AGREES = "agrees"
    CORRECTS = "corrects"
    """The user says that the agent misunderstood."""
    REPEATS = "repeats"
    """The message repeats an earlier one in the same model call's input."""
    ASKS_FOR_MORE = "asks_for_more"
    ASKS_FOR_WORDING = "asks_for_wording"
    """The user wants a draft or a translation, so "I" in the reply may not be the agent."""
    ASKS_FOR_PERSON = "asks_for_person"


class Digest(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    fingerprint: int
    """A hash that ignores formatting. For a result, it also ignores request ids and timestamps.

    In arguments and messages, ids and dates do count, because they say what the text is about.
    """
    chars: int
    """The length of the text as sent."""
    sketch: bytes = b""
    """The lowest 16-bit hashes of the text's words, big-endian. For a result, of the words at its ends."""
    marks: tuple[str, ...] = ()
    """`Mark` values, and the marks of any tampering rules and custom symptoms that matched."""
    loose: int | None = None
    """A second fingerprint that ignores more, or None if the text has nothing more to ignore.

    It ignores arguments such as `request_id`, a result's line numbers, and a user message's numbers and
    attachments.
    """
    score: float | None = None
    """The score that the text states, such as 7 in "score: 7". Its scale is unknown."""
    names: bytes = b""
    """For a typed message: 16-bit hashes of its numbers, ids and proper names."""
    edges: bytes = b""
    """For a typed message that is long enough: 16-bit hashes of its first and of its last few words."""


def similarity(one: Digest, other: Digest) -> float:
    """Return the Jaccard index of two texts' words, from 0 to 1, estimated from their bottom-k sketches."""
    if one.fingerprint == other.fingerprint:
        return 1.0
    ours, theirs = words(one), words(other)
    if not ours or not theirs:
        return 0.0
    limit = min(_limit(one), _limit(other))
    return len(ours & theirs) / sum(each <= limit for each in ours | theirs)


def words(text: Digest) -> Words:
    """Return the hashes of the text's words. For a long text they are a sample."""
    return hashes(text.sketch)


def new_words(text: Digest, earlier: Digest) -> Words:
    """Return the words of `text` that are certainly not in `earlier`."""
    return frozenset(filter(_limit(earlier).__ge__, words(text) - words(earlier)))


def has_new_words(text: Digest, earlier: Digest, apart_from: Digest) -> bool:
    """Return True if `new_words(text, earlier)` has a word that `apart_from` lacks. It stops at the first."""
    limit, old, excused = _limit(earlier), words(earlier), words(apart_from)
    return any(word <= limit and word not in old and word not in excused for word in words(text))


def quotes(text: Digest, part: Digest) -> bool:
    """Return True if `text` holds most of the words of `part`."""
    shared = len(words(text) & words(part))
    return text.fingerprint == part.fingerprint or (
        shared >= _MIN_REPEATED_WORDS and shared >= _QUOTED * (shared + len(new_words(part, text)))
    )


def _limit(text: Digest) -> int:
    """Return the highest hash that the sketch would show. A full sketch has dropped those above its last."""
    return int.from_bytes(text.sketch[-2:]) if len(text.sketch) == 2 * SKETCH_WORDS else 0xFFFF


def repeats(earlier: Digest, later: Digest) -> bool:
    """Return True if a user's message asks for the same thing as an earlier one."""
    if Mark.TYPED not in earlier.marks or Mark.TYPED not in later.marks or Mark.ASKS_FOR_MORE in later.marks:
        return False
    if Mark.AGREES in later.marks and Mark.AGREES not in earlier.marks:
        return False  # the user confirms the request, as the agent asked them to
    before, now = hashes(earlier.sketch), hashes(later.sketch)
    if min(len(before), len(now)) < _MIN_REPEATED_WORDS:
        return False
    if hashes(earlier.edges) & hashes(later.edges):
        return before == now  # the application probably wraps each message in a template
    # The same request may be made about something else: "red shoes", and then "blue shoes".
    adds_name, drops_name = hashes(later.names) - before, hashes(earlier.names) - now
    if (adds_name and drops_name) or 0 < len(before - now) == len(now - before) <= 2:
        return False
    if len(before & now) >= _MANY_WORDS:
        return similarity(earlier, later) >= _ALIKE
    return not adds_name and similarity(earlier, later) >= _SAME  # a new name may answer a question


@lru_cache(maxsize=1024)  # the rules compare each text of a run with several others
def hashes(sketch: bytes) -> Words:
    return frozenset(struct.unpack(f">{len(sketch) // 2}H", sketch))


def sketch_of(known: Iterable[int]) -> bytes:
    """Return the sketch of a text that has these words. It is the reverse of `hashes`."""
    lowest = sorted(known)[:SKETCH_WORDS]
    return struct.pack(f">{len(lowest)}H", *lowest)
