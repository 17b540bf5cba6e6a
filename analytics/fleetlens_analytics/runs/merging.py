"""Merges several records of one span or one call into a single step."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from fleetlens_core.model.step import Content, ErrorClass, Step, StepKind

S = TypeVar("S", Step, Content)

NO_FAULT = (ErrorClass.NONE, ErrorClass.CONTROL_FLOW)
by_start = attrgetter("started_at", "ended_at", "span_id")

_UNKNOWN: tuple[object, ...] = (None, "", (), {})
# An empty value in these fields has a meaning (no parent, no error), so it is never filled in.
_NEVER_FILLED = {"parent_span_id", "error", "error_type", "error_message"}


def failed(step: Step) -> bool:
    return step.error not in NO_FAULT


def distinct_spans(steps: Sequence[Step]) -> dict[str, Step]:
    """Return each span once, by id and in order of start, with the content of its log events added."""
    spans: dict[str, Step] = {}
    logged: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        if step.kind is StepKind.LOG:
            logged[step.span_id].append(step)
        elif (held := spans.setdefault(step.span_id, step)) is not step:
            spans[step.span_id] = max(held, step, key=_completeness)
    for span_id in logged.keys() & spans.keys():
        spans[span_id] = _with_logs(spans[span_id], logged[span_id])
    return {step.span_id: step for step in sorted(spans.values(), key=by_start)}


def merged(kept: Step, other: Step) -> Step:
    """Return a copy of `kept` in which the unknown values are taken from `other`."""
    step = _filled(kept, other)
    if kept.content and other.content:
        step.content = _filled(kept.content, other.content)
    if kept.input_tokens is not None and other.input_tokens is not None:
        step.input_tokens = max(kept.input_tokens, other.input_tokens)  # the smaller omits cached tokens
    step.output_tokens = kept.output_tokens or other.output_tokens or step.output_tokens
    if failed(other) and kept.error in (ErrorClass.OTHER, other.error):
        step.error = other.error
        step.error_type = kept.error_type or other.error_type
        step.error_message = kept.error_message or other.error_message
    return step


def _filled(kept: S, other: S) -> S:
    missing = (
        name
        for name in kept.__struct_fields__
        if name not in _NEVER_FILLED and getattr(kept, name) in _UNKNOWN
    )
    return replace(kept, **{name: getattr(other, name) for name in missing})


def _completeness(step: Step) -> tuple[int, int, bytes]:
    """A sort key that chooses between versions of a span by their content, whichever arrived first."""
    encoded = msgspec.json.encode(replace(step, batch_id="", received_at=0), order="sorted")
    return step.ended_at, len(encoded), encoded


def _with_logs(span: Step, logs: list[Step]) -> Step:
    """Add the content of a span's log events. They may be split across batches, and resent regrouped."""
    logged = Content()
    read_until = -1
    malformed = span.malformed
    for log in sorted(logs, key=lambda log: (log.started_at, -log.ended_at, _completeness(log))):
        part = log.content or Content()
        if part.messages and log.started_at > read_until:
            read_until = log.ended_at
            logged.messages += part.messages
            logged.returns = part.returns if "assistant" in part.filled else logged.returns + part.returns
            logged.prompt = part.prompt
            sources = dict.fromkeys([*logged.filled, *part.filled])
            logged.filled = {each: logged.filled.get(each, 0) + part.filled.get(each, 0) for each in sources}
        logged = _filled(logged, replace(part, prompt=None, returns=()))
        malformed = log.malformed if malformed is None else malformed
    return replace(span, content=_filled(span.content or Content(), logged), malformed=malformed)
