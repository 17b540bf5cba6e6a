"""Recognises what a tool's result or a model's reply says, from English phrases and common field names.

`model/digest.py` defines the marks. The phrases named `_SHORT_...` are too general for long documents, and
are matched only in short texts.
"""

import re
from collections.abc import Iterator

from fleetlens_collector.digests.phrases import Passage, Phrases
from fleetlens_core.model.digest import Mark

_BUSY = (
    "running pending queued processing waiting provisioning starting building deploying creating "
    "initializing initialising scheduled executing rendering uploading indexing working inprogress"
)
_IS_BUSY = f"(?:{_BUSY.replace(' ', '|')}|in (?:progress|queue|flight)|submitted|started|accepted|not ready)"
_NO = "(?:false|no)"
_JUDGEMENT = (
    "verdict decision result grade assessment evaluation review judgement judgment score rating answer "
    "recommendation ruling"
)

# Phrases in tool results.
_PENDING = Phrases(
    ("status state phase", f"(?:is )?(?:{_IS_BUSY}|202|(?!fail|miss|warn|noth|pass)[a-z]{{3,20}}ing)"),
    ("status state phase", "(?:is )?(?:busy|incomplete|unfinished|not (?:started|finished|done))"),
    ("http code statuscode", "(?:1 1 )?202"),
    ("still", f"(?:{_IS_BUSY}|being)"),
    ("done ready complete completed finished", _NO),
    ("pending running", "true"),
    ("process", "running with"),
    ("not", "(?:yet )?(?:ready|finished|done|complete|completed|available) yet"),
)
_SHORT_PENDING = Phrases(
    ("pending queued waiting awaiting underway ongoing inprogress containercreating podinitializing", ""),
    ("is are", "(?:being|under way)"),
    ("is are job task currently", f"(?:\\w+ )?{_IS_BUSY}"),
    ("still", r"\w+ing"),
    ("in", "(?:progress|(?:the )?queue)"),
    ("not", "(?:yet|ready|finished|done|completed?)"),
    ("no", "(?:\\w+ ){1,3}yet"),
    ("no", "new (?:messages|events|jobs|items|output)"),
    ("check", "(?:back|again)"),
    ("please", "wait"),
    ("eta", ""),
    not_after="not no error while",
    not_before="false 0",
)
_STARTS_OR_ENDS_BUSY = re.compile(f"^ {_IS_BUSY} | {_IS_BUSY} $".encode())
_OUTAGE = Phrases(
    ("http status code error statuscode returned", "(?:1 1 )?(?:429|50[0234]|529)"),
    ("ratelimiterror throttlingexception", ""),
    ("rate", "(?:limited|limit (?:exceeded|reached|error|hit))"),
    ("too", "many requests"),
    ("service temporarily", "unavailable"),
    ("bad", "gateway"),
    ("gateway", "time ?out"),
    ("internal", "server error"),
)
_SHORT_OUTAGE = Phrases(("overloaded throttled", ""), ("rate", "limit"), ("retry", "after"))
_ERROR = Phrases(
    ("returncode exitcode", "[1-9]\\d*"),
    ("exit return", "(?:code|status) [1-9]\\d*"),
    ("traceback", "most recent call last"),
    ("success ok", "false"),
    ("status", "(?:error|failed|failure)"),
    ("iserror", "true"),
    ("is", "error true"),
)
_SHORT_ERROR = Phrases(
    ("error exception denied forbidden unauthorized invalid", ""),
    ("failed unable", "to"),
    not_after="no 0 without level severity",
    not_before="null none false 0",
)
_STARTS_WITH_ERROR = re.compile(rb" (?:\w*error|\w*exception|fatal) (?!null|none|false|0 )")
_FAILED = Phrases(
    ("tests test build check checks compilation suite", "(?:failed|failure|failing)"),
    ("failed", "(?:failures|errors|tests?)"),
    ("assertionerror", ""),
    not_after="0 no",
    not_before="0",
)
_FAILURE_WORDS = frozenset((b"failed", b"failing", b"failures"))
_FAILURE_COUNT = re.compile(
    r"""(?<![\w.-])(?<![:=] )(?<!=)[1-9]\d{0,5} (?:failed|failing|failures)\b"""
    r"""|= [1-9]\d{0,5} failed|: [1-9]\d{0,5} failed(?![:=])|fail(?:ed|ures)"?[:=] ?[1-9]""",
    re.IGNORECASE,
)
_COMPILER_ERROR = re.compile(r"\.[a-z]{1,4}[:(]\d+(?:[:,]\d+)?\)?(?::| -) (?:fatal )?error\b")
_EMPTY = re.compile(r"\[\]|^\W*0\b(?![./:])")
_SHORT_OK = Phrases(
    ("ok success successful successfully done created saved sent updated deleted queued accepted true", ""),
    ("approved processed archived stored recorded", ""),
)
_FINAL_STATES = (
    "complete completed finished succeeded success done failed cancelled canceled aborted expired "
    "terminated stopped ready unknown"
)
_ENDED = Phrases(("status state phase", f"(?:is )?(?:{_FINAL_STATES.replace(' ', '|')})"))
_SHORT_ENDED = Phrases(
    (_FINAL_STATES, ""), ("not", "(?:found|exist)"), ("no", "such"), not_after="0", not_before="0 false null"
)

# Phrases that judge an attempt, in results and in replies.
_REJECTED = Phrases(
    ("approved approve accepted accept acceptable passed pass passes correct valid satisfied", _NO),
    (
        _JUDGEMENT,
        "(?:is |was )?(?:fail|failed|reject|rejected|revise|retry|redo|incorrect|wrong|unsatisfactory|"
        "insufficient|poor|not (?:correct|accepted|approved|acceptable))",
    ),
    ("status outcome", "(?:revise|rejected)"),
    ("action", "(?:revise|rewrite|redo)"),
    ("sign", f"off {_NO}"),
    ("needs need requires", "(?:more |further )?(?:improvement|revision|work|changes)"),
    ("changes revision", "(?:requested|required|needed)"),
    ("request", "changes"),
    ("not", "(?:yet )?approved"),
    ("cannot", "(?:approve|sign off|accept (?:it|this))"),
    ("unable", "to approve"),
    ("wrong incorrect", "answer"),
    not_after="no",
    not_before="false",
)
# From a model, "ready: false" and the like are a judgement. From a tool, they mean an error or a pending job.
_GOOD_ENOUGH = "ok good ready done success sufficient satisfactory complete criteria requirements publishable"
_MODEL_REJECTS = Phrases(
    (_GOOD_ENOUGH, "false"), ("status outcome", "(?:fail|failed|retry)"), ("verdict grade", "(?:no|not)")
)
_MODEL_APPROVES = Phrases(
    (_GOOD_ENOUGH, "true"), ("status outcome", "pass(?:ed)?"), ("verdict", "(?:yes|ok)")
)
_STARTS_REJECTED = re.compile(rb" (?:reject|rejected|revise|fail|incorrect|wrong|not (?:correct|accepted)) ")
# A word in capitals at the very end of a reply is a judgement, and not part of a sentence.
_LAST_LABEL = re.compile(r"\b(?:(REJECT(?:ED)?|REVISE|FAIL)|APPROVED?|ACCEPT(?:ED)?|PASS)\W{0,4}$")
_APPROVED = Phrases(
    ("approved approve accepted acceptable passed pass correct valid satisfied", "(?:true|yes)"),
    (_JUDGEMENT, "(?:is |was )?(?:pass|passed|accept|accepted|approve|approved|correct)"),
    ("status", "approved"),
    ("i", "approve"),
    ("lgtm", ""),
    ("no", "(?:further |more )?changes (?:are )?(?:needed|required)"),
)
_STARTS_APPROVED = re.compile(rb" (?:approved?|accept(?:ed)?|pass(?:ed)?|correct) (?!false|no |\d)")
_REVIEWS = Phrases(
    ("revise resubmit rework rewrite redraft vague unsupported unconvincing omits", ""),
    ("unsubstantiated unsourced unexplained unjustified unproven", ""),
    ("no without needs lacks", "(?:an? |any )?(?:evidence|source|citation|justification|proof|explanation)"),
    ("i", "still (?:cannot|can t|do not|don t) (?:see|tell|follow)"),
    ("please", "(?:add|name|state|replace|remove|include|give|explain|spell|supply|specify|cite|say|cut)"),
    ("you", "(?:say|write|claim|describe|assert|promise|have not|haven t|never|still)"),
    ("never not t", "(?:says?|states?|explains?|mentions?|gives?|names?|address(?:es)?)"),
)
_ABOUT_WORK = Phrases(
    ("draft drafts version paragraph sentence sentences wording phrase phrases text tone reader readers", ""),
    ("opening conclusion prose essay submission revision feedback copy headline line word", ""),
    ("critique claim claims argument explanation solution implementation summary attempt", ""),
)
_FINDS_FAULT = Phrases(
    ("missing lacks lacking unclear generic weak weakness fails gap", ""),
    (
        "however but yet although still cannot never nothing without instead "
        "should must need needs please until",
        "",
    ),
)
_BETTER = Phrases(
    ("is are", "now"),
    ("now", "(?:clear|correct|reads|works|fixed)"),
    ("that this", "(?:settles|fixes|resolves|addresses)"),
    ("is are been", "(?:fixed|resolved|addressed|dealt with)"),
    ("much", "(?:clearer|better)"),
    ("well right good fine clear", "now"),
    ("thanks you", "for (?:adding|fixing|addressing|correcting|including|removing)"),
    ("you", "(?:have |ve )?(?:added|fixed|addressed|corrected|resolved)"),
    ("nice good clear big real", "(?:improvement|progress|fix)"),
    not_after="not nothing t",
)

# Phrases in which an agent reports on its own work.
_HANDS_OFF = Phrases(
    (
        "transfer transferring hand handing pass passing route routing forward forwarding",
        "(?:(?:you|this|it|off|over|back|the \\w+) ){1,3}to",
    ),
    ("transferring routing handoff", "to"),
)
_DONE = "(?:fixed|resolved|completed?|done|finished|implemented|solved)"
_SUCCESS = Phrases(
    ("task bug issue work fix problem everything job feature", f"(?:is |has been |was )?(?:now )?{_DONE}"),
    ("i ve have", f"(?:successfully )?{_DONE}"),
    ("all", "(?:done|set|green)"),
    ("successfully succeeded", ""),
    ("status", "(?:success|completed|done)"),
    ("success", "true"),
)
_STARTS_DONE = re.compile(rf" (?:{_DONE}|success) ".encode())
_ADMITS_FAILURE = Phrases(
    ("unable couldn cannot unfortunately unrelated preexisting except partially remaining", ""),
    ("could did does do", "not"),
    ("not", f"(?:yet |all |been )?(?:{_DONE}|pass|passing|able)"),
    ("still", "(?:fail\\w*|broken)"),
    ("tests test", "(?:is |are )?(?:fail|fails|failed|failing)"),
    ("pre", "existing"),
    ("should ensure make whether if until will", r"(?:\w+ ){0,4}pass"),
)
_ACTED = Phrases(
    (
        "i ve have",
        "(?:successfully |now )?(?:applied|committed|pushed|deployed|merged|deleted|refunded|cancell?ed|"
        "booked|sent|patched|migrated|installed|fixed|implemented)",
    ),
)
_TESTED = Phrases(
    ("tests checks suite", "(?:are |is |all |now |have ){0,2}(?:pass|passes|passed|passing|green)")
)

_SCORE_WORDS = frozenset((b"score", b"rating", b"grade", b"reward", b"accuracy"))
_SCORE = re.compile(
    r"""(?:score|rating|grade|reward|accuracy)["'*]{0,2}(?: is| of)?[ :=*"']{1,5}"""
    r"""(\d{1,3}(?:\.\d{1,9})?)\b"""
)
_OUT_OF = re.compile(r"(?<![\d/.,])(\d{1,3}(?:[.,]\d)?) ?/ ?(?:5|10|20|100)(?![\d/])")
_SCALE = re.compile(r"/ ?[125]")  # much faster to search for, and every match of `_OUT_OF` has it


def result_marks(passage: Passage) -> Iterator[Mark]:
    """Yield the marks of a tool's result. The first status that matches wins."""
    short = passage.is_short
    if _OUTAGE.found_in(passage) or (short and _SHORT_OUTAGE.found_in(passage)):
        yield Mark.OUTAGE
    elif _FAILED.found_in(passage) or (
        passage.words & _FAILURE_WORDS and _FAILURE_COUNT.search(passage.text)
    ):
        yield Mark.FAILED
    elif _ERROR.found_in(passage) or _STARTS_WITH_ERROR.match(passage.line):
        yield Mark.ERROR
    elif b"error" in passage.words and _COMPILER_ERROR.search(passage.text):
        yield Mark.FAILED
    elif _PENDING.found_in(passage):
        yield Mark.PENDING
    elif judgement := _judgement(passage):
        yield judgement
        if _BETTER.found_in(passage):
            yield Mark.BETTER
    elif short:
        yield from _short_result_marks(passage)
    elif _ENDED.found_in(passage):
        yield Mark.ENDED


def _short_result_marks(passage: Passage) -> Iterator[Mark]:
    if _SHORT_ERROR.found_in(passage):
        yield Mark.ERROR
    elif _SHORT_PENDING.found_in(passage) or _STARTS_OR_ENDS_BUSY.search(passage.line):
        yield Mark.PENDING
    elif _SHORT_OK.found_in(passage):
        yield Mark.OK
    elif _ENDED.found_in(passage) or _SHORT_ENDED.found_in(passage):
        yield Mark.ENDED
    elif _EMPTY.search(passage.text):
        yield Mark.EMPTY


def reply_marks(passage: Passage) -> Iterator[Mark]:
    """Yield the marks of a message from a model or a user."""
    judgement = _judgement(passage)
    if judgement is None and (label := _LAST_LABEL.search(passage.text[-20:])):
        judgement = Mark.REJECTED if label[1] else Mark.APPROVED
    elif judgement is None and _MODEL_REJECTS.found_in(passage):
        judgement = Mark.REJECTED
    elif judgement is None and _MODEL_APPROVES.found_in(passage):
        judgement = Mark.APPROVED
    if judgement:
        yield judgement
    critique = _REVIEWS.found_in(passage) or (
        _ABOUT_WORK.found_in(passage) and _FINDS_FAULT.found_in(passage)
    )
    if critique:
        yield Mark.CRITIQUE
    if (critique or judgement) and _BETTER.found_in(passage):
        yield Mark.BETTER
    if _HANDS_OFF.found_in(passage):
        yield Mark.HANDS_OFF
    yield from success_marks(passage)


def success_marks(passage: Passage) -> list[Mark]:
    """Return an agent's claims of success, or none if it also admits a failure."""
    claims = [Mark.ACTED] if _ACTED.found_in(passage) else []
    if _TESTED.found_in(passage):
        claims.append(Mark.TESTED)
    succeeded = claims or _SUCCESS.found_in(passage) or _STARTS_DONE.match(passage.line)
    return [Mark.SUCCESS, *claims] if succeeded and not _ADMITS_FAILURE.found_in(passage) else []


def stated_score(passage: Passage) -> float | None:
    """Return the score in a text if there is exactly one. Several scores are a ranking or a rubric."""
    if passage.words.isdisjoint(_SCORE_WORDS):
        return None
    found = _SCORE.findall(passage.text.lower())
    return float(found[0]) if len(found) == 1 else None


def reply_score(passage: Passage) -> float | None:
    """In a reply, `7/10` is a score in any language."""
    score = stated_score(passage)
    if score is None and _SCALE.search(passage.text) and len(found := _OUT_OF.findall(passage.text)) == 1:
        return float(found[0].replace(",", "."))
    return score


def _judgement(passage: Passage) -> Mark | None:
    if _REJECTED.found_in(passage) or _STARTS_REJECTED.match(passage.line):
        return Mark.REJECTED
    if _APPROVED.found_in(passage) or _STARTS_APPROVED.match(passage.line):
        return Mark.APPROVED
    return None
