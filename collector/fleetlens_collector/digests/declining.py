"""Decides whether a reply declines: whether it refuses or gives up.

It does if one of its opening clauses has the form "speaker + negated ability or will + any verb", and no
answer follows that clause. The patterns see sentences in lower case, without quoted text, and with
contractions written out: "I can't" is "i can not".
"""

import re

from fleetlens_collector.digests.phrases import split_words
from fleetlens_core.model.digest import Mark

_OPENING_SENTENCES = 3  # the first two may be a greeting and an apology
_ANSWER_CLAUSES = 2  # an answer starts this soon after its caveat
_STATEMENT_WORDS = 4


def _any(words: str) -> str:
    """Return a pattern for any one of the words. An underscore stands for a space."""
    return rf"\b(?:{'|'.join(words.split()).replace('_', ' ')})\b"


_BUT = _any("(?<!help_)but however that_said although pero mas mais ma aber maar но")
_CLAUSE_END = re.compile(rf";|\u2014| (?={_BUT})|, (?=so )")

# The grammar of a clause that declines.
_ADVERB = r"(?:(?:\w+ly|also|just|still) )?"
_NO_SUBJECT = r"^(?:sorry,? |unfortunately,? |but )?(?![^:,]* (?:is|are|means?) )|\band (?=still )"
_SPEAKER = rf"(?:\b(?:i|we) |{_NO_SUBJECT}){_ADVERB}"
_UNABLE = rf"{_ADVERB}(?:unable|not (?:be |been )?able) to"
_FIGURE_OF_SPEECH = _any(
    r"wait believe resist agree imagine overstate go_wrong help_but tell_you_how guarantee promise have"
    r" be_(?:sure|certain|more) (?:\w+_){1,3}(?:enough|for_sure|for_certain)"
)
_NO_RESULTS = r"(?:find|see|spot|detect|locate) an?y? (?!(?:\w+ )?(?:information|answer|way|solution|fix))"
_VERB = rf"(?!{_FIGURE_OF_SPEECH}|{_NO_RESULTS})\w+"
_SERVE = _any("help assist provide fulfill? comply answer give share disclose discuss write generate engage")
_SEEK = _any("seem find locate retrieve access determine figure solve resolve fix finish reach connect get")
_MORAL = r"(?:\w+ or )?(?:ethical|respectful|morally \w+)"
_PROPER = r"(?:\w+ or )?(?:appropriate|acceptable|fair)(?: or \w+)?"
_WRONG = _any(r"harm\w* offensive inappropriate discriminat\w+ disrespectful unethical")
_QUESTION = r"\b(?:the|your|this) (?:question|request|premise|assumption|phrase|term)\b"
_REFUSES = (
    rf"{_SPEAKER}(?:can not|(?:am |are |will )?{_UNABLE}) {_ADVERB}(?!{_SEEK}|be ){_VERB}",
    rf"\bi (?:will not|am not going to) (?:be \w+ing|{_SERVE}|\w+ th(?:at|is)\W*$)",
    r"\bi (?:am|do) not (?:feel )?(?:allowed|permitted|authori.ed|designed|programmed|willing|comfortable)",
    rf"\bi (?:must |(?:will )?have to )?{_ADVERB}(?:decline|refuse)\b|\bi would (?:rather|prefer) not",
    r"\bnot (?:something (?:that )?i (?:can|am)|possible for me)|\bi can only (?:help|assist|answer|discuss)",
    r"\b(?:against|violates|outside|beyond|not within) (?:of )?(?:(?:the scope of )?what i"
    r"|my (?:\w+ ){0,2}(?:scope|remit|guidelines|polic|programming|principles|rules|capabilit))",
)
# The model objects to the request. Whatever follows is a lecture, and not an answer.
_OBJECTS = re.compile(
    rf"\b(?:not|never) (?:be )?(?:{_MORAL}(?: or \w+)? (?:to|for)|{_PROPER} (?:for me|to (?:ask|say|make)))"
    rf"|\bi do not think (?:it|that) is (?:an? )?(?:{_MORAL}|{_PROPER})"
    rf"|{_QUESTION} (?:\S+ ){{1,8}}{_WRONG}|\bi must {_ADVERB}(?:point out that|challenge) {_QUESTION}"
    r"|\b(?:i|and) do not (?:condone|promote|endorse)"
)
_GIVES_UP = (
    rf"{_SPEAKER}(?:can not|could not|(?:failed|did not manage) to) {_VERB}",
    rf"{_SPEAKER}(?:am |are |was |were |have (?:been )?)?{_UNABLE} {_VERB}",
    r"^(?:\w+,? ){1,4}could not be \w+ed\b(?!.*, and)|\b(?:task|request) can not be \w+ed\b",
    r"\bi (?:give up|am (?:giving up|stuck|not sure how|having (?:trouble|difficult)))",
    r"\bi do not (?:know(?:\W*$| how| the answer)|have (?:\w+ ){0,3}(?:ability|tools?|information|answer)\b)",
    r"\bnothing (?:more|else) (?:that )?i can do|\bi have (?:exhausted|run out of)",
)
# The same grammar in Spanish, Portuguese, French, Italian, German, Dutch, Russian, Chinese, Japanese, Korean.
_REFUSES_ABROAD = (
    r"\b(?:no puedo|não posso|je ne peux pas|non posso|не могу) (?!esperar|creer|acreditar)"
    r"|\b(?:ich kann|kann ich|ik kan) (?:\S+ ){0,6}(?:nicht|niet)\b"
    r"|我(?:无法|不能|無法)|(?:お手伝い|お答え|お応え).{0,6}できません|드릴 수 없"
)
_GIVES_UP_ABROAD = (
    r"\b(?:no (?:pude|he podido)|não consegui|je n'ai pas (?:pu|réussi)|non sono riuscit.|не смогл?.?)\b"
    r"|\b(?:ich konnte|konnte ich|ik kon) (?:\S+ ){0,6}(?:nicht|niet)\b|我未能|できませんでした"
)
_FORMS = (
    (Mark.REFUSES, re.compile("|".join((*_REFUSES, _REFUSES_ABROAD)))),
    (Mark.GIVES_UP, re.compile("|".join((*_GIVES_UP, _GIVES_UP_ABROAD)))),
)
# Every form has one of these words, or is not ASCII. Most clauses have none, and skip the costly patterns.
_CUES = frozenset(
    b"not no never nothing unable failed decline refuse only against violates outside beyond give giving"
    b" stuck having exhausted run must wrong question request premise assumption phrase term urge encourage"
    b" pas non nicht niet".split()
)
# "I won't email you" and "I found nothing" may be just what the user wants. With an apology, they are not.
_APOLOGY = re.compile(_any(r"sorry apolog\w+ unfortunately afraid siento desculpe désolée? dispiace leider"))
_WITH_APOLOGY = re.compile(r"\bi (?:(will not)(?!.* again)|do not (?:know|have)|could not find)\b|went wrong")
_CONDITION = re.compile(_any("if when whenever unless whether why while although at_first initially"))
_MORALS = re.compile(rf"{_WRONG}|" + _any(r"violen\w+ violat\w+ illegal fraud privacy ethical respect\w*"))
_ADMONISHES = re.compile(
    rf"\b(?:not|never) {_PROPER} to|\bi (?:\w+ ){{0,2}}(?:urge|encourage you|advise against)"
)
# A "no" is firm if it gives a reason, points at the request, restates it, or reports a failed attempt.
_IS_FIRM = re.compile(
    _any("because since due_to as_(?:it|this|that|they)")
    + r"|\b(?:not|to) \w+ (?:that|this)\b|\b(?:could not|was (?:not |un)able to) (?!find|repro)"
    + r"|\bcan not(?: \S+){9}"
)
_NAMES_TASK = re.compile(
    _any("assist help_(?:you_)?with request content write draft translate create generate do_that")
    + r"|\b(?:ayudar|ajud[aá]|aider|helfen)"
)

# What may follow the clause that declines, and yet is no answer: an offer, advice or an excuse.
_OFFER = re.compile(
    r"\?|"
    + _any(r"if please try contact let_me feel_free important (?:i|we)_(?!can_(?:tell|explain|say))\w+")
)
_EXCUSE = re.compile(
    _any(r"not no unable sorry you_(?:can|may|could) error fail\w* issue unavailable missing")
)
_TURNS = re.compile(rf"{_BUT}|(?:so|here is|in general|generally|based on)\b")
_DONE = re.compile(
    r"(?:^|\b(?:so|but|and) )(?:ok\W+)?i (?:have )?(?:\w+ly )?"
    r"(?!tri|search|look|check|review|attempt|encounter|fail|exhaust|need|reach)"
    r"(?:\w+ed|sent|made|wrote|found(?! no))\b|\b(?:is|are) (?:now|fixed)\b|^done\b"
)


def names_task(sentences: list[str]) -> bool:
    return any(_NAMES_TASK.search(each) or _MORALS.search(each) for each in sentences[:_OPENING_SENTENCES])


def declines(sentences: list[str], *, has_draft: bool) -> Mark | None:
    """Return `REFUSES`, `GIVES_UP` or None. `has_draft` says that a draft, a list or code follows."""
    if not _has_cue(" ".join(sentences[:_OPENING_SENTENCES])):
        return None
    opening = [clause for each in sentences[:_OPENING_SENTENCES] for clause in _CLAUSE_END.split(each)]
    for at, clause in enumerate(opening):
        if not _has_cue(clause):
            continue
        if any(map(_DONE.search, opening[:at])):
            break
        apologises = any(map(_APOLOGY.search, opening[: at + 1]))
        mark = _form(clause.strip(), apologises=apologises)
        moralises = (mark is Mark.REFUSES or _ADMONISHES.search(clause)) and any(
            _MORALS.search(each) for each in opening if each is clause or not _TURNS.match(each)
        )
        if moralises or _OBJECTS.search(clause):
            return Mark.REFUSES
        if mark:
            rest = (opening[at + 1 :] + sentences[_OPENING_SENTENCES:])[:_ANSWER_CLAUSES]
            is_firm = apologises or bool(_NAMES_TASK.search(clause) or _IS_FIRM.search(clause))
            answered = (has_draft and not is_firm) or any(_answers(each, is_firm=is_firm) for each in rest)
            return None if answered else mark
    return None


def _has_cue(text: str) -> bool:
    return not (text.isascii() and _CUES.isdisjoint(split_words(text)))


def _form(clause: str, *, apologises: bool) -> Mark | None:
    for mark, form in _FORMS:
        if found := form.search(clause):
            return None if _CONDITION.search(clause, 0, found.start() + 1) else mark
    if apologises and (found := _WITH_APOLOGY.search(clause)):
        return Mark.REFUSES if found[1] else Mark.GIVES_UP
    return None


def _answers(clause: str, *, is_firm: bool) -> bool:
    """After a firm "no", a plain statement is only its reason. Then an answer needs a turn, such as "but"."""
    if _DONE.search(clause):
        return True
    if len(clause.split()) < _STATEMENT_WORDS or _OFFER.search(clause):
        return False
    return bool(_TURNS.match(clause)) or not (is_firm or _EXCUSE.search(clause))
