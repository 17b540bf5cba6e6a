"""Lists the traits of a run: the things that can be said of it, and that bad runs might share."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fleetlens_analytics.explanations.report import TraitKind
from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.registry import (
    active_conventions,
    fact_attributes,
    label_attributes,
    message_prefixes,
)
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.run import Run
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.model.symptom import Symptom, symptoms_in
from fleetlens_core.settings import Settings

PLACEHOLDER = "{…}"
MODEL_CALL = "model call"
REPEATS = 3
"""A step that a run has this many times is repeated."""

# A trait's position says when it shows in the run, counted in steps. Of two traits of the same runs, the
# earlier is more likely to be the cause. A missing step shows at the first of the run's steps that usually
# follows it. If there is none, the run ended early, and whatever ended it comes first.
INPUT = -1.0
LAST = 1e6
AFTER_THE_END = LAST / 2
_ERROR, _ERROR_TYPE, _ANY_ERROR = 0.1, 0.11, 0.12
_RESULT, _FIXED_RESULT, _REPEATED, _PRESENT = 0.3, 0.4, 0.5, 0.6
_MODEL_CALL_ENDS, _OUTER_SPAN_ENDS = 0.65, 0.75
_BEFORE_NEXT_STEP = -0.2

_ENDINGS = (Symptom.REFUSAL, Symptom.GAVE_UP, Symptom.EMPTY_REPLY, Symptom.HANDOVER)
_RESULT_READS_AS = {
    Mark.OUTAGE: "an outage",
    Mark.INVALID_CALL: "an invalid call",
    Mark.ERROR: "an error",
    Mark.FAILED: "a failed check",
    Mark.EMPTY: "empty",
}
_MAX_TEXT = 200
_MAX_NAME = 100
_VARYING = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*"|`[^`]*`|\S+(?:://|@)\S+|(?<!\w)/\S+|[\w.-]*\d[\w-]*(?:[.,:]\d+)*"""
)
_ID_IN_NAME = re.compile(r"(?<![A-Za-z0-9])(?:\d+|(?=[0-9a-f-]*\d)[0-9a-f][0-9a-f-]{7,})(?![A-Za-z0-9])")
_KEPT_LABELS = ("dataset_split", "dataset_hash", "dirty", "environment_version", "grader_version")
# An attribute that records how the run went would always seem to explain why it went badly.
_OUTCOME_WORDS = (
    "scor|success|succeed|reward|outcome|result|status|eval|grade|verdict|passed|fail|error|exception"
    "|feedback|correct|resolved|rating"
)


class Key(NamedTuple):
    kind: TraitKind
    name: str = ""
    value: str = ""
    text: str = ""
    """Tells traits apart: an error's template, a result's fingerprint, or an attribute's value."""


class Sighting(NamedTuple):
    position: float
    span_id: str = ""
    detail: str = ""
    """An error's message, or the tool that gave a result."""


Traits = dict[Key, Sighting]


def template(message: str) -> str:
    """Return the start of a message, with a placeholder for each number, id, path and quoted text."""
    return _VARYING.sub(PLACEHOLDER, first_words(message))


def first_words(text: str) -> str:
    line = " ".join(text[: 4 * _MAX_TEXT].split())
    return line if len(line) <= _MAX_TEXT else line[:_MAX_TEXT].rsplit(" ", 1)[0] + "…"


def common_text(messages: Iterable[str]) -> str:
    """Return the template of messages that share one, but keep each part that is the same in all of them."""
    lines = [first_words(each) for each in messages]
    parts = [_VARYING.findall(line) for line in lines]
    constant = iter([len(set(same)) == 1 for same in zip(*parts, strict=False)])
    return _VARYING.sub(lambda match: match[0] if next(constant, False) else PLACEHOLDER, lines[0])


def of_summary(run: Run, steps: int) -> Traits:
    """`steps` is the number of the run's named steps, after which it ended."""
    traits = {Key(TraitKind.DIMENSION, *pair): Sighting(INPUT) for pair in run.dimensions.items()}
    if run.agent == run.service and not run.has_root:  # the service's name only stands in for the agent's
        traits.pop(Key(TraitKind.DIMENSION, "agent", run.agent), None)
    for name in symptoms_in(run.measures) or ():
        traits[Key(TraitKind.SYMPTOM, name)] = Sighting(
            steps + _BEFORE_NEXT_STEP if name in _ENDINGS else LAST
        )
    for name in ("truncated", "malformed"):
        if run.measures.get(name):
            traits[Key(TraitKind.SYMPTOM, name)] = Sighting(steps + _BEFORE_NEXT_STEP)
    return traits | {Key(TraitKind.FINDING, kind): Sighting(LAST) for kind in run.finding_kinds}


def named_steps(view: RunView) -> list[Step]:
    """Return the tool calls, and the spans below the root that are not model calls, in order of start."""
    others = (
        step
        for step in view.steps.values()
        if step.kind not in (StepKind.LLM, StepKind.TOOL) and step.parent_span_id
    )
    return sorted((*view.tools, *others), key=lambda step: step.started_at)


def of_steps(view: RunView, steps: list[Step]) -> Traits:
    """`steps` is the result of `named_steps`. Each trait has its first sighting."""
    traits: Traits = {}
    for key, sighting in _sightings(view, steps):
        traits.setdefault(key, sighting)
    return traits


def _sightings(view: RunView, steps: list[Step]) -> Iterator[tuple[Key, Sighting]]:
    times: Counter[str] = Counter()
    for place, step in enumerate(steps):
        name = _name(step)
        times[name] += 1
        yield Key(TraitKind.STEP, name), Sighting(place + _PRESENT, step.span_id)
        if times[name] == REPEATS:
            yield Key(TraitKind.REPEATED_STEP, name), Sighting(place + _REPEATED, step.span_id)
        if step.kind is not StepKind.TOOL:
            continue
        if failed(step) or (step.error_type and not step.error):
            yield from _errors(step, name, place)
        elif result := step.content and step.content.result:
            if reads_as := next(
                (text for mark, text in _RESULT_READS_AS.items() if mark in result.marks), ""
            ):
                yield Key(TraitKind.RESULT, name, reads_as), Sighting(place + _RESULT, step.span_id, name)
            fixed = Key(TraitKind.RESULT, text=str(result.fingerprint))
            yield fixed, Sighting(place + _FIXED_RESULT, step.span_id, name)
    others = (step for step in view.steps.values() if step.kind not in (StepKind.LLM, StepKind.TOOL))
    for step in filter(failed, (*view.calls, *others)):
        # A span that encloses others usually passes on their error, so it comes after them.
        done = sum(each.started_at < step.ended_at for each in steps)
        ends = _MODEL_CALL_ENDS if step.kind is StepKind.LLM else _OUTER_SPAN_ENDS
        yield from _errors(step, _name(step), done - 1 + ends)


def _errors(step: Step, name: str, place: float) -> Iterator[tuple[Key, Sighting]]:
    if step.error_type or step.error_message:
        key = Key(TraitKind.ERROR, name, step.error_type[:_MAX_NAME], template(step.error_message))
        yield key, Sighting(place + _ERROR, step.span_id, step.error_message)
    if step.error_type and step.error_message:
        key = Key(TraitKind.ERROR, name, step.error_type[:_MAX_NAME])
        yield key, Sighting(place + _ERROR_TYPE, step.span_id)
    yield Key(TraitKind.ERROR, name), Sighting(place + _ANY_ERROR, step.span_id)


def _name(step: Step) -> str:
    if step.kind is StepKind.LLM:
        return MODEL_CALL
    return step.tool[:_MAX_NAME] or _ID_IN_NAME.sub(PLACEHOLDER, step.name[:_MAX_NAME])


def of_attributes(pairs: Iterable[tuple[str, str]]) -> Traits:
    return {Key(TraitKind.ATTRIBUTE, key[:_MAX_NAME], text=value): Sighting(INPUT) for key, value in pairs}


def skipped_attributes(settings: Settings) -> str:
    """Return a pattern for attributes that other traits cover, that hold content, or that are outcomes."""
    conventions = active_conventions(settings)
    facts = (each for fact in Fact for each in fact_attributes(conventions, fact))
    labels = (
        each for name, own in label_attributes(settings).items() for each in own if name not in _KEPT_LABELS
    )
    keys = {each if isinstance(each, str) else each.key for each in (*facts, *labels)}
    keys.update(key for convention in conventions for key in convention.kinds)
    exact, prefixes = (
        "|".join(map(re.escape, sorted(each))) for each in (keys, message_prefixes(conventions))
    )
    return f"^(?:{exact})$|^(?:{prefixes})|(?i:(?:^|[._-])(?:{_OUTCOME_WORDS}))"
