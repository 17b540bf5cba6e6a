"""Repeats and cycles: a stretch of moves in which nothing new is tried and nothing new is learned.

The moves need not keep one order. A stretch of n moves, d of them distinct, has gone round n / d times.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator

from fleetlens_analytics.detectors.loops.loop import Loop
from fleetlens_analytics.detectors.loops.moves import Move
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step
from fleetlens_core.settings.loops import LoopSettings

# Notes to oneself differ every time and change nothing.
_MUSINGS = frozenset(("think", "think_tool", "thinking", "reflect", "scratchpad", "sequentialthinking"))
_REFUSALS = (Mark.ERROR, Mark.FAILED, Mark.REJECTED)
_SETTLED = (Mark.OK, Mark.ENDED, Mark.APPROVED)
# Not orders, accounts or services: their status can stay as it is for good.
_JOB = "job|task|build|export|import|operation|deploy|batch|pipeline|workflow|render|upload"
_ASKS_AFTER_JOB = re.compile(rf"(?=.*(?:{_JOB})).*(?:status|state|progress)", re.IGNORECASE)


def find(moves: list[Move], lane: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    chosen = list(_choices(moves))
    for start, end in _stale_stretches(chosen, settings.longest_cycle):
        while end - start > 1 and (found := _first_loop(chosen, start, end, lane, settings)):
            loop, start = found
            yield loop


def _stale_stretches(moves: list[Move], memory: int) -> Iterator[tuple[int, int]]:
    """Every move in one was also made shortly before. Backing off ends it, whatever else is retried too."""
    last_seen: dict[Hashable, int] = {}
    start = 0
    for at, move in enumerate(moves):
        if move.key not in last_seen or at - last_seen[move.key] > memory or Mark.OUTAGE in move.marks:
            yield start, at
            start = at + 1
        last_seen[move.key] = at
    yield start, len(moves)


def _choices(moves: list[Move]) -> Iterator[Move]:
    """Equal calls in one turn are one choice."""
    turns: dict[Hashable, int] = {}
    for move in moves:
        if move.name.lower() not in _MUSINGS and turns.get(move.key) != move.turn:
            turns[move.key] = move.turn
            yield move


def _first_loop(
    moves: list[Move], start: int, end: int, lane: list[Step], settings: LoopSettings
) -> tuple[Loop, int] | None:
    """Judge a stale stretch as it stood after each move. Also gives the move at which the loop is over."""
    distinct: dict[Hashable, Move] = {}
    counts: Counter[Hashable] = Counter()
    first = start
    for at in range(start, end):
        key = moves[at].key
        counts[key] += 1
        if key not in distinct:
            distinct[key] = moves[at]
            # The round in which these moves were new belongs to the loop.
            while first > max(0, start - settings.longest_cycle) and moves[first - 1].key in distinct:
                first -= 1
        rounds = (at + 1 - first) / len(distinct)
        if rounds < (settings.repeats if len(distinct) == 1 else settings.repeats - 1):
            continue
        cycle = [move for each, move in distinct.items() if 2 * counts[each] >= counts[key]]
        polling = _is_polling(cycle)
        if polling and rounds <= settings.poll_budget:
            continue
        over = next((each for each in range(at, end) if moves[each].key not in distinct), end)
        loop = _loop(moves, first, at, over, cycle, lane)
        if polling:
            loop.pattern = Pattern.POLLING
            loop.claim = f"{loop.subject} was polled {{rounds}} times with no change, beyond the budget"
        return loop, over
    return None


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
    return 2 * sum(map(_is_pending, cycle)) >= len(cycle)


def _is_pending(move: Move) -> bool:
    """There are many more words for being under way than for being over."""
    if Mark.PENDING in move.marks:
        return True
    return bool(_ASKS_AFTER_JOB.match(move.name[:100])) and not any(mark in move.marks for mark in _SETTLED)


def _loop(moves: list[Move], first: int, at: int, end: int, cycle: list[Move], lane: list[Step]) -> Loop:
    size = len(cycle)
    keys = {move.key for move in cycle}
    steps = [move.step for move in moves[first:end] if move.key in keys]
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
