"""Converts the times of a sender whose clock is wrong to Fleetlens's clock. It does no I/O.

An offset is the sender's clock minus Fleetlens's, so it is negative for a clock that is behind. A summary
records its senders' offsets, by service. `clock_detection.py` finds them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fleetlens_core.clock import DAY, MINUTE, SECOND
from fleetlens_core.model.dimensions import SENT_FROM
from fleetlens_core.model.run import CLOCK_OFFSET, Run
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step

TOLERANCE = 2 * MINUTE
"""Clocks that differ by less count as the same. Batching, retries and tail samplers cause such delays."""

# An upstream queue can hold spans for this long, and findings of this age still count as live.
_LONGEST_DELAY = 30 * MINUTE
_LONGEST_RUN = 30 * DAY  # if a corrected start is still older than this, the clock was not the cause


class Sender(NamedTuple):
    """The spans of one trace that are assumed to share a clock."""

    trace_id: str
    service: str
    node: str
    implausible: bool
    """Spans with impossible times are a separate sender, so that one of them cannot shift the others."""


class Arrival(NamedTuple):
    offset: int
    """The span's end time, as it was sent, minus the time at which it was received."""
    received_at: int


def _sender(step: Step) -> Sender:
    labels = step.resource_labels
    return Sender(step.trace_id, labels.get("service", ""), labels.get("node", ""), bool(step.sent_end))


def _offset(step: Step) -> int:
    return (step.sent_end or step.ended_at) - step.received_at


def wrong_clocks(steps: Sequence[Step]) -> dict[Sender, Arrival]:
    """For each sender that seems to have a wrong clock, return the arrival of its least delayed span."""
    suspects = {step.trace_id for step in steps if step.received_at and abs(_offset(step)) > TOLERANCE}
    suspects -= {step.trace_id for step in steps if SENT_FROM in step.resource_labels} if suspects else set()
    newest: dict[Sender, Arrival] = {}
    for step in steps if suspects else ():
        if step.received_at and step.trace_id in suspects:
            sender, arrival = _sender(step), Arrival(_offset(step), step.received_at)
            newest[sender] = max(newest.get(sender, arrival), arrival)
    return {sender: arrival for sender, arrival in newest.items() if abs(arrival.offset) > TOLERANCE}


def matching(offset: int, known: Iterable[int]) -> int | None:
    """Return the nearest known offset, if it is near enough to be the same clock."""
    nearest = min(known, key=lambda each: abs(each - offset), default=None)
    return nearest if nearest is not None and abs(nearest - offset) <= TOLERANCE else None


def is_corrected(offset: float) -> bool:
    """Return False if the clock is only a little behind, because a slow queue looks the same."""
    return not -_LONGEST_DELAY < offset <= 0


def corrected(offsets: Mapping[str, int]) -> dict[str, int]:
    return {service: offset for service, offset in offsets.items() if is_corrected(offset)}


def recorded_offsets(run: Run | None) -> dict[str, int]:
    measures = run.measures.items() if run else ()
    return {
        name.removeprefix(CLOCK_OFFSET): round(seconds * 1000) * (SECOND // 1000)
        for name, seconds in measures
        if name.startswith(CLOCK_OFFSET)
    }


def as_measures(offsets: Mapping[str, int]) -> dict[str, float]:
    return {CLOCK_OFFSET + service: offset / SECOND for service, offset in offsets.items()}


def whole_milliseconds(offset: int) -> int:
    """Round an offset so that a summary can store it exactly. Round up, so no span ends after it arrived."""
    return offset + -offset % (SECOND // 1000)


def on_our_clock(
    steps: Sequence[Step], scores: Sequence[Score], offsets: Mapping[str, int]
) -> tuple[Sequence[Step], Sequence[Score]]:
    """Return one trace's steps and scores, with each sender's offset subtracted from its times."""
    if not (offsets := corrected(offsets)):
        return steps, scores
    shifts = {sender: matching(each.offset, offsets.values()) for sender, each in wrong_clocks(steps).items()}
    # A clock may be fixed in the middle of a run. The export requests after that need no correction.
    senders = [_sender(step) for step in steps]
    newest: dict[tuple[Sender, int], int] = {}
    for step, sender in zip(steps, senders, strict=True):
        request, offset = (sender, step.received_at), _offset(step)
        newest[request] = max(newest.get(request, offset), offset)
    moved = []
    windows: dict[int, tuple[int, int]] = {}
    for step, sender in zip(steps, senders, strict=True):
        shift = shifts.get(sender)
        start, end = (step.sent_start, step.sent_end) if step.sent_end else (step.started_at, step.ended_at)
        on_time = abs(newest[sender, step.received_at]) <= TOLERANCE
        if (
            shift is None
            or on_time
            or not step.received_at
            or start - shift < step.received_at - _LONGEST_RUN
        ):
            moved.append(step)
            continue
        moved.append(replace(step, started_at=start - shift, ended_at=end - shift))
        first, last = windows.get(shift, (start, end))
        windows[shift] = min(first, start), max(last, end)
    return moved, [_moved_score(score, windows) for score in scores]


def _moved_score(score: Score, windows: Mapping[int, tuple[int, int]]) -> Score:
    """Correct a score only if it is dated within the corrected spans. A grader has its own clock."""
    for shift, (first, last) in windows.items():
        if first <= score.scored_at <= last + SECOND:
            return replace(score, scored_at=score.scored_at - shift)
    return score
