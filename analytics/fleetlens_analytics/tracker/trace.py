"""All that has arrived for one trace."""

from dataclasses import dataclass, field

import msgspec
from msgspec.structs import astuple, replace

from fleetlens_core.rows.finding import Finding
from fleetlens_core.rows.note import ERASED, Note
from fleetlens_core.rows.run import Run
from fleetlens_core.rows.score import Score
from fleetlens_core.rows.step import Step, StepKind


@dataclass(slots=True)
class Trace:
    """Adding a fact twice changes no count."""

    id: str
    first_seen: int = 0
    last_seen: int = 0
    first_batch: str = ""
    last_batch: str = ""
    spans: dict[str, Step] = field(default_factory=dict)
    logs: dict[bytes, Step] = field(default_factory=dict)
    scores: dict[tuple[object, ...], Score] = field(default_factory=dict)
    notes: dict[tuple[str, str, str], Note] = field(default_factory=dict)
    written: Run | None = None
    findings: dict[str, Finding] = field(default_factory=dict)
    """The summary and its findings as they stand in the store."""
    indexed: bool = False
    frozen: bool = False
    """Some of its steps have expired, so only scores can change it."""

    @property
    def size(self) -> int:
        return len(self.spans) + len(self.logs) + len(self.scores) + len(self.notes)

    @property
    def erased(self) -> bool:
        return any(note.kind == ERASED for note in self.notes.values())

    def add_step(self, step: Step, arrived_at: int) -> None:
        if self.frozen:
            return
        if step.kind is StepKind.LOG:
            self.logs[msgspec.msgpack.encode(replace(step, batch_id=""))] = step
        elif (earlier := self.spans.get(step.span_id)) is None:
            self.spans[step.span_id] = step
            self.last_seen = max(self.last_seen, arrived_at)
        elif step.ended_at > earlier.ended_at:
            self.spans[step.span_id] = step
        self.first_seen = self.first_seen or arrived_at
        # Repeats widen the range too: a batch that was refused part way has steps but no hot spans.
        if step.batch_id > self.last_batch:
            self.last_batch = step.batch_id
        if step.batch_id < self.first_batch or not self.first_batch:
            self.first_batch = step.batch_id

    def add_score(self, score: Score) -> None:
        self.scores[astuple(score)] = score

    def add_note(self, note: Note) -> None:
        self.notes[note.kind, note.key, note.batch_id] = note

    def current_notes(self) -> list[Note]:
        latest = {identity[:2]: self.notes[identity] for identity in sorted(self.notes)}
        return list(latest.values())
