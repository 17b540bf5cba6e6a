"""Collects the steps, scores and notes that have arrived for one trace."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import islice

import msgspec
from msgspec.structs import replace

from fleetlens_core.model.finding import Finding
from fleetlens_core.model.note import ERASED, Note
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step, StepKind

_pack = msgspec.msgpack.Encoder().encode
_unpack_step = msgspec.msgpack.Decoder(Step).decode
_unpack_run = msgspec.msgpack.Decoder(Run).decode

# The memory overhead of each object in Python, including its entries in the tracker's dictionaries.
_TRACE_BYTES, _STEP_BYTES, _SCORE_OR_NOTE_BYTES, _FINDING_BYTES = 2000, 150, 700, 4000


@dataclass(slots=True)
class Trace:
    """Adding the same step, score or note twice changes no count.

    The steps and the summary are packed with MessagePack, which takes a fifth of the memory.
    """

    id: str
    first_seen: int = 0
    last_seen: int = 0
    first_batch: str = ""
    last_batch: str = ""
    spans: dict[str, bytes] = field(default_factory=dict)
    """In order of arrival."""
    _latest_ends: "array[int]" = field(default_factory=lambda: array("q"))
    """For each span, the latest end time of that span and of those that arrived before it."""
    logs: set[bytes] = field(default_factory=set)
    step_bytes: int = 0
    released_steps: int = 0
    """If the steps were released to save memory, roughly how many the store holds. Otherwise 0."""
    may_have_root: bool = False
    """A span with no parent, or with a remote parent, has arrived."""
    scores: dict[bytes, Score] = field(default_factory=dict)
    notes: dict[tuple[str, str, str], Note] = field(default_factory=dict)
    _summary: bytes = b""
    findings: dict[str, Finding] = field(default_factory=dict)
    """The findings that were last written, by id."""
    steps_expired: bool = False
    """Some steps have expired from the store, so only scores can still change the summary."""
    revised_spans: int = 0
    """How many spans the summary covers. It is 0 if anything but new spans has come since."""
    size_when_whole: int = 0
    """`size` when the whole trace was last assembled."""
    fired_screen: bool = False
    """True if a screen has fired since then."""

    @property
    def size(self) -> int:
        """The number of steps, scores and notes."""
        return len(self.spans) + len(self.logs) + self.released_steps + len(self.scores) + len(self.notes)

    @property
    def other_bytes(self) -> int:
        """The memory that the trace uses in addition to `step_bytes`."""
        scores_and_notes = (len(self.scores) + len(self.notes)) * _SCORE_OR_NOTE_BYTES
        return _TRACE_BYTES + len(self._summary) + scores_and_notes + len(self.findings) * _FINDING_BYTES

    @property
    def erased(self) -> bool:
        return bool(self.notes) and any(note.kind == ERASED for note in self.notes.values())

    @property
    def summary(self) -> Run | None:
        """A copy of the summary that was last written."""
        return _unpack_run(self._summary) if self._summary else None

    @summary.setter
    def summary(self, run: Run) -> None:
        self._summary = _pack(run)

    def steps(self) -> list[Step]:
        return [*map(_unpack_step, self.spans.values()), *map(_unpack_step, self.logs)]

    def spans_between(self, first: int, end: int) -> list[Step]:
        """Return some of the latest spans, by their positions in the order of arrival."""
        count = len(self.spans)
        return [*map(_unpack_step, islice(reversed(self.spans.values()), count - end, count - first))][::-1]

    def first_span_to_end_after(self, instant: int) -> int:
        return bisect_right(self._latest_ends, instant)

    def require_whole(self) -> None:
        """Make the next revision assemble the whole trace, and not only its tail."""
        self.revised_spans = 0

    def add_step(self, step: Step, arrived_at: int) -> bool:
        """Return True if the step was not seen before, or if released steps make that impossible to tell."""
        if self.steps_expired:
            return False
        self.first_seen = self.first_seen or arrived_at
        # A repeat widens the batch range too. The earlier batch may have failed after storing the step but
        # before storing its span.
        batch_id = step.batch_id
        if batch_id > self.last_batch:
            self.last_batch = batch_id
        if batch_id < self.first_batch or not self.first_batch:
            self.first_batch = batch_id
        is_span = step.kind is not StepKind.LOG
        if is_span and step.span_id not in self.spans:
            self.last_seen = max(self.last_seen, arrived_at)
            self.may_have_root = self.may_have_root or step.parent_remote or not step.parent_span_id
        if self.released_steps:
            self.released_steps += 1
            return True
        if not is_span:
            packed = _pack(replace(step, batch_id=""))
            if packed in self.logs:
                return False
            self.logs.add(packed)
        elif (earlier := self.spans.get(step.span_id)) is None:
            packed = self.spans[step.span_id] = _pack(step)
            ends = self._latest_ends
            ends.append(step.ended_at if not ends or step.ended_at > ends[-1] else ends[-1])
        elif step.ended_at > _unpack_step(earlier).ended_at:
            packed = self.spans[step.span_id] = _pack(step)
            self.step_bytes -= len(earlier) + _STEP_BYTES
            self.require_whole()
        else:
            return False
        self.step_bytes += len(packed) + _STEP_BYTES
        return True

    def release_steps(self) -> None:
        self.released_steps += len(self.spans) + len(self.logs)
        self.spans, self.logs, self.step_bytes = {}, set(), 0
        del self._latest_ends[:]
        self.require_whole()

    def add_score(self, score: Score) -> None:
        self.scores[_pack(score)] = score
        self.require_whole()

    def add_note(self, note: Note) -> None:
        self.notes[note.kind, note.key, note.batch_id] = note
        self.require_whole()

    def current_notes(self) -> list[Note]:
        """Return the latest note of each kind and key."""
        latest = {identity[:2]: self.notes[identity] for identity in sorted(self.notes)}
        return list(latest.values())
