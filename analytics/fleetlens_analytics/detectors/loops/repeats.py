"""The loop rules for repeated moves: repeats, cycles, endless polling and the same error again and again.

A repeat or a cycle is a stretch of moves in which the agent tries nothing new and learns nothing new. The
moves can come in any order. A stretch of n moves, of which d are distinct, has n / d rounds. For example,
A B A B B A has 6 / 2 = 3 rounds.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator

from fleetlens_analytics.detectors.loops.findings import Loop
from fleetlens_analytics.detectors.loops.moves import Move
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step
from fleetlens_core.settings.analytics import LoopSettings

# These tools only record the model's thoughts. Their arguments differ every time, and they change nothing.
_THINKING_TOOLS = frozenset(
    ("think", "think_tool", "thinking", "reflect", "scratchpad", "sequentialthinking")
)
_FAILURE_MARKS = (Mark.ERROR, Mark.FAILED, Mark.REJECTED)
_FINISHED_MARKS = (Mark.OK, Mark.ENDED, Mark.APPROVED)
# Things that an agent can wait for. Orders, accounts and services are left out: their status may never
# change.
_JOB = "job|task|build|export|import|operation|deploy|batch|pipeline|workflow|render|upload"
_JOB_STATUS_TOOL = re.compile(rf"(?=.*(?:{_JOB})).*(?:status|state|progress)", re.IGNORECASE)


def find_repeats(moves: list[Move], lane: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    chosen = list(_choices(moves))
    for start, end in _repetitive_stretches(chosen, settings.longest_cycle):
        while end - start > 1 and (found := _first_loop(chosen, start, end, lane, settings)):
            loop, start = found
            yield loop


def _repetitive_stretches(moves: list[Move], memory: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each stretch in which every move repeats one of the last `memory` moves.

    A move that meets an outage ends the stretch, because retrying during an outage is not a loop.
    """
    last_seen: dict[Hashable, int] = {}
    start = 0
    for at, move in enumerate(moves):
        if move.key not in last_seen or at - last_seen[move.key] > memory or Mark.OUTAGE in move.marks:
            yield start, at
            start = at + 1
        last_seen[move.key] = at
    yield start, len(moves)


def _choices(moves: list[Move]) -> Iterator[Move]:
    """Yield the moves that count. Identical calls in the same turn count once."""
    turns: dict[Hashable, int] = {}
    for move in moves:
        if move.name.lower() not in _THINKING_TOOLS and turns.get(move.key) != move.turn:
            turns[move.key] = move.turn
            yield move


def _first_loop(
    moves: list[Move], start: int, end: int, lane: list[Step], settings: LoopSettings
) -> tuple[Loop, int] | None:
    """Return the first loop in a repetitive stretch, and the index of the move that ends the loop."""
    distinct: dict[Hashable, Move] = {}
    counts: Counter[Hashable] = Counter()
    first = start
    for at in range(start, end):
        key = moves[at].key
        counts[key] += 1
        if key not in distinct:
            distinct[key] = moves[at]
            # Include the first round, in which these moves were still new.
            while first > max(0, start - settings.longest_cycle) and moves[first - 1].key in distinct:
                first -= 1
        rounds = (at + 1 - first) / len(distinct)
        if rounds < (settings.repeats if len(distinct) == 1 else settings.repeats - 1):
            continue
        # Leave out occasional moves: those repeated less than half as often as the latest move.
        cycle = [move for each, move in distinct.items() if 2 * counts[each] >= counts[key]]
        polling = _is_polling(cycle)
        if polling and rounds <= settings.poll_budget:
            continue
        over = next((each for each in range(at, end) if moves[each].key not in distinct), end)
        loop = _repeat_loop(moves, first, at, over, cycle, lane)
        if polling:
            loop.pattern = Pattern.POLLING
            loop.sentence = (
                f"{loop.subject} was polled {{rounds}} times with no change, which is over the limit"
            )
        return loop, over
    return None


def _is_polling(cycle: list[Move]) -> bool:
    if any(Mark.WAITS in move.marks for move in cycle):
        return True
    # An agent that gets errors or makes edits between its status checks is not just waiting.
    if any(
        mark in move.marks
        for move in cycle
        for mark in (*_FAILURE_MARKS, Mark.EDITS)
        if Mark.PENDING not in move.marks
    ):
        return False
    return 2 * sum(map(_is_pending, cycle)) >= len(cycle)


def _is_pending(move: Move) -> bool:
    """Return True if the move checks a job that is still running.

    There are too many words for "running" to list, so a status tool counts unless its result says that the
    job has finished.
    """
    if Mark.PENDING in move.marks:
        return True
    return bool(_JOB_STATUS_TOOL.match(move.name[:100])) and not any(
        mark in move.marks for mark in _FINISHED_MARKS
    )


def _repeat_loop(
    moves: list[Move], first: int, at: int, end: int, cycle: list[Move], lane: list[Step]
) -> Loop:
    """The loop is `moves[first:end]`, and `moves[at]` is the move at which there was enough evidence."""
    size = len(cycle)
    keys = {move.key for move in cycle}
    steps = [move.step for move in moves[first:end] if move.key in keys]
    subject = " + ".join(sorted({move.name or "reply" for move in cycle}))
    if size > 1:
        sentence = f"A cycle of {size} steps ({subject}) ran {{rounds}} times with the same results"
    elif cycle[0].name:
        sentence = f"{subject} was called {{rounds}} times with the same arguments and the same result"
    else:
        sentence = "The model gave the same reply {rounds} times"
    return Loop(
        pattern=Pattern.CYCLE if size > 1 else Pattern.REPEAT,
        subject=subject,
        sentence=sentence,
        rounds=[steps[each : each + size] for each in range(0, len(steps) - size + 1, size)],
        detected_by=moves[at].step,
        lane=lane,
        ongoing=end == len(moves),
    )


def find_same_error(moves: list[Move], lane: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    """Find streaks in which one tool returns the same error, even though the agent varies the arguments.

    A streak ends when that tool returns something else, or when another tool does something new.
    """
    needed = settings.repeats + 2
    streak: list[Move] = []
    seen: set[Hashable] = set()
    for move in moves:
        if not move.name:
            continue
        if streak and _error_key(move) == _error_key(streak[0]):
            if move.turn != streak[-1].turn:
                streak.append(move)
            continue
        key = (move.name, move.action, move.outcome)
        if not streak or move.name == streak[0].name or move.action is None or key not in seen:
            if len(streak) >= needed:
                yield _error_loop(streak, needed, lane, ongoing=False)
            streak = [move] if _error_key(move) else []
        seen.add(key)
    if len(streak) >= needed:
        yield _error_loop(streak, needed, lane, ongoing=True)


def find_unchanged_failure(moves: list[Move], lane: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    """Find rounds of editing and testing in which no edit changes how the tests fail.

    Normal debugging can look like this for a while. So this rule needs twice as many rounds, and its finding
    is withdrawn when the tests give a different result.
    """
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
        loop = _error_loop(streak, needed, lane, ongoing=True)
        loop.confidence = Confidence.LOW
        yield loop


def _error_key(move: Move) -> Hashable | None:
    if Mark.ERROR not in move.marks or any(
        mark in move.marks for mark in (Mark.OUTAGE, Mark.WAITS, Mark.PENDING)
    ):
        return None
    return (move.task, move.name, move.outcome)


def _error_loop(streak: list[Move], needed: int, lane: list[Step], *, ongoing: bool) -> Loop:
    return Loop(
        pattern=Pattern.SAME_ERROR,
        subject=streak[0].name,
        sentence=f"{streak[0].name} failed {{rounds}} times in a row with the same error",
        rounds=[[move.step] for move in streak],
        detected_by=streak[needed - 1].step,
        lane=lane,
        ongoing=ongoing,
    )
