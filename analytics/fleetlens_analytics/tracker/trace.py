"""All that has arrived for one trace."""

from dataclasses import dataclass, field

import msgspec
from msgspec.structs import astuple, replace

from fleetlens_analytics.detectors.signs import Signs
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.note import ERASED, Note
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step, StepKind

_pack = msgspec.msgpack.Encoder().encode
_unpack_step = msgspec.msgpack.Decoder(Step).decode
_unpack_run = msgspec.msgpack.Decoder(Run).decode

# Python's own bytes, with the entries that the tracker's tables have for each.
_TRACE_BYTES, _STEP_BYTES, _FACT_BYTES, _FINDING_BYTES = 2000, 150, 700, 4000


@dataclass(slots=True)
class Trace:
    """Adding a fact twice changes no count. Steps and the summary are packed, at a fifth of their size."""

    id: str
    first_seen: int = 0
    last_seen: int = 0
    first_batch: str = ""
    last_batch: str = ""
    spans: dict[str, bytes] = field(default_factory=dict)
    logs: set[bytes] = field(default_factory=set)
    step_bytes: int = 0
    released: int = 0
    """About how many steps it has, if they are only in the store."""
    rooted: bool = False
    """A span that may be its root has arrived."""
    signs: Signs = field(default_factory=Signs)
    scores: dict[tuple[object, ...], Score] = field(default_factory=dict)
    notes: dict[tuple[str, str, str], Note] = field(default_factory=dict)
    _written: bytes = b""
    findings: dict[str, Finding] = field(default_factory=dict)
    """As they stand in the store."""
    indexed: bool = False
    frozen: bool = False
    """Some of its steps have expired, so only scores can change it."""
    rests_until: int = 0

    @property
    def size(self) -> int:
        return len(self.spans) + len(self.logs) + self.released + len(self.scores) + len(self.notes)

    @property
    def other_bytes(self) -> int:
        """The memory that it takes besides `step_bytes`."""
        facts = len(self.scores) + len(self.notes)
        return _TRACE_BYTES + len(self._written) + facts * _FACT_BYTES + len(self.findings) * _FINDING_BYTES

    @property
    def erased(self) -> bool:
        return bool(self.notes) and any(note.kind == ERASED for note in self.notes.values())

    @property
    def written(self) -> Run | None:
        """A copy of the summary as it stands in the store."""
        return _unpack_run(self._written) if self._written else None

    @written.setter
    def written(self, run: Run) -> None:
        self._written = _pack(run)

    def steps(self) -> list[Step]:
        return [*map(_unpack_step, self.spans.values()), *map(_unpack_step, self.logs)]

    def add_step(self, step: Step, arrived_at: int) -> bool:
        """Whether it may be news."""
        if self.frozen:
            return False
        self.first_seen = self.first_seen or arrived_at
        # Repeats widen the range too: a batch that was refused part way has steps but no hot spans.
        batch_id = step.batch_id
        if batch_id > self.last_batch:
            self.last_batch = batch_id
        if batch_id < self.first_batch or not self.first_batch:
            self.first_batch = batch_id
        is_span = step.kind is not StepKind.LOG
        if is_span and step.span_id not in self.spans:
            self.last_seen = max(self.last_seen, arrived_at)
            self.rooted = self.rooted or step.parent_remote or not step.parent_span_id
        if self.released:
            self.released += 1
            return True
        if not is_span:
            packed = _pack(replace(step, batch_id=""))
            if packed in self.logs:
                return False
            self.logs.add(packed)
        elif (earlier := self.spans.get(step.span_id)) is None:
            packed = self.spans[step.span_id] = _pack(step)
        elif step.ended_at > _unpack_step(earlier).ended_at:
            packed = self.spans[step.span_id] = _pack(step)
            self.step_bytes -= len(earlier) + _STEP_BYTES
        else:
            return False
        self.step_bytes += len(packed) + _STEP_BYTES
        return True

    def release_steps(self) -> None:
        self.released += len(self.spans) + len(self.logs)
        self.spans, self.logs, self.step_bytes = {}, set(), 0

    def add_score(self, score: Score) -> None:
        self.scores[astuple(score)] = score

    def add_note(self, note: Note) -> None:
        self.notes[note.kind, note.key, note.batch_id] = note

    def current_notes(self) -> list[Note]:
        latest = {identity[:2]: self.notes[identity] for identity in sorted(self.notes)}
        return list(latest.values())
