"""Exports an incident's kept bad runs as test cases, one JSON object on each line."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from fleetlens_analytics.explanations.problem import runs_of
from fleetlens_analytics.runs.scores import deciding_scores
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.services.incidents import require_incident
from fleetlens_core.clock import rfc3339
from fleetlens_core.conventions.logged import with_logged_content
from fleetlens_core.conventions.messages import Message, as_text
from fleetlens_core.conventions.transcript import Transcript, transcript
from fleetlens_core.model.run import Run
from fleetlens_core.model.span import StoredSpan
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.model.symptom import symptoms_in
from fleetlens_core.queries.notes import is_erased
from fleetlens_core.queries.spans import ListedSpan, list_spans, read_listed_spans
from fleetlens_core.queries.steps import steps_of_runs
from fleetlens_core.queries.summaries import read_summaries
from fleetlens_core.queries.summaries.bad_runs import count_strata, regression_set_runs
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, in_chunks

_RUNS_PER_READ = 20
_SPANS_AT_EACH_END = 10  # read in place of the first and last model calls, once the steps have expired


@dataclass(frozen=True)
class RegressionSet:
    bad_runs: int
    """All of the incident's bad runs, kept or not."""
    lines: Iterator[bytes]


def export_regression_set(store: Store, settings: Settings, incident_id: str) -> RegressionSet:
    """Raise an error now if no bad run was kept. The spans are read later, as the lines are consumed."""
    limits = settings.queries.limits()
    runs = runs_of(store, settings, require_incident(store, settings, incident_id).incident)
    if not runs.bad_means:
        raise ApiError(Code.NOT_FOUND, "This incident is not about bad runs, so it has no regression set.")
    kept = regression_set_runs(store, runs.in_cohort, limits)
    if not kept:
        raise ApiError(Code.NOT_FOUND, "None of the incident's bad runs has been kept, or all have expired.")
    bad_runs = sum(each.affected_bad for each in count_strata(store, runs.in_cohort, limits))
    return RegressionSet(bad_runs, _lines(store, settings, incident_id, kept))


def _lines(store: Store, settings: Settings, incident_id: str, kept: Mapping[str, int]) -> Iterator[bytes]:
    limits = settings.queries.limits()
    for ids in in_chunks(kept, _RUNS_PER_READ):
        first_seen = {each: kept[each] for each in ids if not is_erased(store, each, limits)}
        runs = sorted(read_summaries(store, first_seen, limits).values(), key=lambda run: run.started_at)
        contents = _first_and_last_spans(store, settings, runs) if runs else {}
        for run in runs:
            if spans := contents.get(run.trace_id):
                yield msgspec.json.encode(_case(incident_id, run, spans)) + b"\n"


def _first_and_last_spans(
    store: Store, settings: Settings, runs: Sequence[Run]
) -> dict[str, list[tuple[StoredSpan, Transcript]]]:
    """Return each trace's root, its first model call and its last, in order of start."""
    steps: defaultdict[str, dict[str, Step]] = defaultdict(dict)
    for step in steps_of_runs(store, runs, settings.queries.limits()):
        if step.kind is not StepKind.LOG:
            steps[step.trace_id][step.span_id] = step
    listed: defaultdict[str, list[ListedSpan]] = defaultdict(list)
    for each in sorted(list_spans(store, runs), key=lambda each: each.start_time):
        listed[each.trace_id].append(each)
    wanted = [each for trace_id, own in listed.items() for each in _ends(own, steps[trace_id])]
    found = defaultdict(list)
    spans = with_logged_content(read_listed_spans(store, runs, wanted)) if wanted else []
    for span in sorted(spans, key=lambda span: (span.start_time, span.end_time)):
        known = steps[span.trace_id].get(span.span_id)
        found[span.trace_id].append((span, transcript(span, known.kind if known else None, settings)))
    return found


def _ends(spans: Sequence[ListedSpan], steps: Mapping[str, Step]) -> set[ListedSpan]:
    roots = [each for each in spans if not each.parent_span_id][:1]
    if not steps:
        return {*roots, *spans[:_SPANS_AT_EACH_END], *spans[-_SPANS_AT_EACH_END:]}
    calls = [each for each in spans if (step := steps.get(each.span_id)) and step.kind is StepKind.LLM]
    ends = {*(roots or spans[:1]), *calls[:1], *calls[-1:]}
    ids = {each.span_id for each in ends}
    # A child with no step holds the content of its parent's log events.
    return ends | {each for each in spans if each.parent_span_id in ids and each.span_id not in steps}


def _case(incident_id: str, run: Run, spans: Sequence[tuple[StoredSpan, Transcript]]) -> dict[str, Any]:
    """`docs/guides/explanations.md` describes the fields."""
    root = next((content for span, content in spans if not span.parent_span_id), Transcript())
    calls = [content for span, content in spans if span.parent_span_id]
    conversations = ([*each.earlier, *each.new] for each in (root, *calls))
    messages = next((each for each in conversations if _last_text(each, "user")), [])
    last_reply = next((each.reply for each in reversed(calls) if each.reply), [])
    return {
        "task": run.labels.get("task_id") or run.trace_id,
        "input": _last_text(messages, "user") or _text(root.arguments),
        "messages": [_message(each) for each in messages if each.role != "system"] or None,
        "output": _last_text(root.reply) or _last_text(last_reply) or _text(root.result),
        "scores": {
            score.name: score.label if score.value is None else score.value
            for score in deciding_scores(run.score_details)
        },
        "symptoms": symptoms_in(run.measures),
        "trace_id": run.trace_id,
        "session_id": run.session_id or None,
        "incident_id": incident_id,
        "dimensions": run.dimensions,
        "started_at": rfc3339(run.started_at),
    }


def _last_text(messages: Sequence[Message], role: str = "assistant") -> str | None:
    return next((each.text for each in reversed(messages) if each.role == role and each.text), None)


def _text(value: Any) -> str | None:
    return None if value is None else as_text(value)


def _message(message: Message) -> dict[str, Any]:
    tools = {
        "tool_calls": [each._asdict() for each in message.requests],
        "tool_results": [each._asdict() for each in message.returns],
    }
    return {"role": message.role, "content": message.text} | {key: own for key, own in tools.items() if own}
