"""The `split_leak` detector: the same task appears under two values of `dataset.split`."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.detectors.repeated.input_index import Input, InputIndex
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Digest, similarity
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.incident import Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.note import Note
from fleetlens_core.queries.summaries.labelled_runs import SPLIT_LABEL, LabelledRun
from fleetlens_core.settings import Settings

KIND = Kind.SPLIT_LEAK
MAX_TASKS = 100_000

_UNRELATED = 0.3  # with a lower share of words in common, a shared task id may just be a row number
_MAX_SPLITS = 200
_MAX_REPORTED = 100_000
_MAX_UNCONFIRMED = 200
_RECHECKS = 20  # times to recheck a match of inputs, as new inputs may show that it is only a template
_SENTENCES = {
    "task_id": "The task {task} is in both {splits}.",
    "task_id_only": "The task id {task} is in both {splits}, but with different inputs."
    " The id may be a row number.",
    "same_input": "The run's first input is in both {splits}. This is a heuristic: it may be a fixed prompt.",
    "similar_input": "The run's first input has a near-duplicate across {splits}. This is a heuristic:"
    " compare the two.",
}


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    run = view.run
    if SPLIT_LABEL not in run.labels:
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
    splits = " and ".join(sorted((run.labels[SPLIT_LABEL], leak["other_split"])))
    task, heuristic = run.labels.get("task_id"), leak["match"] != "task_id"
    return Finding(
        id=finding_id(KIND, run.trace_id),
        kind=KIND,
        summary=_SENTENCES[leak["match"]].format(task=task, splits=splits),
        detected_at=run.ended_at,
        evidence={**leak, "split": run.labels[SPLIT_LABEL], "task_id": task, "heuristic": heuristic},
        confidence=Confidence.HIGH if leak["match"] in ("task_id", "same_input") else Confidence.LOW,
        subject=splits,
        examples=[leak["other_trace_id"]],
    )


class _TaskRun(NamedTuple):
    trace_id: str
    split: str
    task_id: str
    input: Input | None


class SplitIndex:
    """The latest tasks. A task belongs to the split it was first seen in. Its runs in others are leaks."""

    def __init__(self, earlier: Iterable[LabelledRun] = (), max_tasks: int = MAX_TASKS) -> None:
        """`earlier` are runs from before a restart. They are indexed but not reported."""
        self._max_tasks = max_tasks
        self._inputs = InputIndex()
        self._first_runs: dict[str, _TaskRun] = {}
        self._arrival: dict[Input, int] = {}  # the order in which inputs were first seen
        self._by_split: dict[str, OrderedDict[str | Input, None]] = {}
        self._arrivals = 0
        self._reported: OrderedDict[str, None] = OrderedDict()
        self._unconfirmed: dict[_TaskRun, int] = {}  # the number of rechecks left
        for run in earlier:
            if self._has_room(run):
                self._add(run)

    def observe(self, runs: list[LabelledRun]) -> list[Note]:
        arrivals = self._arrivals
        # Index all the runs before checking any, so that templates are recognised from the whole batch.
        seen = [(run, self._add(run)) for run in runs if self._has_room(run)]
        notes = list(self._withdrawals()) if self._arrivals > arrivals else []
        leaks: dict[tuple[str, str, Input | None], dict[str, Any] | None] = {}
        for run, task_run in seen:
            if KIND in run.finding_kinds or run.trace_id in self._reported or len(self._by_split) < 2:
                continue
            if task_run[1:] not in leaks:
                leaks[task_run[1:]] = self._find_leak(task_run)
            if leak := leaks[task_run[1:]]:
                notes.append(Note(trace_id=run.trace_id, kind=KIND, value=leak))
                self._reported[run.trace_id] = None
                if leak["match"].endswith("input") and len(self._unconfirmed) < _MAX_UNCONFIRMED:
                    self._unconfirmed[task_run] = _RECHECKS
        self._evict()
        return notes

    def _has_room(self, run: LabelledRun) -> bool:
        return len(self._by_split) < _MAX_SPLITS or _split(run) in self._by_split

    def _add(self, run: LabelledRun) -> _TaskRun:
        split, task_id = _split(run), run.labels.get("task_id", "")
        digest = run.details.get(KIND)
        text = self._inputs.add(msgspec.convert(digest, Digest)) if digest else None
        task_run = _TaskRun(run.trace_id, split, task_id, text)
        entries = self._by_split.setdefault(split, OrderedDict())
        if task_id and task_id not in self._first_runs:
            self._first_runs[task_id], entries[task_id] = task_run, None
        if text:
            if text not in self._arrival:
                self._arrivals += 1
                self._arrival[text], entries[text] = self._arrivals, None
            text.generic |= text.runs.setdefault(split, (run.trace_id, task_id))[1] not in ("", task_id)
        return task_run

    def _find_leak(self, task_run: _TaskRun) -> dict[str, Any] | None:
        _, split, task_id, text = task_run
        if (first_run := self._first_runs.get(task_id)) and first_run.split != split:
            different = (
                text and first_run.input and similarity(text.digest, first_run.input.digest) < _UNRELATED
            )
            return _leak("task_id_only" if different else "task_id", first_run.split, first_run.trace_id)
        if text is None or not text.identifies_task or text not in self._arrival:
            return None
        older = (
            each for each in self._inputs.near_duplicates(text) if self._arrival[each] < self._arrival[text]
        )
        for other in (text, *older):
            first, (trace_id, _) = next(iter(other.runs.items()))
            if first != split:
                return _leak("same_input" if other is text else "similar_input", first, trace_id)
        return None

    def _withdrawals(self) -> Iterator[Note]:
        """Recheck recent matches of inputs, and yield an empty note for each that no longer holds."""
        for task_run, rechecks in list(self._unconfirmed.items()):
            self._unconfirmed[task_run] -= 1
            undone = task_run.input in self._arrival and not self._find_leak(task_run)
            if undone:
                yield Note(trace_id=task_run.trace_id, kind=KIND)
            if undone or rechecks == 1:
                del self._unconfirmed[task_run]

    def _evict(self) -> None:
        """Evict from the largest split, so that many training tasks do not push out the test set."""
        for _ in range(len(self._first_runs) + len(self._arrival) - 2 * self._max_tasks):
            gone, _ = max(self._by_split.values(), key=len).popitem(last=False)
            if isinstance(gone, Input):
                self._inputs.remove(gone)
                del self._arrival[gone]
            else:
                del self._first_runs[gone]
        while len(self._reported) > _MAX_REPORTED:
            self._reported.popitem(last=False)


def _split(run: LabelledRun) -> str:
    return run.labels[SPLIT_LABEL].strip().casefold()


def _leak(match: str, split: str, trace_id: str) -> dict[str, Any]:
    return {"match": match, "other_split": split, "other_trace_id": trace_id}


DETECTOR = Detector(
    kind=KIND,
    title="Tasks appear in more than one data set split",
    highest_severity=Severity.WARNING,
    rate=RateMetric("split_leak_rate", scanned=False),
    blinded_by=(Gap.NO_SPLIT, Gap.NO_TASK_IDENTITY),
    assess=assess,
)
