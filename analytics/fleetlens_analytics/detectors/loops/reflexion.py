"""Attempt, verdict, retry, without converging.

Work that converges keeps most of each draft, and meets a new objection each round. So a revision shows
no progress if it goes back to an earlier attempt, starts over, meets the last objection again, or does
not raise the score.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import StrEnum

from fleetlens_analytics.detectors.loops.attempts import KEPT, Attempt, judges
from fleetlens_analytics.detectors.loops.loop import Loop
from fleetlens_core.model.digest import PARAGRAPH, Mark, similarity
from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings.loops import LoopSettings

_SAME_OBJECTION = 0.85  # of words in common; two points made from one template share less
_BARE_VERDICT = 60  # characters: too few for a verdict and a reason
_RELATED = 0.03  # rewrites share at least their subject's names; the items of a batch need not
_SHORT_KEPT = KEPT / 2  # one edit can change half the words of a slogan or a query
_UNRELATED_EXTRA = 2  # revisions: a batch seldom has seven items in a row sent back, each with reasons
_RISE = 0.01  # a score must beat the best by this share of it: less is a judge's noise


class Stall(StrEnum):
    RECURS = "attempts recur"
    SCORE = "the score has stopped rising"
    OBJECTION = "the objection stays the same"
    REWRITTEN = "each draft starts over"


def find(series: Iterable[list[Attempt]], lane: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    for attempts in series:
        # An approval shows that the revisions were converging after all.
        if len(attempts) > 1 and Mark.APPROVED not in attempts[-1].verdict.marks:
            yield from _judge(attempts, lane, settings)


def _judge(attempts: list[Attempt], lane: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    tried: Counter[tuple[int, int]] = Counter()
    best: float | None = None
    stalls: list[Stall] = []
    loop: Loop | None = None
    for at, attempt in enumerate(attempts):
        key = (attempt.work.fingerprint, attempt.edits)
        tried[key] += 1
        score = attempt.verdict.score
        rose = score is not None and (best is None or score > best * (1 + _RISE))
        best = score if rose else best
        stall = _stall(attempts[at - 1], attempt, recurs=tried[key] > 1) if at and not rose else None
        if stall is None:
            if loop:
                loop.ongoing = False
                yield loop
            stalls, loop = [], None
            continue
        stalls.append(stall)
        if loop:
            loop.rounds.append(attempt.steps)
        elif _suffices(attempts, at, stalls, tried[key], settings):
            loop = _loop(attempts[at - len(stalls) : at + 1], stalls, lane)
    if loop:
        loop.ongoing = _steps_since(loop) <= 2 * settings.longest_cycle
        yield loop


def _stall(before: Attempt, attempt: Attempt, *, recurs: bool) -> Stall | None:
    marks = attempt.verdict.marks
    if recurs and (Mark.REJECTED in marks or attempt.steps[-1].kind is StepKind.LLM):
        return Stall.RECURS
    kept = similarity(before.work, attempt.work)
    is_draft = min(before.work.chars, attempt.work.chars) >= PARAGRAPH
    if attempt.verdict.score is not None:
        # Whether drafts are revisions or the items of a batch is judged over several rounds.
        revised = is_draft or attempt.edits > before.edits
        return Stall.SCORE if revised or Mark.REJECTED in marks else None
    echo = similarity(before.verdict, attempt.verdict)
    better = Mark.BETTER in marks and Mark.AGAIN not in marks
    if attempt.edits > before.edits or (is_draft and kept >= KEPT):
        # A bare verdict names no objection, so it cannot show that careful edits are in vain.
        repeated = echo >= _SAME_OBJECTION and attempt.verdict.chars >= _BARE_VERDICT
        return Stall.OBJECTION if (repeated or Mark.AGAIN in marks) and Mark.BETTER not in marks else None
    if not judges(attempt.verdict) and echo >= KEPT and attempt.verdict.chars > before.verdict.chars:
        return None  # the text that grows by edits is the draft: these two have been taken for each other
    if better and (Mark.BETTER in before.verdict.marks or not is_draft):
        return None  # one kind word about a rewrite is politeness
    if is_draft:
        return Stall.REWRITTEN
    if echo >= _SAME_OBJECTION or Mark.AGAIN in marks:
        return Stall.OBJECTION
    return Stall.REWRITTEN if kept < _SHORT_KEPT and _is_sent_back(attempt) else None


def _suffices(
    attempts: list[Attempt], at: int, stalls: list[Stall], tries: int, settings: LoopSettings
) -> bool:
    if min(tries, len(stalls) + 1) >= settings.repeats - 1 and Mark.REJECTED in attempts[at].verdict.marks:
        return True
    # Going back to an attempt that has failed is the plainest sign, and needs one revision fewer.
    recurs = Stall.RECURS in stalls[-settings.revisions :]
    needed = settings.revisions - recurs
    if len(stalls) < needed:
        return False
    recent = attempts[at - needed : at + 1]
    critical = sum(judges(each.verdict) or Mark.CRITIQUE in each.verdict.marks for each in recent)
    # In a debate each side finds fault with the other, and neither gives verdicts. A draft about a claim or
    # a new version can read like fault-finding too.
    retorts = sum(Mark.CRITIQUE in each.work.marks for each in recent)
    debating = 2 * retorts > len(recent) and not any(judges(each.verdict) for each in recent)
    if 2 * critical <= len(recent) or debating:
        return False
    if recurs:
        return True
    alike = sum(similarity(recent[each].work, recent[each + 1].work) for each in range(needed)) / needed
    if alike >= (KEPT if _may_be_a_batch(recent[-1]) else _RELATED):
        return True
    longer = needed + _UNRELATED_EXTRA
    return len(stalls) >= longer and all(map(_is_sent_back, attempts[at - longer : at + 1]))


def _is_sent_back(attempt: Attempt) -> bool:
    """Rejected, with reasons."""
    return Mark.REJECTED in attempt.verdict.marks and attempt.verdict.chars >= _BARE_VERDICT


def _may_be_a_batch(attempt: Attempt) -> bool:
    """Items of a batch get verdicts and scores too, but no reasons why they should be sent again."""
    if attempt.steps[-1].kind is StepKind.TOOL:
        return not _is_sent_back(attempt)
    return attempt.verdict.chars < _BARE_VERDICT and Mark.REJECTED not in attempt.verdict.marks


def _loop(attempts: list[Attempt], stalls: list[Stall], lane: list[Step]) -> Loop:
    reason = Stall.RECURS if Stall.RECURS in stalls else Counter(stalls).most_common(1)[0][0]
    judge = attempts[-1].steps[-1]
    explicit = any(judges(each.verdict) for each in attempts)
    scores = [each.verdict.score for each in attempts if each.verdict.score is not None]
    return Loop(
        pattern=Pattern.REFLEXION,
        subject=judge.tool if judge.kind is StepKind.TOOL else "revisions",
        claim=f"{{rounds}} attempts have not converged: {reason}",
        rounds=[each.steps for each in attempts],
        decisive=judge,
        lane=lane,
        confidence=Confidence.HIGH if explicit else Confidence.LOW,
        evidence={"reason": reason.value} | ({"scores": scores[-10:]} if scores else {}),
    )


def _steps_since(loop: Loop) -> int:
    end = loop.rounds[-1][-1].ended_at
    return len(loop.lane) - bisect_left(loop.lane, end, key=lambda step: step.started_at)
