"""Finds the attempts in a lane, each with the review that answered it.

A review comes from a *reviewer*: another model call, a tool, or a score on the reply's span. Models are
told apart by the shape of the run. They take turns, the writer speaks first, and its texts are revisions.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from fleetlens_analytics.detectors.loops.lanes import content
from fleetlens_analytics.runs.scores import apply_scores
from fleetlens_core.model.digest import Digest, Mark, similarity
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings import Settings

REVISED = 0.5
"""The `similarity` of a text and its revision, if the edit keeps two thirds of it."""

_VERDICTS = frozenset((Mark.REJECTED, Mark.APPROVED))


@dataclass(slots=True, kw_only=True)
class Attempt:
    steps: list[Step]
    """The step that produced the work, then the step that reviewed it."""
    work: Digest
    review: Digest
    edits: int = 0
    """The number of distinct edits made so far."""
    commands: int = 0
    """How many other things the reviewing tool has done so far. A shell may change what it tests."""
    given: bool = False
    """True if the work was copied from the model's input, as the next item of a list is."""

    @property
    def key(self) -> Hashable:
        """Two attempts with the same key are the same."""
        return self.work.fingerprint, self.edits, self.commands


@dataclass(slots=True)
class _Reply:
    step: Step
    text: Digest
    speaker: Hashable


def attempts_by_reviewer(
    lane: list[Step], scores: Mapping[str, list[Score]], settings: Settings
) -> list[list[Attempt]]:
    """Return each reviewer's attempts, in order. `scores` are keyed by span id."""
    found: dict[Hashable, list[Attempt]] = defaultdict(list)
    for reviewer, attempt in (*_by_tools(lane), *_by_models(lane), *_by_scores(lane, scores, settings)):
        earlier = found[reviewer]
        # Attempts that are reviewed in parallel are alternatives, not retries.
        if not earlier or attempt.steps[-1].started_at >= earlier[-1].steps[-1].ended_at:
            earlier.append(attempt)
    return list(found.values())


def is_judgement(text: Digest) -> bool:
    """Return True if the text approves, rejects or gives a score."""
    return text.score is not None or not _VERDICTS.isdisjoint(text.marks)


def _by_tools(lane: list[Step]) -> Iterator[tuple[Hashable, Attempt]]:
    edits: set[int] = set()
    commands: dict[str, set[Hashable]] = defaultdict(set)
    call: Step | None = None
    for step in lane:
        arguments, result = content(step).arguments, content(step).result
        if step.kind is not StepKind.TOOL:
            call = step
        elif arguments and result and is_judgement(result):
            steps = [call, step] if call else [step]
            given = any(request.given for request in content(steps[0]).requests)
            attempt = Attempt(steps=steps, work=arguments, review=result, given=given)
            attempt.edits, attempt.commands = len(edits), len(commands[step.tool])
            yield step.tool, attempt
        elif arguments and Mark.EDITS in arguments.marks:
            edits.add(arguments.fingerprint)
        elif arguments and result:
            commands[step.tool].add((arguments.fingerprint, result.fingerprint))


def _by_models(lane: list[Step]) -> Iterator[tuple[Hashable, Attempt]]:
    replies = _replies(lane)
    reviewers = _reviewers(replies)
    draft: _Reply | None = None
    reviewed = False
    for reply in replies:
        if reply.speaker not in reviewers:
            # The longest text since the last review is the draft. A shorter one may be a supervisor's remark.
            if draft is None or reviewed or reply.text.chars >= draft.text.chars:
                draft, reviewed = reply, False
        elif draft:
            reviewed = True
            if draft.step.ended_at <= reply.step.started_at:
                yield (
                    ("model", reply.speaker),
                    Attempt(steps=[draft.step, reply.step], work=draft.text, review=reply.text),
                )


def _replies(lane: list[Step]) -> list[_Reply]:
    """Return the replies that end a model's turn. Structured output may be a tool call with no result."""
    systems = Counter(content(step).system for step in lane)
    found: list[_Reply] = []
    before_tools: set[str] = set()
    for step, following in zip(lane, [*lane[1:], None], strict=True):
        own = content(step)
        text = own.output
        if following and following.kind is StepKind.TOOL and step.kind is StepKind.LLM:
            if following.span_id == step.span_id and not content(following).result:
                text = content(following).arguments
            elif not (text and is_judgement(text)):
                before_tools.add(step.span_id)
                text = None if own.requests or step.finish_reason != "stop" else text
        if text:
            # A system prompt that is used only once holds the draft or the feedback, and names no role.
            found.append(_Reply(step, text, (step.agent, own.system if systems[own.system] > 1 else None)))
    if len({reply.speaker for reply in found}) == 1:
        found = [reply for reply in found if reply.step.span_id not in before_tools]  # those are its thoughts
        _split_one_speaker(found)
    return found


def _split_one_speaker(replies: list[_Reply]) -> None:
    """A model that reviews itself alternates between two parts. A judgement is always the second."""
    second = True
    for reply in replies:
        second = is_judgement(reply.text) or not second
        reply.speaker = second


def _reviewers(replies: list[_Reply]) -> set[Hashable]:
    texts: dict[Hashable, list[Digest]] = defaultdict(list)
    for reply in replies:
        texts[reply.speaker].append(reply.text)
    judges = {speaker for speaker, own in texts.items() if 2 * sum(map(is_judgement, own)) > len(own)}
    regulars = [speaker for speaker, own in texts.items() if len(own) > 1]
    if len(regulars) < 2 or (judges and not judges.issuperset(regulars)):
        return judges
    # Nobody gives a verdict that can be read. The reviewer speaks last, unless its texts behave like drafts.
    first, last = texts[regulars[0]], texts[regulars[-1]]
    swapped = _revises(last) and not _revises(first) and last[-1].chars > first[-1].chars
    return {regulars[0] if swapped else regulars[-1]}


def _revises(texts: list[Digest]) -> bool:
    """Return True if each text is a changed copy of the one before."""
    changes = [similarity(*pair) for pair in pairwise(texts) if pair[0].fingerprint != pair[1].fingerprint]
    return bool(changes) and fmean(changes) >= REVISED


def _by_scores(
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
            revised = similarity(before.get(score.name, reply), reply) >= REVISED
            before[score.name] = reply
            marks = [Mark.REJECTED] if score.failing else []
            if not score.failing and (score.quality == 1 or not revised):
                marks = [Mark.APPROVED]
            review = Digest(fingerprint=0, chars=0, marks=tuple(marks), score=score.quality)
            yield ("score", score.name), Attempt(steps=[step], work=reply, review=review)
