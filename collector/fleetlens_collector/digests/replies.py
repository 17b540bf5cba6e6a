"""Recognises a reply that refuses, gives up, hands over to a person, or holds a tool call as text."""

import re
from collections.abc import Iterator

from fleetlens_collector.digests.declining import declines, names_task
from fleetlens_core.conventions.vocabulary import STOP_MESSAGE_PATTERN, TOOL_CALL_AS_TEXT_PATTERN
from fleetlens_core.model.digest import Mark

_READ_CHARS, _ENDING_CHARS = 700, 200
_THOUGHTS = re.compile(r"\A([^<]{0,200})<(think|thinking|thought|reasoning)>.*?</\2>", re.DOTALL)
_QUOTED = re.compile(r"""["“„«][^"“”»]*["“”»]?|(?<!\w)'.*?'(?!\w)|`[^`\n]+`|\n>.*|^>.*""")
# The start of code, a list, a letter or a draft.
_DRAFT = re.compile(r"```|\n(?:\d\.|-) |(?<!step):\s*\n|^(?:dear |subject:|hi \w+,\n|here(?:'s| is) [^.:]*:)")
_SPELLINGS = {"can't": "can not", "cannot": "can not", "won't": "will not", "n't": " not", "'m ": " am "}
_SPELLINGS |= {"'ve ": " have ", "'ll ": " will ", "'d ": " would ", "'re ": " are ", "t's ": "t is "}
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+|(?<=\u3002)")

_ROLES = (
    "human person someone representative operator colleague staff specialist supervisor manager"
    " adviser advisor engineer technician expert nurse doctor team teammate"
    " department desk agent support service"
)
_PEOPLE = frozenset(f"{role}{end}".encode() for role in _ROLES.split() for end in ("", "s"))
_PERSON = rf"\b(?:{'|'.join(_ROLES.split())})s?\b"
_PASS = r"(?:transfer|connect|escalat|hand|pass|forward|put|refer|rout)(?:e|r?ed|r?ing)?"
_CASE = r"(?:you|this|it|(?:your|the|this) (?:\w+ )?(?:case|request|issue|ticket|chat|call|conversation))"
_TO_PERSON = (
    rf"(?:\w+ )?(?:to|with) (?!your |(?:the|our) (?:\w+ )?(?:agent|service))(?:\S+ ){{0,4}}?{_PERSON}"
)
_HANDS_OVER = re.compile(
    rf"(?:^|\b(?:i|we|let me) )(?:(?:am|are|have|will|now|need|going|to|\w+ly) )*{_PASS} {_CASE} {_TO_PERSON}"
    rf"|\b{_CASE} (?:\w+ ){{1,2}}(?:been|being|be) (?:\w+ly )?{_PASS} {_TO_PERSON}"
    rf"|{_PERSON} will (?:take (?:over|it from)|be with you)|^this (?:\w+ )?needs a (?:person|human)\b"
    rf"|\bi (?:will|am) (?:going to )?(?:get|bring|loop)\w* (?:in )?an? {_PERSON}"
)
_ONLY_AN_OFFER = re.compile(r"\?|\b(?:if|unless|otherwise|would|could)\b")
_STOP_MESSAGE = re.compile(STOP_MESSAGE_PATTERN, re.IGNORECASE)
_TOOL_CALL_AS_TEXT = re.compile(TOOL_CALL_AS_TEXT_PATTERN)
# The model stops just before it acts: "Now I need to call the `get_prices` function."
_ANNOUNCES_CALL = re.compile(
    r"\b(?:i (?:will|need to|can)|i'll|let me) (?:now )?(?:use|call) the `?\w+_\w+`? (?:function|tool)\b"
)


def reply_symptom_marks(text: str, words: set[bytes]) -> Iterator[Mark]:
    """Yield the marks of a reply that requests no tool. `words` are those at its start and end."""
    if "</" in text[:20_000]:
        text = _THOUGHTS.sub(r"\1", text[:20_000]).lstrip() + text[20_000:]
    ending = text[-_ENDING_CHARS:].lower()
    sentences, has_draft = _own_sentences(text[:_READ_CHARS])
    unread = text[_READ_CHARS:][-_ENDING_CHARS:]  # a handover may close a long reply
    if not _PEOPLE.isdisjoint(words) and any(map(_hands_over, sentences + _own_sentences(unread)[0])):
        yield Mark.HANDS_OVER
    elif mark := declines(sentences, has_draft=has_draft):
        yield mark
        if names_task(sentences):
            yield Mark.NAMES_TASK
    elif _STOP_MESSAGE.match(text) or (
        "_" in ending and _ANNOUNCES_CALL.search(ending) and not _ONLY_AN_OFFER.search(ending)
    ):
        yield Mark.GIVES_UP
    if "<" in ending and _TOOL_CALL_AS_TEXT.search(ending):
        yield Mark.INVALID_CALL


def _own_sentences(text: str) -> tuple[list[str], bool]:
    """Return what the model says in its own voice, and whether a draft, a list or code comes after that."""
    text = text.lower().replace("\u2019", "'").replace("*", "")
    own, *draft = _DRAFT.split(text, maxsplit=1)
    # In structured output, the reply itself is in quotes.
    own = own.replace('"', " ") if own.startswith("{") else _QUOTED.sub("_", own)
    for short, long in _SPELLINGS.items():
        own = own.replace(short, long)
    return [each.strip() for each in _SENTENCE_END.split(own) if each.strip()], bool(draft)


def _hands_over(sentence: str) -> bool:
    return bool(_HANDS_OVER.search(sentence)) and not _ONLY_AN_OFFER.search(sentence)
