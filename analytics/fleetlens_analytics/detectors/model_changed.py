"""The `model_changed` detector: what serves a requested model changed in the middle of a conversation."""

import re
from collections.abc import Callable, Iterator, Sequence

from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.detectors.screens import (
    LLM_STEP,
    MAX_NAMES,
    Screen,
    ScreenContext,
    ToolUse,
)
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.threads import Thread, threads
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.finding import Finding, finding_id
from fleetlens_core.model.incident import Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import ErrorClass, Step
from fleetlens_core.settings import Settings

# A caller that requests a router expects the model to vary.
_ROUTER = re.compile(r"(^|[/:_-])(auto|router)($|[/:_-])", re.IGNORECASE)
_RELEASE_DATE = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8})$")


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    served = [call for call in view.calls if call.error is ErrorClass.NONE]
    if served and not any(call.response_model or _checkpoint(call) for call in served):
        return Assessment(gaps=[Gap.NO_RESPONSE_MODEL.value])
    if len({(call.response_model, _checkpoint(call)) for call in served}) < 2:
        return Assessment()
    varying = [field for field, read in _READERS.items() if len({read(call) for call in served} - {""}) > 1]
    if not varying:
        return Assessment()
    found = [
        _finding(view.run.trace_id, field, before, after)
        for thread in threads(view)
        for field in varying
        for before, after in _changes(thread, _READERS[field])
    ]
    first: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda finding: finding.detected_at):
        first.setdefault(finding.id, finding)
    return Assessment(findings=list(first.values()), measures={"model_changed": 1} if first else {})


def _response_model(call: Step) -> str:
    return "" if _ROUTER.search(call.model) else call.response_model.rpartition("/")[2]


def _checkpoint(call: Step) -> str:
    return call.labels.get("checkpoint") or call.resource_labels.get("checkpoint", "")


_READERS: dict[str, Callable[[Step], str]] = {"response_model": _response_model, "checkpoint": _checkpoint}


def _changes(thread: Thread, read: Callable[[Step], str]) -> Iterator[tuple[Step, Step]]:
    latest: dict[str, Step] = {}
    for call in thread.calls:
        if call.error is ErrorClass.NONE and call.model and read(call):
            before = latest.get(call.model)
            if before and _is_alias(read(call), read(before)):
                continue
            if before and read(before) != read(call) and not _is_alias(read(before), read(call)):
                yield before, call
            latest[call.model] = call


def _is_alias(name: str, release: str) -> bool:
    """Return True if `name` is `release` without its date.

    Some instrumentations report the requested alias on streamed calls, and the dated release on other calls.
    """
    return name != release and name == _RELEASE_DATE.sub("", release)


def _finding(trace_id: str, field: str, before: Step, after: Step) -> Finding:
    old, new = _READERS[field](before), _READERS[field](after)
    return Finding(
        id=finding_id(Kind.MODEL_CHANGED, trace_id, after.model),
        kind=Kind.MODEL_CHANGED,
        summary=f"The {field.replace('_', ' ')} behind {after.model} changed from {old} to {new} in the"
        " middle of a conversation. The run does not count towards either version.",
        detected_at=after.ended_at,
        evidence={
            "model": after.model,
            "field": field,
            "before": old,
            "after": new,
            "last_span_before": before.span_id,
        },
        onset=after.started_at,
        subject=after.model,
        span_id=after.span_id,
    )


class ModelScreen(Screen):
    """Fires when the response model or the checkpoint behind a requested model changes."""

    requested: tuple[str, ...] = ()
    served_by: tuple[int, ...] = ()
    """For each requested model, a hash of what served it last. Two tuples take less memory than a dict."""

    def check(self, step: Step, tool_uses: Sequence[ToolUse], context: ScreenContext) -> bool:
        if step.kind is not LLM_STEP:
            return False
        served_by = hash(
            (step.response_model, step.labels.get("checkpoint"), step.resource_labels.get("checkpoint"))
        )
        if step.model not in self.requested:
            self.requested = (*self.requested, step.model)[-MAX_NAMES:]
            self.served_by = (*self.served_by, served_by)[-MAX_NAMES:]
            return False
        index = self.requested.index(step.model)
        if self.served_by[index] == served_by:
            return False
        self.served_by = (*self.served_by[:index], served_by, *self.served_by[index + 1 :])
        return True


DETECTOR = Detector(
    kind=Kind.MODEL_CHANGED,
    title="The model changed during a run",
    highest_severity=Severity.WARNING,
    rate=RateMetric("model_changed_rate", scanned=False),
    blinded_by=(Gap.NO_MODEL_CALLS, Gap.NO_RESPONSE_MODEL),
    screen=ModelScreen,
    assess=assess,
)
