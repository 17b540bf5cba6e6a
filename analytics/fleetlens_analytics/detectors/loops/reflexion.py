"""Decides which attempts are stalls: revisions that get no closer to an approval.

The reviews say whether there is progress, and the drafts do not: a stuck writer changes its draft too. A
rising score is progress, and so is a new task. An approval shows that the revisions were converging.

*Separate items* must not be mistaken for revisions. An agent that writes 20 product descriptions, and has
each one rejected, also alternates between work and review.
"""

from bisect import bisect_left
from collections.abc import Iterator

from fleetlens_analytics.detectors.loops.attempts import REVISED, Attempt, is_judgement
from fleetlens_analytics.detectors.loops.evidence import Evidence, Limits, Series, Stall
from fleetlens_analytics.detectors.loops.findings import Loop
from fleetlens_analytics.detectors.loops.lanes import content
from fleetlens_core.model.digest import PARAGRAPH, Digest, Mark, new_words, quotes, similarity, words
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings.analytics import LoopSettings

# These two are similarities: the words in both texts, divided by the words in either.
_SAME_OBJECTION = 0.8  # two different objections written from one template have less
_RELATED = 0.3  # two turns of a conversation on one subject have less
_NEW_IN_REWRITE = 0.6  # the largest share of new words; a text with more may be about something else
_MIN_OBJECTION_WORDS = 4  # a bare "Rejected" is the same every time, but states no objection
_MIN_SCORE_RISE = 0.01  # as a share of the best score so far; a smaller rise is the reviewer's noise
_DOUBT_IF_GIVEN_UP = 1.25  # times the doubt of a suspicion confirms a run that ends on a rejection
_REMEMBERED = 12  # attempts
_IF_PRAISED = 0.5  # the weight of a stall whose review says that an earlier objection has been met


def find_reflexion_loops(attempts: list[Attempt], lane: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    """`attempts` are those of one reviewer."""
    default = LoopSettings.model_fields["revisions"].default
    limits = Limits.scaled(settings.revisions, default)
    for task in _by_task(attempts):
        if len(task) < 3 or Mark.APPROVED in task[-1].review.marks:
            continue
        series, best = Series([task[0].steps], Evidence(limits)), task[0].review.score
        for at, attempt in enumerate(task[1:], 1):
            score = attempt.review.score
            rose = score is not None and (best is None or score > best * (1 + _MIN_SCORE_RISE))
            best = score if rose else best
            if stall := None if rose else _stall(attempt, task[max(0, at - _REMEMBERED) : at]):
                praised = Mark.BETTER in attempt.review.marks and stall is not Stall.ATTEMPT_RECURS
                is_proof = stall is Stall.ATTEMPT_RECURS or _is_retry(attempt, task[at - 1])
                series.add(attempt.steps, stall, _IF_PRAISED if praised else 1, is_proof=is_proof)
                continue
            if series.confirmed_by:
                yield _loop(
                    series, series.suspected_by or series.confirmed_by, task[:at], lane, ongoing=False
                )
            series = Series([attempt.steps], Evidence(limits))
        if series.suspected_by:
            end = bisect_left(lane, task[-1].steps[-1].ended_at, key=lambda step: step.started_at)
            ongoing = task[-1] is attempts[-1] and len(lane) - end <= 2 * settings.longest_cycle
            if ongoing or series.confirmed_by:
                yield _loop(series, series.suspected_by, task, lane, ongoing=ongoing)


def _by_task(attempts: list[Attempt]) -> Iterator[list[Attempt]]:
    task: list[Attempt] = []
    for at, attempt in enumerate(attempts):
        earlier = attempts[max(0, at - _REMEMBERED) : at]
        if task and (Mark.APPROVED in task[-1].review.marks or _is_new_task(attempt, earlier)):
            yield task
            task = []
        task.append(attempt)
    yield task


def _prompt(attempt: Attempt) -> Digest | None:
    return content(attempt.steps[0]).prompt or content(attempt.steps[0]).task


def _is_new_task(attempt: Attempt, earlier: list[Attempt]) -> bool:
    """A retry has a prompt that the writer has had before, or one that quotes its last work or the review."""
    prompt = _prompt(attempt)
    if prompt is None or _is_fed_back(attempt, earlier[-1]):
        return False
    return all(each is None or each.fingerprint != prompt.fingerprint for each in map(_prompt, earlier))


def _is_fed_back(attempt: Attempt, before: Attempt) -> bool:
    """Return True if the writer's prompt quotes the last review or draft, as the prompt before did not."""
    prompt, first = _prompt(attempt), _prompt(before)
    if prompt is None:
        return False
    # A draft often repeats much of its task, so another task from the same template can seem to quote it.
    own_words = new_words(before.work, first) if first else words(before.work)
    return quotes(prompt, before.review) or (
        quotes(prompt, before.work) and (not own_words or not own_words.isdisjoint(words(prompt)))
    )


def _is_retry(attempt: Attempt, before: Attempt) -> bool:
    """Return False if the reviews may be praise for one good piece of work after another."""
    prompt, first = _prompt(attempt), _prompt(before)
    if Mark.REJECTED in before.review.marks or (prompt and quotes(prompt, before.review)):
        return True
    has_new_material = bool(prompt and first and new_words(prompt, first) - words(before.work))
    is_revision = similarity(before.work, attempt.work) >= REVISED
    return before.review.score is None and is_revision and not has_new_material


def _stall(attempt: Attempt, earlier: list[Attempt]) -> Stall | None:
    """Return why this attempt shows no progress, or None if it may be new work."""
    before, review = earlier[-1], attempt.review
    rejected = Mark.REJECTED in review.marks
    by_model = attempt.steps[-1].kind is StepKind.LLM
    if attempt.work.fingerprint == review.fingerprint:
        return None  # one reply that comes twice is no draft and review
    if any(attempt.key == each.key for each in earlier):
        return Stall.ATTEMPT_RECURS if rejected or (by_model and not _is_remark(attempt.work)) else None
    alike = similarity(before.work, attempt.work)
    is_draft = min(before.work.chars, attempt.work.chars) >= PARAGRAPH
    revised = attempt.edits > before.edits or (is_draft and alike >= REVISED and not attempt.given)
    criticised = is_judgement(review) or (
        Mark.CRITIQUE in review.marks and Mark.CRITIQUE not in attempt.work.marks  # both sides of a debate do
    )
    sent_back = _is_fed_back(attempt, before) and (criticised or _only_sees_work(attempt, before))
    if not revised and not (sent_back and (criticised or _reuses_words(attempt, earlier))):
        if rejected and _is_remark(review) and not attempt.given:
            return Stall.UNEXPLAINED
        may_be_review = by_model and is_draft and (criticised or alike >= _RELATED)
        return Stall.MAYBE_SEPARATE if sent_back or rejected or may_be_review else None
    if review.score is not None:
        return Stall.SCORE_LEVEL
    if similarity(attempt.work, review) >= REVISED:
        return None  # this is no review, but the next version of the text
    if any(_same_objection(review, each.review) for each in earlier):
        return Stall.OBJECTION_RECURS
    if not new_words(review, before.review) and review.chars < before.review.chars:
        return None  # the list of objections is getting shorter
    return Stall.REJECTED if revised or not is_draft else Stall.STARTS_OVER


def _only_sees_work(attempt: Attempt, before: Attempt) -> bool:
    """A reviewer is shown each draft afresh. A partner in a conversation is shown a growing history."""
    now, then = content(attempt.steps[-1]), content(before.steps[-1])
    if not (now.prompt and then.prompt) or len(now.messages) > len(then.messages):
        return False
    grew_by = now.prompt.chars - then.prompt.chars
    return quotes(now.prompt, attempt.work) and grew_by < attempt.work.chars


def _reuses_words(attempt: Attempt, earlier: list[Attempt]) -> bool:
    said = words(attempt.work)
    return len(said.difference(*(words(each.work) for each in earlier))) <= _NEW_IN_REWRITE * len(said)


def _is_remark(text: Digest) -> bool:
    """Return True for a text such as "Go on", which one side of a conversation may say many times."""
    return len(words(text)) < _MIN_OBJECTION_WORDS


def _same_objection(review: Digest, earlier: Digest) -> bool:
    got_shorter = review.chars < earlier.chars and not new_words(review, earlier)
    return not _is_remark(review) and not got_shorter and similarity(review, earlier) >= _SAME_OBJECTION


def _loop(series: Series, detected_by: Step, task: list[Attempt], lane: list[Step], *, ongoing: bool) -> Loop:
    evidence, reviewer = series.evidence, task[-1].steps[-1]
    reason, rejected = evidence.main_stall.reason, Mark.REJECTED in task[-1].review.marks
    are_revisions = evidence.proof > 0 and evidence.main_stall.proof > 0
    scores = [each.review.score for each in task if each.review.score is not None]
    return Loop(
        pattern=Pattern.REFLEXION,
        subject=reviewer.tool if reviewer.kind is StepKind.TOOL else "revisions",
        sentence=f"{{rounds}} attempts have not converged: {reason}",
        rounds=series.rounds,
        detected_by=detected_by,
        confirmed_by=series.confirmed_by,
        lane=lane,
        ongoing=ongoing,
        ends_rejected=rejected and evidence.proof > 0,
        confirmed_if_last=rejected
        and are_revisions
        and evidence.doubt >= _DOUBT_IF_GIVEN_UP * evidence.limits.doubt,
        evidence={"reason": reason} | ({"scores": scores[-10:]} if scores else {}),
    )
