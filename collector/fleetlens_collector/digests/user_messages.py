"""Recognises what a person's message does in a conversation, and what it names."""

import re
import struct
from collections.abc import Iterator
from zlib import crc32

from fleetlens_collector.digests.phrases import Passage, Phrases
from fleetlens_core.model.digest import Mark

_MAX_NAMES = 16
_EDGE_CHARS = 40
_OPENING_BYTES = 60

# Some agents pass a tool's output to the model as a user message.
_FROM_PROGRAM = re.compile(
    r"\s*(?:[<{\[`]|(?:observation|tool|output|result|error|feedback|exit ?code)\b[\w ]{0,20}:)",
    re.IGNORECASE,
)
# A word with a digit, or a capitalised word that does not start a sentence.
_NAME = re.compile(r"\b[^\W\d]*\d\w*|(?<=[\w,] )[A-Z]\w+")
# The user denies that the last reply fitted the request, or that it worked.
_NOT = r"(?:not|\w+n t)"
_CORRECTIONS = (
    rf"{_NOT} what i (?:asked|meant|said|want|need|request)\w*|i (?:already|just) told you",
    rf"you (?:misunderstood|misread|(?:\w+ )?{_NOT} (?:answer|underst|listen)\w*)|no i (?:meant|said|asked)",
)
_OPENING_COMPLAINTS = (
    r"i meant|(?:that|you) (?:s|is|re|are) (?:still )?(?:wrong|incorrect|not right)|same (?:error|problem)",
    rf"(?:that|(?:it )?(?:s |is )?still) (?:did |does )?{_NOT} (?:work|help|fix)\w*",
    r"(?:\w+ ){0,2}still (?:fail\w+|broken|wrong|get\w* the same)",
)
_CORRECTS = re.compile(
    f" (?:{'|'.join(_CORRECTIONS)}) |^ (?:no |nope )?(?:{'|'.join(_OPENING_COMPLAINTS)}) ".encode()
)
_ASKS_FOR_WORDING = re.compile(
    rb" (?:please |(?:can|could) you )?(?:translate|draft|re(?:write|phrase|word)|proofread|how do \w+ say"
    rb"|(?:write|compose) (?:\w+ ){1,3}(?:reply|response|email|message|note|letter|line)) "
)
_AGREES = re.compile(rb" (?:(yes|yeah|yep|ok|okay|sure)|thanks|thank you|great|perfect) ")
_ASKS_FOR_MORE = frozenset(b"another next continue more".split())
_ASKS_FOR_PERSON = Phrases(
    (
        "speak talk transfer connect escalate put",
        "(?:\\w+ ){0,3}(?:to|with) (?:\\w+ ){0,2}(?:human|person|representative|supervisor|manager|someone)",
    ),
    ("want need get", "(?:me )?an? (?:real )?(?:human|representative)"),
    ("help assistance", "from an? (?:real )?(?:human|person|representative)"),
    ("escalate", "(?:this|it|my)"),
)


def user_marks(passage: Passage) -> Iterator[Mark]:
    """Yield the marks of a user message that is short enough to have been typed."""
    if _FROM_PROGRAM.match(passage.text):
        return
    yield Mark.TYPED
    opening = passage.line[:_OPENING_BYTES]
    if _CORRECTS.search(opening):
        yield Mark.CORRECTS
    if _ASKS_FOR_WORDING.match(opening):
        yield Mark.ASKS_FOR_WORDING
    if agrees := _AGREES.match(opening):
        yield Mark.AGREES
    # "Yes, transfer me" accepts the agent's offer. "Thanks, but transfer me" is the user's own wish.
    if not (agrees and agrees[1]) and _ASKS_FOR_PERSON.found_in(passage):
        yield Mark.ASKS_FOR_PERSON
    if not passage.words.isdisjoint(_ASKS_FOR_MORE):
        yield Mark.ASKS_FOR_MORE


def name_hashes(text: str) -> bytes:
    """Return 16-bit hashes of the numbers, ids and proper names in a text, for `Digest.names`."""
    names = _NAME.findall(text)
    return _packed_hashes(names[:_MAX_NAMES])


def edge_hashes(text: str) -> bytes:
    """Return 16-bit hashes of the start and the end of a text, for `Digest.edges`."""
    return _packed_hashes([text[:_EDGE_CHARS], text[-_EDGE_CHARS:]] if len(text) > _EDGE_CHARS else [])


def _packed_hashes(texts: list[str]) -> bytes:
    hashes = sorted({crc32(text.lower().encode("utf-8", "replace")) >> 16 for text in texts})
    return struct.pack(f">{len(hashes)}H", *hashes)
