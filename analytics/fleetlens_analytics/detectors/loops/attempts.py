"""Finds the rounds of attempt and verdict in a run, whether a model, a tool or a score gives the verdict."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from fleetlens_analytics.detectors.loops.moves import content
from fleetlens_analytics.runs.scores import apply_scores
from fleetlens_core.model.digest import Digest, Mark, similarity
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings import Settings

_VERDICTS = frozenset((Mark.REJECTED, Mark.APPROVED))
KEPT = 0.5  # of words in common: an edit that keeps two thirds of a text leaves this much
_QUOTED = 0.2  # of words in common; unrelated texts on one subject share about half of this


@dataclass(slots=True, kw_only=True)
class Attempt:
    steps: list[Step]
    """What made it, then what judged it."""
    work: Digest
    verdict: Digest
    edits: int = 0
    """How many different edits came before it: equal `work` is the same attempt only if this is equal."""


def series(
    lane: list[Step], scores: Mapping[str, list[Score]], settings: Settings
) -> Iterator[list[Attempt]]:
    """Each series is one judge's verdicts on one task, up to an approval. `scores` are by span id."""
    judged: dict[Hashable, list[Attempt]] = defaultdict(list)
    for judge, attempt in (*_by_tools(lane), *_by_models(lane), *_by_scores(lane, scores, settings)):
        earlier = judged[judge]
        if earlier and attempt.steps[-1].started_at < earlier[-1].steps[-1].ended_at:
            continue  # candidates judged side by side
        if earlier and (Mark.APPROVED in earlier[-1].verdict.marks or not _same_task(earlier[-1], attempt)):
            yield judged.pop(judge)
        judged[judge].append(attempt)
    yield from judged.values()


def judges(text: Digest) -> bool:
    return text.score is not None or not _VERDICTS.isdisjoint(text.marks)


def _by_tools(lane: list[Step]) -> Iterator[tuple[Hashable, Attempt]]:
    edits: set[int] = set()
    call: Step | None = None
    for step in lane:
        arguments, result = content(step).arguments, content(step).result
        if step.kind is not StepKind.TOOL:
            call = step
        elif arguments and result and judges(result):
            steps = [call, step] if call else [step]
            yield step.tool, Attempt(steps=steps, work=arguments, verdict=result, edits=len(edits))
        elif arguments and Mark.EDITS in arguments.marks:
            edits.add(arguments.fingerprint)


def _by_models(lane: list[Step]) -> Iterator[tuple[Hashable, Attempt]]:
    draft: tuple[Step, Digest] | None = None
    writers: set[Hashable] = set()
    critics: set[Hashable] = set()
    for at, step in enumerate(lane):
        reply = content(step).output
        before_tool = at + 1 < len(lane) and lane[at + 1].kind is StepKind.TOOL
        uses_tool = content(step).requests or (before_tool and step.finish_reason != "stop")
        if reply is None or (uses_tool and not judges(reply)):
            continue
        role = _role(step)
        if draft and draft[0].ended_at <= step.started_at:
            writer, work = draft
            if role == _role(writer):
                # An agent that reasons between its tool calls often finds fault, but not with its last reply.
                adjacent = lane[at - 1] is writer and not before_tool
                reviews = adjacent and Mark.CRITIQUE in reply.marks and Mark.CRITIQUE not in work.marks
            else:
                reviews = role in critics or (Mark.CRITIQUE in reply.marks and role not in writers)
            if reviews or judges(reply):
                writers.add(_role(writer))
                critics.add(role)
                yield ("model", role), Attempt(steps=[writer, step], work=work, verdict=reply)
                draft = None
                continue
        # A verdict whose draft is missing must not be taken for the next draft.
        if (role in writers or role not in critics) and _VERDICTS.isdisjoint(reply.marks):
            draft = step, reply


def _by_scores(
    lane: list[Step], scores: Mapping[str, list[Score]], settings: Settings
) -> Iterator[tuple[Hashable, Attempt]]:
    """Evaluation results on a reply's span, or on the span around it if it was the last reply there."""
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
            # A passing score that stays level is only good work, unless it is for one text over and over.
            revised = similarity(before.get(score.name, reply), reply) >= KEPT
            before[score.name] = reply
            marks = [Mark.REJECTED] if score.failing else []
            if not score.failing and (score.quality == 1 or not revised):
                marks = [Mark.APPROVED]
            verdict = Digest(fingerprint=0, chars=0, marks=tuple(marks), score=score.quality)
            yield ("score", score.name), Attempt(steps=[step], work=reply, verdict=verdict)


def _role(call: Step) -> Hashable:
    """The system prompt where there is one, as it is known before the agent's span arrives."""
    return content(call).system or call.agent


def _same_task(earlier: Attempt, later: Attempt) -> bool:
    """A retry continues a conversation or is shown what went before. The next item of a batch is not."""
    before, after = content(earlier.steps[0]).task, content(later.steps[0]).task
    if before is None or after is None or before.fingerprint == after.fingerprint:
        return True
    return any(
        similarity(after, shown) >= max(_QUOTED, similarity(before, shown) + _QUOTED / 2)
        for shown in (earlier.verdict, earlier.work)
    )
