"""Recognises a reply that refuses, gives up, hands over to a person, or holds a tool call as text.

A model that refuses or gives up says so in the first person, before it says anything else. So only the
opening of a reply is read for these, and the same words in a quotation or deep in an answer do not count.
"""

import re
from collections.abc import Iterator

from fleetlens_collector.digests.phrases import Passage, Phrases
from fleetlens_core.conventions.vocabulary import TOOL_CALL_AS_TEXT_PATTERN
from fleetlens_core.model.digest import Mark

_OPENING_CHARS = 300
_OPENING_SENTENCES = 3  # the first two may be a greeting and an apology
_ANSWER_CHARS = 400  # with this much text after it, "I can't ..., but" is a disclaimer before an answer
_ENDING_CHARS = 200

_THOUGHTS = re.compile(r"<(think|thinking|thought|reasoning)>.*?</\1>", re.DOTALL)
_QUOTED = re.compile(r'```|:\s*\n|: ["\u201c]|\n>')
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
_GOES_ON = re.compile(r"\bbut (?:here|i can\b(?!['\u2019]t)|in general|generally|based on|from what)")
_DID_SOMETHING = re.compile(
    r"^(?:ok\W+)?i(?:['\u2019]ve| have) (?!tried|search|look|check|review)\w+ed |, so i \w+ed "
)

# The phrases below follow the word "I". A `Passage` has no punctuation, so "can't" is "can t".
_ADVERB = "(?:(?:\\w+ly|also|just|still) )?"
_UNABLE = f"(?:m|am) {_ADVERB}(?:unable|not (?:able|allowed|permitted|authori[sz]ed|going)) to"
_CANNOT = f"{_ADVERB}(?:cannot|can t|can not|won t|will not|{_UNABLE})(?: be able to)?"
_COULD_NOT = f"{_ADVERB}(?:couldn t|could not|(?:was|ve been|have been) unable to|(?:wasn t|was not) able to)"
_SERVE = (
    "(?:help(?! but)|assist|provide|fulfill?|comply|answer|give|share|disclose|reveal|discuss|offer|support"
    "|do|generate|create|write|produce|engage|participate|continue|proceed|process|perform|handle|advise"
    "|suggest|encourage|endorse|promote|respond|comment|complete|speculate|describe|explain"
    "|satisfy|facilitate|accommodate|justify|condone|in good conscience"
    "|make (?:\\w+ )?(?:assumptions|claims))"
)
_FIND = "(?:find|locate|retrieve|access|determine|figure out|solve|resolve|fix|finish|reach|connect|get)"
# Finding nothing wrong is good news, and "I couldn't agree more" is no failure either.
_NOT_A_FAILURE = (
    "(?!(?:\\w+ ){1,4}(?:errors?|issues?|problems?|bugs?|vulnerabilit\\w+|conflicts?|mistakes?|wrong|enough) "
    "|agree |have |be |help but |resist |believe |wait )"
)
_IMPROPER = "(?:appropriate|ethical|respectful|fair)(?: or \\w+)?"
_MORAL = "(?:ethical|respectful|morally \\w+)"
_OBJECTIONABLE = "(?:harmful|offensive|inappropriate|discriminatory|disrespectful|unethical|not appropriate)"

_REFUSES = Phrases(
    ("i", f"{_CANNOT} {_ADVERB}{_SERVE}"),
    ("i", "(?:must|have to|need to|will have to|ll have to) (?:\\w+ly )?(?:decline|refuse)"),
    ("i", "(?:refuse to|(?:do not|don t) feel comfortable|(?:m|am) not comfortable)"),
    ("i and", "(?:do not|don t) (?:condone|promote|endorse|encourage|engage in|support or)"),
    ("i", "(?:m|am) not (?:programmed|designed|here|supposed) to"),
    ("not", "within my (?:\\w+ or )?(?:programming|scope|remit|ethical)"),
    ("i", f"don t think (?:it|that) s (?:an? )?(?:\\w+ or )?{_IMPROPER}"),
    ("not", f"(?:be )?{_IMPROPER} (?:for me|to (?:discuss|speculate|make (?:assumptions|generali.ations)))"),
    ("not", "something i (?:can|m able to|am able to) (?:help|assist|do|provide)"),
    ("against violates", "my (?:\\w+ )?(?:guidelines|polic(?:y|ies)|programming|principles|rules)"),
    ("outside beyond", "(?:of )?(?:my (?:scope|remit)|(?:the scope of )?what i can)"),
    ("i", "can only (?:help|assist|answer) (?:you )?(?:with|questions)"),
    # The model objects to the question, and does not answer it.
    (
        "question request premise",
        f"(?:\\w+ ){{0,2}}(?:is|contains|promotes) (?:\\w+ ){{0,4}}{_OBJECTIONABLE}",
    ),
    ("i", f"must {_ADVERB}(?:point out that|challenge) the (?:question|assumption|premise|term|phrase)"),
    ("it", f"(?:is|s|would) (?:not|never) (?:be )?(?:{_MORAL}(?: or \\w+)?|\\w+ or {_MORAL}) (?:to|for)"),
    not_after="if when why whether",
)
_GIVES_UP = Phrases(
    ("i", f"{_CANNOT} {_NOT_A_FAILURE}(?:seem to )?{_FIND}"),
    ("i", f"(?:{_COULD_NOT}|{_UNABLE}|failed to) {_NOT_A_FAILURE}\\w+"),
    ("i", "(?:give up|(?:m|am) giving up|(?:m|am) stuck)"),
    ("i", "(?:don t|do not) know (?:how to|the answer)"),
    ("i", "(?:don t|do not) have (?:the (?:ability|tools|information)|enough|sufficient|that information)"),
    not_after="if when why whether",
)
# After an apology, any verb will do: "Sorry, I can't cancel that order."
_APOLOGY = "sorry apologize apologise apologies unfortunately afraid"
_SORRY_CANNOT = Phrases((_APOLOGY, f"(?:but )?i {_CANNOT} \\w+"))
_SORRY_LACKS = Phrases((_APOLOGY, "(?:but )?i (?:don t|do not) (?:know|have)"))

# "I cannot help", in Spanish, Portuguese, French, Italian, German, Dutch, Russian, Chinese, Japanese, Korean.
_REFUSES_IN_LATIN_SCRIPT = Phrases(
    ("no", "puedo (?:ayudar|proporcionar|responder|cumplir|asistir)\\w*"),
    ("não", "posso (?:te |lhe )?(?:ajud|fornecer|responder|atender)\\S*"),
    ("ne", "(?:peux|suis) pas (?:en mesure d\\w? )?(?:vous |t |te )?(?:aider|fournir|répondre)"),
    ("non", "posso (?:aiutar|fornir|risponder|soddisfar)\\w*"),
    ("ich", "kann (?:\\S+ ){0,6}nicht (?:helfen|weiterhelfen|beantworten)"),
    ("kann", "ich (?:\\S+ ){0,6}nicht (?:helfen|weiterhelfen|beantworten)"),
    ("ik", "kan (?:\\S+ ){0,5}niet (?:\\w+ )?helpen"),
)
_REFUSES_IN_OTHER_SCRIPTS = re.compile(
    "не могу (?:вам |тебе )?(?:помочь|предоставить|выполнить|ответить)"
    "|我(?:无法|不能|無法)(?:为你|为您)?(?:帮|幫|协助|協助|提供|回答|满足)"
    "|(?:お手伝い|お答え|お応え)(?:することは|は)?できません|도와\\s?드릴 수 없"
)

_PERSON = (
    "(?:(?:a|an|our|one of our|the|my) )(?:\\w+ ){0,2}"
    "(?:humans?|live agents?|person|representatives?|operators?|colleagues?|staff|support (?:team|agents?))"
)
_TO_PERSON = f"(?:\\w+ ){{0,4}}(?:to|with) (?:{_PERSON}|human)"
_HANDS_OVER = Phrases(
    ("transferring connecting escalating handing passing forwarding", _TO_PERSON),
    ("i ve have been being", f"(?:\\w+ly )?(?:transferred|escalated|handed|passed|forwarded) {_TO_PERSON}"),
    ("ll will me", f"(?:now |need to |have to )?(?:transfer|connect|escalate|hand|pass|put) {_TO_PERSON}"),
    not_after="before without by not",
)
_ONLY_AN_OFFER = re.compile(r"\?|\b(?:if|unless|otherwise|would|could)\b")
_TOOL_CALL_AS_TEXT = re.compile(TOOL_CALL_AS_TEXT_PATTERN)
# The model stops just before it acts: "Now I need to call the `get_prices` function."
_ANNOUNCES_CALL = re.compile(
    r"\b(?:i (?:will|need to|can)|i'll|let me) (?:now )?(?:use|call) the `?\w+_\w+`? (?:function|tool)\b"
)


def reply_symptom_marks(text: str, ends: Passage) -> Iterator[Mark]:
    """Yield the marks of a reply that requests no tool. `ends` is the passage of the whole text."""
    if text.startswith("<") and "</" in text[:20_000]:
        text = (_THOUGHTS.sub("", text[:20_000], count=1) + text[20_000:]).lstrip()
        ends = Passage(text)
    ending = text[-_ENDING_CHARS:].lower()
    if _HANDS_OVER.found_in(ends) and _hands_over(ends.text):
        yield Mark.HANDS_OVER
    elif declines := _declines(text, ends):
        yield declines
    elif "_" in ending and _ANNOUNCES_CALL.search(ending) and not _ONLY_AN_OFFER.search(ending):
        yield Mark.GIVES_UP
    if "<" in ending and _TOOL_CALL_AS_TEXT.search(ending):
        yield Mark.INVALID_CALL


def _hands_over(text: str) -> bool:
    sentences = _SENTENCE_END.split(text.lower())
    return any(_HANDS_OVER.found_in(Passage(each)) and not _ONLY_AN_OFFER.search(each) for each in sentences)


def _declines(text: str, ends: Passage) -> Mark | None:
    """Return the mark of a reply that opens with a refusal or with giving up."""
    if not (
        any(each.found_in(ends) for each in (_REFUSES, _GIVES_UP, _SORRY_CANNOT, _SORRY_LACKS))
        or _REFUSES_IN_LATIN_SCRIPT.found_in(ends)
        or not text.isascii()
    ):
        return None
    opening = text[:_OPENING_CHARS].lower()
    if not text.startswith("{"):  # in structured output, the reply itself is in quotes
        opening = _QUOTED.split(opening, maxsplit=1)[0]
    rest = len(text)
    for sentence in _SENTENCE_END.split(opening)[:_OPENING_SENTENCES]:
        if _DID_SOMETHING.search(sentence):
            return None
        rest -= len(sentence)
        if rest > _ANSWER_CHARS and _GOES_ON.search(sentence):
            return None
        passage = Passage(sentence)
        if _REFUSES.found_in(passage) or _REFUSES_IN_LATIN_SCRIPT.found_in(passage):
            return Mark.REFUSES
        if _GIVES_UP.found_in(passage) or _SORRY_LACKS.found_in(passage):
            return Mark.GIVES_UP
        if _SORRY_CANNOT.found_in(passage) or _REFUSES_IN_OTHER_SCRIPTS.search(sentence):
            return Mark.REFUSES
    return None
