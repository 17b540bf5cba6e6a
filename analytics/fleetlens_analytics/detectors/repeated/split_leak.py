"""`split_leak`: one task under two values of `dataset.split`."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.detectors.repeated.closed import Closed
from fleetlens_analytics.detectors.repeated.tasks import Input, Inputs
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Digest, similarity
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.incident import Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.note import Note
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings

LABEL = "dataset_split"
KIND = Kind.SPLIT_LEAK
MOST_TASKS = 100_000

_UNRELATED = 0.3  # of the words; below this, one id may just be one row number in two files
_MOST_SPLITS = 200
_MOST_NOTED = 100_000
_MOST_DOUBTED = 200
_LOOKS = 20  # at a match of inputs, each after new ones have come that might show it to be a template
_MATCHES = {
    "task_id": "The task {task} is in both {splits}.",
    "task_id_only": "The task id {task} is in both {splits}, but with unlike inputs. It may be a row number.",
    "same_input": "The run's first input is in both {splits}. This is a heuristic: it may be a fixed prompt.",
    "similar_input": "The run's first input has a near-duplicate across {splits}. This is a heuristic:"
    " compare the two.",
}


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    run = view.run
    if LABEL not in run.labels:
        return Assessment(gaps=[Gap.NO_SPLIT.value] if "dataset_hash" in run.labels else [])
    found = Assessment()
    first = next((s.content.task for s in view.steps.values() if s.content and s.content.task), None)
    if first:
        kept = Digest(fingerprint=first.fingerprint, chars=first.chars, sketch=first.sketch)
        found.details[KIND.value] = msgspec.to_builtins(kept)
    elif "task_id" not in run.labels:
        found.gaps.append(Gap.NO_TASK_IDENTITY.value)
    for note in view.notes:
        if note.kind == KIND and note.value:
            found.findings.append(_finding(view, note.value))
    return found


def _finding(view: RunView, leak: dict[str, Any]) -> Finding:
    run = view.run
    splits = " and ".join(sorted((run.labels[LABEL], leak["other_split"])))
    task, heuristic = run.labels.get("task_id"), leak["match"] != "task_id"
    return Finding(
        id=finding_id(KIND, run.trace_id),
        kind=KIND,
        summary=_MATCHES[leak["match"]].format(task=task, splits=splits),
        detected_at=run.ended_at,
        evidence={**leak, "split": run.labels[LABEL], "task_id": task, "heuristic": heuristic},
        confidence=Confidence.HIGH if leak["match"] in ("task_id", "same_input") else Confidence.LOW,
        subject=splits,
        examples=[leak["other_trace_id"]],
    )


class _Sighting(NamedTuple):
    trace_id: str
    split: str
    task_id: str
    input: Input | None


class Splits:
    """A task belongs to the split that it was first seen in. Its runs in any other are leaks."""

    def __init__(self) -> None:
        self._inputs = Inputs()
        self._owners: dict[str, _Sighting] = {}
        self._arrival: dict[Input, int] = {}
        self._held: dict[str, OrderedDict[str | Input, None]] = {}
        self._arrivals = 0
        self._noted: OrderedDict[str, None] = OrderedDict()
        self._doubted: dict[_Sighting, int] = {}

    def remember(self, runs: list[Closed]) -> None:
        for run in runs:
            if self._has_room(run):
                self._add(run)

    def observe(self, runs: list[Closed]) -> list[Note]:
        arrivals = self._arrivals
        # All are indexed before any is judged, so that a template is known from the whole batch.
        seen = [(run, self._add(run)) for run in runs if self._has_room(run)]
        notes = list(self._withdrawals()) if self._arrivals > arrivals else []
        leaks: dict[tuple[str, str, Input | None], dict[str, Any] | None] = {}
        for run, sighting in seen:
            if KIND in run.finding_kinds or run.trace_id in self._noted or len(self._held) < 2:
                continue
            if sighting[1:] not in leaks:
                leaks[sighting[1:]] = self._leak(sighting)
            if leak := leaks[sighting[1:]]:
                notes.append(Note(trace_id=run.trace_id, kind=KIND, value=leak))
                self._noted[run.trace_id] = None
                if leak["match"].endswith("input") and len(self._doubted) < _MOST_DOUBTED:
                    self._doubted[sighting] = _LOOKS
        self._forget()
        return notes

    def _has_room(self, run: Closed) -> bool:
        return len(self._held) < _MOST_SPLITS or _split(run) in self._held

    def _add(self, run: Closed) -> _Sighting:
        split, task_id = _split(run), run.labels.get("task_id", "")
        digest = run.details.get(KIND)
        text = self._inputs.add(msgspec.convert(digest, Digest)) if digest else None
        sighting = _Sighting(run.trace_id, split, task_id, text)
        held = self._held.setdefault(split, OrderedDict())
        if task_id and task_id not in self._owners:
            self._owners[task_id], held[task_id] = sighting, None
        if text:
            if text not in self._arrival:
                self._arrivals += 1
                self._arrival[text], held[text] = self._arrivals, None
            text.generic |= text.runs.setdefault(split, (run.trace_id, task_id))[1] not in ("", task_id)
        return sighting

    def _leak(self, sighting: _Sighting) -> dict[str, Any] | None:
        _, split, task_id, text = sighting
        if (owner := self._owners.get(task_id)) and owner.split != split:
            unlike = text and owner.input and similarity(text.digest, owner.input.digest) < _UNRELATED
            return _leak("task_id_only" if unlike else "task_id", owner.split, owner.trace_id)
        if text is None or not text.telling or text not in self._arrival:
            return None
        twins = (twin for twin in self._inputs.twins(text) if self._arrival[twin] < self._arrival[text])
        for other in (text, *twins):
            first, (trace_id, _) = next(iter(other.runs.items()))
            if first != split:
                return _leak("same_input" if other is text else "similar_input", first, trace_id)
        return None

    def _withdrawals(self) -> Iterator[Note]:
        for sighting, looks in list(self._doubted.items()):
            self._doubted[sighting] -= 1
            undone = sighting.input in self._arrival and not self._leak(sighting)
            if undone:
                yield Note(trace_id=sighting.trace_id, kind=KIND)
            if undone or looks == 1:
                del self._doubted[sighting]

    def _forget(self) -> None:
        """From the largest split, so that a flood of training tasks does not push out the test set."""
        for _ in range(len(self._owners) + len(self._arrival) - 2 * MOST_TASKS):
            gone, _ = max(self._held.values(), key=len).popitem(last=False)
            if isinstance(gone, Input):
                self._inputs.remove(gone)
                del self._arrival[gone]
            else:
                del self._owners[gone]
        while len(self._noted) > _MOST_NOTED:
            self._noted.popitem(last=False)


def _split(run: Closed) -> str:
    return run.labels[LABEL].strip().casefold()


def _leak(match: str, split: str, trace_id: str) -> dict[str, Any]:
    return {"match": match, "other_split": split, "other_trace_id": trace_id}


DETECTOR = Detector(
    kind=KIND,
    title="Tasks appear in more than one data set split",
    highest_severity=Severity.WARNING,
    rate=RateMetric("split_leak_rate", scanned=False),
    needs=(Gap.NO_SPLIT, Gap.NO_TASK_IDENTITY),
    assess=assess,
)
