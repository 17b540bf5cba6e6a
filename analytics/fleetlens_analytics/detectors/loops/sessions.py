"""The detector's part in finding a loop whose rounds are the separate traces of one session.

Each run's summary says what the run did, as hashes. `session_job` compares them, and sends back a note.
"""

import zlib

import msgspec

from fleetlens_analytics.detectors.loops.lanes import content, tokens_of
from fleetlens_analytics.detectors.loops.moves import MODEL_CALL, moves_in
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import SECOND
from fleetlens_core.model.digest import Mark, sketch_of, words
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.loop import Pattern, SessionRound
from fleetlens_core.model.step import Step

SESSION_LOOP = "session_loop"
"""The kind of note whose value is a `SessionLoop`."""


class SessionLoop(msgspec.Struct, kw_only=True):
    rounds: int = 0
    """How many traces have done the same, this one included. With 0, an earlier note is taken back."""
    confirmed: bool = False
    onset: int = 0


def session_round(steps: list[Step]) -> SessionRound | None:
    """Return None if the spans do not show enough to compare this run with another."""
    if not any(step.content for step in steps):
        return None
    moves = list(moves_in(steps))
    calls = [move for move in moves if not move.is_reply and move.name != MODEL_CALL]
    if any(move.action is None for move in calls):
        return None
    # Where each model call is a trace of its own, a tool's result shows only in the next call's input.
    first, last = content(steps[0]), content(steps[-1])
    results = [each.result for each in first.returns if each.result]
    did = {repr((move.name, move.action, move.outcome)) for move in calls}
    did |= {repr(each.loose or each.fingerprint) for each in results}
    marks = {mark for move in calls for mark in move.marks}.union(*(each.marks for each in results))
    if last.arguments and not last.result:
        did.add(repr(last.arguments.fingerprint))
    prompt = first.prompt or first.task
    if not did and not (prompt and last.output):
        return None
    told = [*results, *(move.result for move in calls), last.output]
    return SessionRound(
        did=zlib.crc32("".join(sorted(did)).encode()),
        asked=prompt.fingerprint if prompt else None,
        said=last.output.fingerprint if last.output else None,
        words=sketch_of(set().union(*map(words, filter(None, told)))),
        failed=not marks.isdisjoint((Mark.ERROR, Mark.FAILED, Mark.REJECTED)),
        waiting=not marks.isdisjoint((Mark.PENDING, Mark.WAITS)),
        outage=Mark.OUTAGE in marks,
    )


def session_finding(view: RunView, steps: list[Step]) -> Finding | None:
    notes = (note for note in view.notes if note.kind == SESSION_LOOP)
    note = max(notes, key=lambda note: note.batch_id, default=None)
    if note is None or not steps or not (loop := msgspec.convert(note.value, SessionLoop)).rounds:
        return None
    run = view.run
    counted = [call for call in view.calls if call.input_tokens is not None or call.output_tokens is not None]
    return Finding(
        id=finding_id(Kind.LOOP, run.trace_id, Pattern.SESSION),
        kind=Kind.LOOP,
        summary=f"{loop.rounds} traces of this session have done much the same, with the same results.",
        detected_at=run.ended_at,
        confidence=Confidence.HIGH if loop.confirmed else Confidence.LOW,
        informational=not loop.confirmed,
        onset=loop.onset,
        subject=Pattern.SESSION.value,
        wasted_usd=run.cost_usd,
        span_id=steps[0].span_id,
        evidence={
            "pattern": Pattern.SESSION.value,
            "steps": list(dict.fromkeys(tool.tool or tool.name for tool in view.tools[:12])),
            "rounds": loop.rounds,
            "first_span_id": steps[0].span_id,
            "round_span_ids": [],
            "confirmed_at": run.ended_at if loop.confirmed else None,
            "wasted_tokens": sum(map(tokens_of, counted)) if counted else None,
            "wasted_usd": run.cost_usd,
            "wasted_seconds": round((run.ended_at - run.started_at) / SECOND, 3),
        },
    )
