"""Decides which kind of stall a move is, when its result is one that the run has had before."""

import re
from collections.abc import Set
from enum import Flag, auto

from fleetlens_analytics.detectors.loops.evidence import Stall
from fleetlens_analytics.detectors.loops.lanes import content
from fleetlens_analytics.detectors.loops.moves import FAILURES, Move, Shown
from fleetlens_core.clock import SECOND
from fleetlens_core.model.digest import PARAGRAPH, Mark

# A shorter gap between steps may be a framework's own work. A longer one is the agent choosing to wait.
_PAUSE = 2 * SECOND
# A tool or a model call with no span also leaves a gap, so where waiting is unlikely it takes this much.
_LONG_PAUSE = 10 * SECOND
_BACK_OFF = SECOND * 9 // 10  # a service that asks for a wait asks for a second or more
_BACK_OFF_GROWTH = 1.5
_STATUS_CHARS = 400  # a longer result is a document, and not the state of something
_LABEL_CHARS = 40  # a shorter reply may be a label, which many separate items or votes can share
_FINISHED = frozenset((Mark.OK, Mark.ENDED, Mark.APPROVED))
# Things that an agent can wait for. Orders, accounts and services are left out: their status may never
# change.
_JOB = "job|task|build|export|import|operation|deploy|batch|pipeline|workflow|render|upload"
_JOB_STATUS_TOOL = re.compile(rf"(?=.*(?:{_JOB})).*(?:status|state|progress)", re.IGNORECASE)


class Event(Flag):
    """What can happen between two moves that have the same result."""

    NEW_PROMPT = auto()
    NEW_NUMBERS = auto()
    NEW_RESULT = auto()
    SMALL_CHANGE = auto()
    """A repeated call got a result with a word or two changed. That may be a counter, or only an id."""
    NEW_WORK = auto()
    """The run changed something, in a way that it had not before."""
    MAYBE_WORK = auto()
    """A new call got an old answer, which may be an acknowledgement in words that are not recognised."""
    NEW_REPLY = auto()
    REWORDED_REPLY = auto()
    SUMMARY = auto()
    """The history was replaced by a summary, so the model has forgotten what it read."""
    SLEEP = auto()
    PENDING = auto()
    """The run was told that a job is still running."""
    PAUSE = auto()
    LONG_PAUSE = auto()
    OUTAGE = auto()


PROGRESS = Event.NEW_PROMPT | Event.NEW_RESULT | Event.NEW_WORK
_MAYBE_PROGRESS = Event.NEW_NUMBERS | Event.SMALL_CHANGE | Event.MAYBE_WORK | Event.NEW_REPLY


def events_before(move: Move, *, has_model_calls: bool) -> list[Event]:
    """Return what the move itself shows about the time that led up to its result."""
    found = {
        Event.NEW_PROMPT: move.shown is Shown.SOMETHING_NEW,
        Event.NEW_NUMBERS: move.shown is Shown.NEW_NUMBERS,
        Event.SUMMARY: move.summarises,
        Event.SLEEP: Mark.WAITS in move.marks,
        Event.PENDING: _is_pending(move),
        Event.PAUSE: move.pause >= (_PAUSE if has_model_calls else _LONG_PAUSE) or _only_waits(move),
        Event.LONG_PAUSE: move.pause >= _LONG_PAUSE,
        Event.OUTAGE: Mark.OUTAGE in move.marks,
    }
    return [event for event, happened in found.items() if happened]


def same_call_stall(move: Move, earlier: Move, since: Event) -> Stall | None:
    """Judge a call that equals `earlier` and got the same result. None means that it is no stall."""
    if Event.NEW_PROMPT in since or _backs_off(move, earlier, since):
        return None
    if since & PROGRESS:
        # Looking at the same thing between other work is normal, unless it is a failure that stays.
        if not move.failed or move.outcome is None or Mark.NOT_FOUND in move.marks:
            return None
        return Stall.STILL_FAILING if Event.NEW_RESULT in since else Stall.NOT_FIXED
    if Mark.OUTAGE in move.marks:
        return Stall.NO_BACK_OFF
    is_short = move.result is None or move.result.chars <= _STATUS_CHARS
    is_status = is_short and not move.failed and Event.SUMMARY not in since
    if Event.SMALL_CHANGE in since and not since & (Event.PENDING | Event.SLEEP):
        return Stall.STILL_FAILING if move.failed else Stall.UNCLEAR
    if _waits(move, since, is_status=is_status):
        return Stall.WAITING
    if move.failed:
        return Stall.REPEATED
    moved_unseen = is_status and Mark.NAVIGATES in move.marks
    passes_again = Mark.CHECKS in move.marks  # that is how a flaky test is shown to be fixed
    if move.outcome is None or moved_unseen or passes_again or since & _MAYBE_PROGRESS:
        return Stall.UNCLEAR
    is_final = not is_status or not move.marks.isdisjoint((Mark.SEARCHES, Mark.EDITS, Mark.ENDED))
    return Stall.REPEATED if is_final else Stall.MAYBE_STATUS


def other_call_stall(move: Move, earlier: Move, since: Event) -> Stall | None:
    """Judge a call to the same tool as `earlier`, with other arguments but the same result."""
    if since & PROGRESS or is_work(move.marks) or _backs_off(move, earlier, since):
        return None
    if _waits(move, since, is_status=False):
        return Stall.WAITING
    if move.next_item or Mark.OUTAGE in move.marks or since & _MAYBE_PROGRESS:
        return Stall.UNCLEAR
    if is_failure(move):
        return Stall.SAME_ERROR
    if move.result and move.result.chars > PARAGRAPH and not move.failed:
        return Stall.NOTHING_FOUND  # the same page
    looks_up = not move.marks.isdisjoint((Mark.SEARCHES, Mark.NOT_FOUND, Mark.EMPTY))
    return Stall.NOTHING_FOUND if looks_up and Mark.BY_ID not in move.marks else Stall.UNCLEAR


def same_reply_stall(move: Move, earlier: Move, since: Event) -> Stall | None:
    """Judge a reply that equals `earlier`, or is empty like it."""
    if since & (PROGRESS | Event.SMALL_CHANGE | Event.NEW_REPLY):
        return None
    is_label = move.result is not None and move.result.chars < _LABEL_CHARS
    if _may_have_other_input(move, earlier) or since & (Event.REWORDED_REPLY | Event.NEW_NUMBERS):
        return None if is_label else Stall.UNCLEAR  # the model may be answering something new each time
    if since & (Event.SLEEP | Event.PENDING | Event.LONG_PAUSE):
        return Stall.WAITING
    return Stall.SAME_LABEL if is_label and is_sample(move, earlier) else Stall.REPEATED


def _may_have_other_input(move: Move, earlier: Move) -> bool:
    """The item of a batch may be anywhere in the input. A conversation only adds to its messages."""
    now, then = content(move.step), content(earlier.step)
    is_swapped = len(now.messages) <= len(then.messages) and not set(now.messages) <= set(then.messages)
    return not now.messages or is_swapped or now.task != then.task


def is_sample(move: Move, earlier: Move) -> bool:
    """Return True if two replies answer exactly the same input, as the samples for a vote do."""
    return move.is_reply and content(move.step).messages == content(earlier.step).messages


def is_failure(move: Move) -> bool:
    """An error that says "not found" is no failure here, because it can be a look-up's right answer."""
    return Mark.NOT_FOUND not in move.marks and not move.marks.isdisjoint((Mark.ERROR, Mark.FAILED))


def is_work(marks: Set[str]) -> bool:
    """Return True if a call with these marks changed something. New arguments are then progress."""
    acknowledged = Mark.OK in marks and Mark.SEARCHES not in marks
    went_through = FAILURES.isdisjoint(marks) and Mark.OUTAGE not in marks
    return went_through and (Mark.EDITS in marks or acknowledged or Mark.APPROVED in marks)


def _backs_off(move: Move, earlier: Move, since: Event) -> bool:
    """Return True if the run waits for a service that is down. The wait may be inside the tool's span."""
    took, before = (each.step.ended_at - each.step.started_at for each in (move, earlier))
    slows_down = took >= max(_PAUSE, _BACK_OFF_GROWTH * before)
    waited = move.pause >= _BACK_OFF or bool(since & (Event.PAUSE | Event.SLEEP))
    return Event.OUTAGE in since and (slows_down or waited)


def _waits(move: Move, since: Event, *, is_status: bool) -> bool:
    if since & (Event.LONG_PAUSE | Event.SLEEP) or Mark.PENDING in move.marks:
        return True
    paused = _takes_long(move) or Event.PAUSE in since
    return (Event.PENDING in since and not move.failed) or (is_status and paused)


def _only_waits(move: Move) -> bool:
    """A call that takes long and says next to nothing is a sleep, whatever the tool is named."""
    is_remark = move.result is not None and move.result.chars < _LABEL_CHARS
    return is_remark and not move.failed and Mark.OUTAGE not in move.marks and _takes_long(move)


def _takes_long(move: Move) -> bool:
    return move.step.ended_at - move.step.started_at >= _LONG_PAUSE


def _is_pending(move: Move) -> bool:
    """There are too many words for "running" to list, so a job's status counts unless it says "finished"."""
    if Mark.PENDING in move.marks:
        return True
    return (
        not move.failed and _FINISHED.isdisjoint(move.marks) and bool(_JOB_STATUS_TOOL.match(move.name[:100]))
    )
