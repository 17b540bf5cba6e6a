"""Repeats and cycles: a stretch of moves in which nothing new is tried and nothing new is learned.

The moves need not keep one order. A stretch of n moves, d of them distinct, has gone round n / d times.
"""

from collections import Counter
from collections.abc import Hashable, Iterator

from fleetlens_analytics.detectors.loops.loop import Loop
from fleetlens_analytics.detectors.loops.moves import Move
from fleetlens_core.rows.digest import Mark
from fleetlens_core.rows.loop import Pattern
from fleetlens_core.rows.step import Step
from fleetlens_core.settings.loops import LoopSettings

# Notes to oneself differ every time and change nothing.
_MUSINGS = frozenset(("think", "think_tool", "thinking", "reflect", "scratchpad", "sequentialthinking"))
_REFUSALS = (Mark.ERROR, Mark.FAILED, Mark.REJECTED)


def find(moves: list[Move], lane: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    chosen = list(_choices(moves))
    last_seen: dict[Hashable, int] = {}
    start = 0
    for at, move in enumerate(chosen):
        key = _key(move)
        if key not in last_seen or at - last_seen[key] > settings.longest_cycle:
            if at - start > 1 and (loop := _judge(chosen, start, at, lane, settings)):
                yield loop
            start = at + 1
        last_seen[key] = at
    if len(chosen) - start > 1 and (loop := _judge(chosen, start, len(chosen), lane, settings)):
        yield loop


def _key(move: Move) -> Hashable:
    if Mark.OUTAGE in move.marks:
        return (move.task, move.name, Mark.OUTAGE)
    if Mark.WAITS in move.marks and Mark.OK in move.marks:
        return (move.task, move.name, Mark.WAITS)
    if move.action is None or move.outcome is None:
        return id(move)
    return (move.task, move.name, move.action, move.outcome)


def _choices(moves: list[Move]) -> Iterator[Move]:
    """Equal calls in one turn are one choice."""
    turns: dict[Hashable, int] = {}
    for move in moves:
        key = _key(move)
        if move.name.lower() not in _MUSINGS and turns.get(key) != move.turn:
            turns[key] = move.turn
            yield move


def _judge(moves: list[Move], start: int, end: int, lane: list[Step], settings: LoopSettings) -> Loop | None:
    """Judge a stretch whose every move had been made shortly before, as it stood after each move."""
    distinct: dict[Hashable, Move] = {}
    counts: Counter[Hashable] = Counter()
    first = start
    for at in range(start, end):
        key = _key(moves[at])
        counts[key] += 1
        if key not in distinct:
            distinct[key] = moves[at]
            if Mark.OUTAGE in moves[at].marks:
                return _judge_after_outage(moves, at, end, lane, settings)
            # The round in which these moves were new belongs to the loop.
            while first > max(0, start - settings.longest_cycle) and _key(moves[first - 1]) in distinct:
                first -= 1
        needed = settings.repeats if len(distinct) == 1 else settings.repeats - 1
        if at + 1 - first < needed * len(distinct):
            continue
        cycle = [move for each, move in distinct.items() if 2 * counts[each] >= counts[key]]
        if not _is_polling(cycle):
            return _loop(moves, first, at, end, cycle, lane)
        if at + 1 - first > settings.poll_budget * len(distinct):
            loop = _loop(moves, first, at, end, cycle, lane)
            loop.pattern = Pattern.POLLING
            loop.claim = (
                f"Polled {loop.subject} {{rounds}} times with no change; the budget is {settings.poll_budget}"
            )
            return loop
    return None


def _judge_after_outage(
    moves: list[Move], at: int, end: int, lane: list[Step], settings: LoopSettings
) -> Loop | None:
    """Backing off is no loop, whatever else is retried with it. What follows the outage may be."""
    over = max(each for each in range(at, end) if Mark.OUTAGE in moves[each].marks) + 1
    after = moves[over : end + 1]
    return _judge(after, 0, end - over, lane, settings)


def _is_polling(cycle: list[Move]) -> bool:
    if any(Mark.WAITS in move.marks for move in cycle):
        return True
    # An agent that is refused, or changes things, between its looks at a job is not waiting for it.
    if any(
        mark in move.marks
        for move in cycle
        for mark in (*_REFUSALS, Mark.EDITS)
        if Mark.PENDING not in move.marks
    ):
        return False
    return 2 * sum(Mark.PENDING in move.marks for move in cycle) >= len(cycle)


def _loop(moves: list[Move], first: int, at: int, end: int, cycle: list[Move], lane: list[Step]) -> Loop:
    size = len(cycle)
    steps = [move.step for move in moves[first:end]]
    subject = " + ".join(sorted({move.name or "reply" for move in cycle}))
    if size > 1:
        claim = f"A cycle of {size} steps ({subject}) went round {{rounds}} times with the same results"
    elif cycle[0].name:
        claim = f"{subject} was called {{rounds}} times with the same arguments and the same result"
    else:
        claim = "The model gave the same reply {rounds} times"
    return Loop(
        pattern=Pattern.CYCLE if size > 1 else Pattern.REPEAT,
        subject=subject,
        claim=claim,
        rounds=[steps[each : each + size] for each in range(0, len(steps) - size + 1, size)],
        decisive=moves[at].step,
        lane=lane,
        ongoing=end == len(moves),
    )
