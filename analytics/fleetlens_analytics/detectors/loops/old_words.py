"""Finds a run whose calls and results all differ, but whose results only say again what it has been told.

`repeats` needs two results to be the same. Here they may differ in a ticket number, in the order or choice of
a few known hits, or in the name of the tool that the model made up.
"""

import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from fleetlens_analytics.detectors.loops.evidence import Evidence, Series, Stall
from fleetlens_analytics.detectors.loops.findings import Loop
from fleetlens_analytics.detectors.loops.moves import Move
from fleetlens_analytics.detectors.loops.repeats import repeat_limits
from fleetlens_analytics.detectors.loops.stalls import Event, does_work, events_before, is_failure
from fleetlens_core.model.digest import Mark, words
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings.analytics import LoopSettings

_NEW_WORDS, _NEW_SHARE = 3, 0.25  # a result with more new words than either of these is news
_NEW_IN_ARGUMENTS = 8  # a reworded call has fewer new words; more are code or a text that the run wrote
_NEARLY = 0.6  # the weight of an error that is nearly the same as the earlier ones
_WAITS = frozenset((Event.SLEEP, Event.PENDING, Event.PAUSE))


def find_old_words(
    moves: list[Move], lane: list[Step], settings: LoopSettings, usual_rounds: Callable[[str], int]
) -> Iterator[Loop]:
    # The few new words may be the data that the run wants, so no number of rounds is proof by itself.
    limits = replace(repeat_limits(settings), rounds=sys.maxsize)
    has_model_calls = any(step.kind is StepKind.LLM for step in lane)
    recent: deque[set[bytes]] = deque(maxlen=2 * settings.longest_cycle)
    outcomes: dict[Hashable, Hashable] = {}
    argued: set[bytes] = set()
    series, turn = None, None
    for move in moves:
        if move.step.kind is not StepKind.TOOL or move.thinks:
            continue
        events = events_before(move, has_model_calls=has_model_calls)
        moves_on = Event.NEW_PROMPT in events or not _WAITS.isdisjoint(events)
        call = move.name, move.action
        was_made = call in outcomes
        if was_made and outcomes[call] == move.outcome and not moves_on:
            continue  # `repeats` weighs this one
        outcomes[call] = move.outcome
        asked = words(move.arguments) if move.arguments else set()
        names_something_new = not asked <= argued
        argued |= asked
        is_counter = was_made and not move.failed
        moves_on |= is_counter or (names_something_new and does_work(move))
        is_next_item = names_something_new and (move.next_item or Mark.BY_ID in move.marks)
        if series is None or moves_on or _is_news(move, asked, set().union(*recent)):
            if series and series.confirmed_by:
                yield _loop(series, series.confirmed_by, lane, ongoing=False)
            series = Series([[move.step]], Evidence(limits, usual_rounds(move.name)))
        elif move.turn != turn and not is_next_item:
            stall, weight = (Stall.SAME_ERROR, _NEARLY) if is_failure(move) else (Stall.OLD_WORDS, 1)
            series.add([move.step], stall, weight)
        turn = move.turn
        recent.append(asked | words(move.result) if move.result else asked)
    if series and series.suspected_by:
        yield _loop(series, series.suspected_by, lane, ongoing=True)


def _is_news(move: Move, asked: set[bytes], known: set[bytes]) -> bool:
    if not (move.arguments and move.result and move.result.sketch) or Mark.NAVIGATES in move.marks:
        return True
    said = words(move.result)
    allowed = min(_NEW_WORDS, _NEW_SHARE * len(said))
    return len(asked - known) > _NEW_IN_ARGUMENTS or len(said - asked - known) > allowed


def _loop(series: Series, detected_by: Step, lane: list[Step], *, ongoing: bool) -> Loop:
    stall, first = series.evidence.main_stall, series.rounds[1][0]
    failing = stall is Stall.SAME_ERROR
    return Loop(
        pattern=Pattern.SAME_ERROR if failing else Pattern.SAME_RESULT,
        subject=first.tool or first.name,
        sentence=f"{{rounds}} tool calls in a row got much the same {'error' if failing else 'result'}",
        rounds=series.rounds,
        detected_by=series.suspected_by or detected_by,
        confirmed_by=series.confirmed_by,
        lane=lane,
        ongoing=ongoing,
        evidence={"reason": stall.reason},
    )
