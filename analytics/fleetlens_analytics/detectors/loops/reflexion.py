"""The loop rule for reflexion: attempt, review and retry, without getting closer to an approval.

A *review* is the answer to an attempt. It comes from a *judge*, which is a model, a tool or a score. A review
that clearly approves, rejects or gives a score is a *judgement*. Other reviews only comment on the work.

When work is converging, each revision keeps most of the previous draft and gets a new objection. So a
revision is a *stall* if it returns to an earlier attempt, starts again from nothing, gets the same objection
again, or does not raise the score.

The rule must not mistake *separate items* for revisions. An agent that writes 20 product descriptions, and
has each one reviewed, also alternates between work and review.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum

from fleetlens_analytics.detectors.loops.findings import Loop
from fleetlens_analytics.detectors.loops.moves import content
from fleetlens_analytics.runs.scores import apply_scores
from fleetlens_core.model.digest import PARAGRAPH, Digest, Mark, similarity
from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import LoopSettings

_APPROVED_OR_REJECTED = frozenset((Mark.REJECTED, Mark.APPROVED))
# These five thresholds are Jaccard indexes: the words in both texts, divided by the words in either.
_REVISED = 0.5  # an edit that keeps two thirds of a text gives this similarity
_SHORT_REVISED = _REVISED / 2  # one edit can change half the words of a slogan or a query
_QUOTED = 0.2  # unrelated texts on the same subject have about half of this
_SAME_OBJECTION = 0.85  # two different objections written from one template have less
_RELATED = 0.03  # rewrites share at least the names in their subject, but separate items may not

_MIN_REASON_CHARS = 60  # a shorter review has no room for a reason
# Drafts with almost no words in common may be separate items, so they need this many more revisions. By
# default that makes seven rejections in a row, which separate items rarely get.
_UNRELATED_EXTRA = 2
_MIN_SCORE_RISE = 0.01  # as a share of the best score so far; a smaller rise is the judge's noise


@dataclass(slots=True, kw_only=True)
class Attempt:
    steps: list[Step]
    """The step that produced the work, then the step that judged it."""
    work: Digest
    review: Digest
    edits: int = 0
    """The number of distinct edits made so far. Two attempts are the same if this and `work` match."""


def attempt_series(
    lane: list[Step], scores: Mapping[str, list[Score]], settings: Settings
) -> Iterator[list[Attempt]]:
    """Yield each series of attempts that one judge reviewed for one task. An approval ends a series.

    `scores` are keyed by span id.
    """
    judged: dict[Hashable, list[Attempt]] = defaultdict(list)
    for judge, attempt in (
        *_judged_by_tools(lane),
        *_judged_by_models(lane),
        *_judged_by_scores(lane, scores, settings),
    ):
        earlier = judged[judge]
        if earlier and attempt.steps[-1].started_at < earlier[-1].steps[-1].ended_at:
            continue  # these are alternatives judged in parallel, not retries
        if earlier and (Mark.APPROVED in earlier[-1].review.marks or not _same_task(earlier[-1], attempt)):
            yield judged.pop(judge)
        judged[judge].append(attempt)
    yield from judged.values()


def is_judgement(text: Digest) -> bool:
    """Return True if the text approves, rejects or gives a score."""
    return text.score is not None or not _APPROVED_OR_REJECTED.isdisjoint(text.marks)


def _judged_by_tools(lane: list[Step]) -> Iterator[tuple[Hashable, Attempt]]:
    edits: set[int] = set()
    call: Step | None = None
    for step in lane:
        arguments, result = content(step).arguments, content(step).result
        if step.kind is not StepKind.TOOL:
            call = step
        elif arguments and result and is_judgement(result):
            steps = [call, step] if call else [step]
            yield step.tool, Attempt(steps=steps, work=arguments, review=result, edits=len(edits))
        elif arguments and Mark.EDITS in arguments.marks:
            edits.add(arguments.fingerprint)


def _judged_by_models(lane: list[Step]) -> Iterator[tuple[Hashable, Attempt]]:
    draft: tuple[Step, Digest] | None = None
    writers: set[Hashable] = set()
    critics: set[Hashable] = set()
    for at, step in enumerate(lane):
        reply = content(step).output
        before_tool = at + 1 < len(lane) and lane[at + 1].kind is StepKind.TOOL
        uses_tool = content(step).requests or (before_tool and step.finish_reason != "stop")
        if reply is None or (uses_tool and not is_judgement(reply)):
            continue
        role = _role(step)
        if draft and draft[0].ended_at <= step.started_at:
            writer, work = draft
            if role == _role(writer):
                # An agent that reasons between tool calls often sounds critical without reviewing its last
                # reply.
                adjacent = lane[at - 1] is writer and not before_tool
                reviews = adjacent and Mark.CRITIQUE in reply.marks and Mark.CRITIQUE not in work.marks
            else:
                reviews = role in critics or (Mark.CRITIQUE in reply.marks and role not in writers)
            if reviews or is_judgement(reply):
                writers.add(_role(writer))
                critics.add(role)
                yield ("model", role), Attempt(steps=[writer, step], work=work, review=reply)
                draft = None
                continue
        # A review whose draft is missing must not be mistaken for the next draft.
        if (role in writers or role not in critics) and _APPROVED_OR_REJECTED.isdisjoint(reply.marks):
            draft = step, reply


def _judged_by_scores(
    lane: list[Step], scores: Mapping[str, list[Score]], settings: Settings
) -> Iterator[tuple[Hashable, Attempt]]:
    """A reply's scores are on its own span, or on its parent span if it is that parent's last reply."""
    if not scores:
        return
    replies = [
        (step, reply) for step in lane if (reply := content(step).output) and not content(step).requests
    ]
    last_under = {step.parent_span_id: step for step, _ in replies}
    before: dict[str, Digest] = {}
    for step, reply in replies:
        around = scores.get(step.parent_span_id, []) if last_under[step.parent_span_id] is step else []
        run = Run(trace_id=step.trace_id)
        apply_scores(run, scores.get(step.span_id) or around, settings)
        for score in run.score_details:
            if score.quality is None:
                continue
            # A passing score that stays level is just good work, unless the same text keeps being revised.
            revised = similarity(before.get(score.name, reply), reply) >= _REVISED
            before[score.name] = reply
            marks = [Mark.REJECTED] if score.failing else []
            if not score.failing and (score.quality == 1 or not revised):
                marks = [Mark.APPROVED]
            review = Digest(fingerprint=0, chars=0, marks=tuple(marks), score=score.quality)
            yield ("score", score.name), Attempt(steps=[step], work=reply, review=review)


def _role(call: Step) -> Hashable:
    """Identify who made a call. Prefer the system prompt, which is known before the agent's span arrives."""
    return content(call).system or call.agent


def _same_task(earlier: Attempt, later: Attempt) -> bool:
    """Return True if `later` retries the same task, and is not a separate item.

    A retry has the same first message, or a first message that quotes the earlier work or its review.
    """
    before, after = content(earlier.steps[0]).task, content(later.steps[0]).task
    if before is None or after is None or before.fingerprint == after.fingerprint:
        return True
    return any(
        similarity(after, shown) >= max(_QUOTED, similarity(before, shown) + _QUOTED / 2)
        for shown in (earlier.review, earlier.work)
    )


class Stall(StrEnum):
    RECURS = "attempts recur"
    SCORE = "the score has stopped rising"
    OBJECTION = "the objection stays the same"
    REWRITTEN = "each draft starts over"


def find_reflexion_loops(
    series: Iterable[list[Attempt]], lane: list[Step], settings: LoopSettings
) -> Iterator[Loop]:
    for attempts in series:
        # An approval shows that the revisions were converging after all.
        if len(attempts) > 1 and Mark.APPROVED not in attempts[-1].review.marks:
            yield from _loops_in_series(attempts, lane, settings)


def _loops_in_series(attempts: list[Attempt], lane: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    tried: Counter[tuple[int, int]] = Counter()
    best: float | None = None
    stalls: list[Stall] = []
    loop: Loop | None = None
    for at, attempt in enumerate(attempts):
        key = (attempt.work.fingerprint, attempt.edits)
        tried[key] += 1
        score = attempt.review.score
        rose = score is not None and (best is None or score > best * (1 + _MIN_SCORE_RISE))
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
        elif _is_enough_evidence(attempts, at, stalls, tried[key], settings):
            loop = _loop(attempts[at - len(stalls) : at + 1], stalls, lane)
    if loop:
        loop.ongoing = _steps_since(loop) <= 2 * settings.longest_cycle
        yield loop


def _stall(before: Attempt, attempt: Attempt, *, recurs: bool) -> Stall | None:
    """Return why this attempt shows no progress since the one before, or None if it may show progress."""
    marks = attempt.review.marks
    if recurs and (Mark.REJECTED in marks or attempt.steps[-1].kind is StepKind.LLM):
        return Stall.RECURS
    work_similarity = similarity(before.work, attempt.work)
    is_draft = min(before.work.chars, attempt.work.chars) >= PARAGRAPH
    if attempt.review.score is not None:
        # `_is_enough_evidence` decides, over several rounds, whether these are revisions or separate items.
        revised = is_draft or attempt.edits > before.edits
        return Stall.SCORE if revised or Mark.REJECTED in marks else None
    review_similarity = similarity(before.review, attempt.review)
    better = Mark.BETTER in marks and Mark.AGAIN not in marks
    if attempt.edits > before.edits or (is_draft and work_similarity >= _REVISED):
        # The work was edited, not rewritten. That is a stall only if the objection stays the same. A bare
        # "Rejected" is the same every time but states no objection, so the review must be long enough.
        repeated = review_similarity >= _SAME_OBJECTION and attempt.review.chars >= _MIN_REASON_CHARS
        return Stall.OBJECTION if (repeated or Mark.AGAIN in marks) and Mark.BETTER not in marks else None
    if _roles_look_swapped(before, attempt, review_similarity):
        return None
    if better and (Mark.BETTER in before.review.marks or not is_draft):
        # The judge says that the work has improved. For a long draft that was rewritten, this counts as
        # progress only if the judge also said so the time before.
        return None
    if is_draft:
        return Stall.REWRITTEN
    if review_similarity >= _SAME_OBJECTION or Mark.AGAIN in marks:
        return Stall.OBJECTION
    starts_over = work_similarity < _SHORT_REVISED
    return Stall.REWRITTEN if starts_over and _is_rejected_with_reasons(attempt) else None


def _roles_look_swapped(before: Attempt, attempt: Attempt, review_similarity: float) -> bool:
    """Return True if the texts that were taken for reviews seem to be the drafts.

    When two models take turns and a draft sounds critical, `_judged_by_models` can take the writer for the
    judge. The critic's comments then look like work that starts over each time, which would be a false stall.
    The sign of this mistake is a "review" that behaves like an improving draft: it gives no judgement, keeps
    most of the previous one's words, and is longer.
    """
    return (
        not is_judgement(attempt.review)
        and review_similarity >= _REVISED
        and attempt.review.chars > before.review.chars
    )


def _is_enough_evidence(
    attempts: list[Attempt], at: int, stalls: list[Stall], tries: int, settings: LoopSettings
) -> bool:
    """Return True if the stalls in a row that end with `attempts[at]` make a loop.

    `tries` is how often the work of that attempt has been submitted, unchanged, in the whole series.
    """
    if min(tries, len(stalls) + 1) >= settings.repeats - 1 and Mark.REJECTED in attempts[at].review.marks:
        return True
    # Returning to a failed attempt is the strongest evidence, so it needs one revision fewer.
    recurs = Stall.RECURS in stalls[-settings.revisions :]
    needed = settings.revisions - recurs
    if len(stalls) < needed:
        return False
    recent = attempts[at - needed : at + 1]
    critical = sum(is_judgement(each.review) or Mark.CRITIQUE in each.review.marks for each in recent)
    # In a debate each side criticises the other, and neither gives a judgement. A draft that discusses a
    # claim or a new version can also sound critical.
    critical_drafts = sum(Mark.CRITIQUE in each.work.marks for each in recent)
    debating = 2 * critical_drafts > len(recent) and not any(is_judgement(each.review) for each in recent)
    if 2 * critical <= len(recent) or debating:
        return False
    if recurs:
        return True
    alike = sum(similarity(recent[each].work, recent[each + 1].work) for each in range(needed)) / needed
    if alike >= (_REVISED if _may_be_separate_item(recent[-1]) else _RELATED):
        return True
    longer = needed + _UNRELATED_EXTRA
    return len(stalls) >= longer and all(map(_is_rejected_with_reasons, attempts[at - longer : at + 1]))


def _is_rejected_with_reasons(attempt: Attempt) -> bool:
    return Mark.REJECTED in attempt.review.marks and attempt.review.chars >= _MIN_REASON_CHARS


def _may_be_separate_item(attempt: Attempt) -> bool:
    """Separate items also get reviews and scores, but they are not rejected with reasons."""
    if attempt.steps[-1].kind is StepKind.TOOL:
        return not _is_rejected_with_reasons(attempt)
    return attempt.review.chars < _MIN_REASON_CHARS and Mark.REJECTED not in attempt.review.marks


def _loop(attempts: list[Attempt], stalls: list[Stall], lane: list[Step]) -> Loop:
    reason = Stall.RECURS if Stall.RECURS in stalls else Counter(stalls).most_common(1)[0][0]
    judge = attempts[-1].steps[-1]
    explicit = any(is_judgement(each.review) for each in attempts)
    scores = [each.review.score for each in attempts if each.review.score is not None]
    return Loop(
        pattern=Pattern.REFLEXION,
        subject=judge.tool if judge.kind is StepKind.TOOL else "revisions",
        sentence=f"{{rounds}} attempts have not converged: {reason}",
        rounds=[each.steps for each in attempts],
        detected_by=judge,
        lane=lane,
        confidence=Confidence.HIGH if explicit else Confidence.LOW,
        evidence={"reason": reason.value} | ({"scores": scores[-10:]} if scores else {}),
    )


def _steps_since(loop: Loop) -> int:
    end = loop.rounds[-1][-1].ended_at
    return len(loop.lane) - bisect_left(loop.lane, end, key=lambda step: step.started_at)
