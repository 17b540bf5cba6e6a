"""The same error, met again and again although the agent varies what it tries."""

from collections.abc import Hashable, Iterator

from fleetlens_analytics.detectors.loops.loop import Loop
from fleetlens_analytics.detectors.loops.moves import Move
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step
from fleetlens_core.settings.loops import LoopSettings


def find(moves: list[Move], lane: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    """A streak ends when its tool answers otherwise, or another tool does something new."""
    needed = settings.repeats + 2
    streak: list[Move] = []
    made: set[Hashable] = set()
    for move in moves:
        if not move.name:
            continue
        if streak and _error(move) == _error(streak[0]):
            if move.turn != streak[-1].turn:
                streak.append(move)
            continue
        key = (move.name, move.action, move.outcome)
        if not streak or move.name == streak[0].name or move.action is None or key not in made:
            if len(streak) >= needed:
                yield _loop(streak, needed, lane, ongoing=False)
            streak = [move] if _error(move) else []
        made.add(key)
    if len(streak) >= needed:
        yield _loop(streak, needed, lane, ongoing=True)


def find_unchanged_failure(moves: list[Move], lane: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    """Edit and test, where no edit changes how the tests fail. Debugging can go so for a while, so this
    takes twice the rounds, and stands only until the tests say something else."""
    needed = 2 * settings.repeats
    streak: list[Move] = []
    for move in moves:
        if Mark.CHECKS not in move.marks:
            continue
        if Mark.FAILED not in move.marks and Mark.ERROR not in move.marks:
            streak = []
        elif not streak or (move.task, move.outcome) != (streak[0].task, streak[0].outcome):
            streak = [move]
        elif move.turn != streak[-1].turn and move.action == streak[0].action:
            streak.append(move)
    if len(streak) >= needed:
        loop = _loop(streak, needed, lane, ongoing=True)
        loop.confidence = Confidence.LOW
        yield loop


def _error(move: Move) -> Hashable | None:
    if Mark.ERROR not in move.marks or any(
        mark in move.marks for mark in (Mark.OUTAGE, Mark.WAITS, Mark.PENDING)
    ):
        return None
    return (move.task, move.name, move.outcome)


def _loop(streak: list[Move], needed: int, lane: list[Step], *, ongoing: bool) -> Loop:
    return Loop(
        pattern=Pattern.SAME_ERROR,
        subject=streak[0].name,
        claim=f"{streak[0].name} failed {{rounds}} times in a row with the same error",
        rounds=[[move.step] for move in streak],
        decisive=streak[needed - 1].step,
        lane=lane,
        ongoing=ongoing,
    )
