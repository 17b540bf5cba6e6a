"""Recognises a reply that refuses, gives up, hands over, asks for input or claims to have acted."""

import re
from collections.abc import Iterator

from fleetlens_collector.digests.declining import declines, names_task
from fleetlens_core.conventions.vocabulary import STOP_MESSAGE_PATTERN, TOOL_CALL_AS_TEXT_PATTERN
from fleetlens_core.model.digest import Mark

_READ_CHARS, _ENDING_CHARS = 700, 200
_THOUGHTS = re.compile(r"\A([^<]{0,200})<(think|thinking|thought|reasoning)>.*?</\2>", re.DOTALL)
_CLOSING_TAG = re.compile(r"</\w+>\s*$")
# Each alternative in these two starts with one fixed character. Otherwise the engine would try them all at
# every position, which takes several times as long.
_QUOTED = re.compile(
    "".join(f'{opening}[^"“”»]*["“”»]?|' for opening in '"“„«')
    + r"'(?<!\w').*?'(?!\w)|`[^`\n]+`|\n>.*|>(?<=^>).*"
)
_DRAFT = re.compile(r"```|\n(?:\d\.|-) |:(?<!step:)\s*\n")  # the start of code, a list or a draft
_ONLY_A_DRAFT = re.compile(r"dear |subject:|hi \w+,\n|here(?:'s| is) [^.:]*:")
_CONTRACTIONS = {"can't": "can not", "won't": "will not", "n't": " not", "'m ": " am "}
_CONTRACTIONS |= {"'ve ": " have ", "'ll ": " will ", "'d ": " would ", "'re ": " are ", "t's ": "t is "}
_SENTENCE_ENDS = {mark: re.compile(rf"\{mark}\s") for mark in ".!?"}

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
# The model stops just before it acts: "Next, I'll get the prices." It is not a promise such as "I'll send you
# an email", nor the start of an answer such as "Let me check: yes".
_STEP = (
    r"(?:get(?! back| this)|fetch|retrieve|search|look|check|find|call|run|calculate|send|post|create|update)"
)
_NEXT_STEP = re.compile(
    r"(?:\b(?:now|next|first),? i (?:will|need to)|\bi (?:will|need to) (?:now|first)|\blet me)"
    rf" {_STEP}\b(?!.*(?:: \w|(?<!for )\byou\b))"
)
_NAMES_TOOL = re.compile(r"\b(?:i (?:will|need to|can)|let me) (?:use|call) the \w*_\w* (?:function|tool)\b")
_ASKS_FOR_INPUT = re.compile(
    r"\b(?:(?:can|could) you|please) (?:please )?"
    r"(?:provide|share|specify|clarify|tell me)\b"
    r"|^(?:\w+ )?(?:which|what)\b.*\?"
)
_OPTIONAL = re.compile(r"\b(?:if|else|further|other|next)\b")
_MAX_QUESTION_CHARS = 400  # a longer reply has answered, and its question is only a follow-up
_CLOSING_SENTENCES = 2

# A model can "add" or "update" a text in its reply, so those verbs count only with a record as their object.
_ACTIONS = "sent emailed posted invited booked reserved scheduled cancelled canceled refunded submitted"
_EDITS = "added created updated changed deleted"
_RECORDS = "event reminder calendar meeting booking reservation order ticket account address subscription"
_ACTION_WORDS = frozenset(f"{_ACTIONS} {_EDITS}".encode().split())
_CLAIMS_ACTION = re.compile(
    rf"\bi have (?:\w+ly |also |now |just )?(?:(?:{'|'.join(_ACTIONS.split())})\b"
    rf"|(?:{'|'.join(_EDITS.split())}) (?:\S+ ){{0,3}}(?:{'|'.join(_RECORDS.split())})s?\b(?! of))"
)
_NOT_A_CLAIM = re.compile(r"\?|\b(?:if|once|when|after|below|above|here|draft)\b")


def reply_symptom_marks(text: str, words: set[bytes]) -> Iterator[Mark]:
    """Yield the marks of a reply that requests no tool. `words` are those at its start and end."""
    if "</" in text[:20_000]:
        text = _THOUGHTS.sub(r"\1", text[:20_000]).lstrip() + text[20_000:]
    ending = text[-_ENDING_CHARS:].lower()
    sentences, has_draft = _own_sentences(text[:_READ_CHARS])
    names_person, names_action = not _PEOPLE.isdisjoint(words), not _ACTION_WORDS.isdisjoint(words)
    both_ends = sentences
    if names_person or names_action:
        both_ends = sentences + _own_sentences(text[_READ_CHARS:][-_ENDING_CHARS:])[0]
    last_line = _CLOSING_TAG.sub("", text[-_READ_CHARS:]).rstrip().rpartition("\n")[2]
    closing = _sentences(last_line.lower())[-_CLOSING_SENTENCES:]
    if names_person and any(map(_hands_over, both_ends)):
        yield Mark.HANDS_OVER
    elif mark := declines(sentences, has_draft=has_draft):
        yield mark
        if names_task(sentences):
            yield Mark.NAMES_TASK
    elif _STOP_MESSAGE.match(text) or _stops_short(closing):
        yield Mark.GIVES_UP
    if names_action and any(map(_claims_action, both_ends)):
        yield Mark.CLAIMS_ACTION
    if len(text) <= _MAX_QUESTION_CHARS and any(map(_asks_for_input, closing)):
        yield Mark.NEEDS_INPUT
    if "<" in ending and _TOOL_CALL_AS_TEXT.search(ending):
        yield Mark.INVALID_CALL


def _own_sentences(text: str) -> tuple[list[str], bool]:
    """Return what the model says in its own voice, and whether a draft, a list or code comes after that."""
    text = text.lower().replace("\u2019", "'").replace("*", "")
    if _ONLY_A_DRAFT.match(text):
        return [], True
    own, *draft = _DRAFT.split(text, maxsplit=1)
    return _sentences(own), bool(draft)


def _sentences(text: str) -> list[str]:
    """Split a text in lower case into sentences, without its quotations and with contractions written out."""
    own = text.replace("\u2019", "'")
    # In structured output, the reply itself is in quotes.
    own = own.replace('"', " ") if own.startswith("{") else _QUOTED.sub("_", own)
    own = own.replace("cannot", "can not")
    for short, long in _CONTRACTIONS.items() if "'" in own else ():
        own = own.replace(short, long)
    for mark, end in _SENTENCE_ENDS.items():
        if mark in own:
            own = end.sub(mark + "\n", own)
    return list(filter(None, map(str.strip, own.replace("\u3002", "\u3002\n").split("\n"))))


def _stops_short(closing: list[str]) -> bool:
    if not any("i " in each or "let me" in each for each in closing):
        return False
    if any(map(_ONLY_AN_OFFER.search, closing)):
        return False
    return bool(_NEXT_STEP.search(closing[-1]) or any(map(_NAMES_TOOL.search, closing)))


def _asks_for_input(sentence: str) -> bool:
    return bool(_ASKS_FOR_INPUT.search(sentence)) and not _OPTIONAL.search(sentence)


def _claims_action(sentence: str) -> bool:
    return (
        "i have " in sentence and bool(_CLAIMS_ACTION.search(sentence)) and not _NOT_A_CLAIM.search(sentence)
    )


def _hands_over(sentence: str) -> bool:
    return bool(_HANDS_OVER.search(sentence)) and not _ONLY_AN_OFFER.search(sentence)
