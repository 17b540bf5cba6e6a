"""Finds a run whose results or replies all differ, but only say again what it has been told.

`repeats` needs two results to be the same. Here they may differ in a ticket number, in the order or choice of
a few known hits, or in the name of the tool that the model made up.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence, Set

from fleetlens_analytics.detectors.loops.attempts import is_judgement
from fleetlens_analytics.detectors.loops.evidence import Evidence, Series, Stall
from fleetlens_analytics.detectors.loops.findings import Loop
from fleetlens_analytics.detectors.loops.lanes import content
from fleetlens_analytics.detectors.loops.moves import REPLY, Move, Shown
from fleetlens_analytics.detectors.loops.repeats import repeat_limits
from fleetlens_analytics.detectors.loops.stalls import Event, events_before, is_failure, is_work
from fleetlens_core.model.digest import Mark, Words, words
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings.analytics import LoopSettings

NEW_WORDS, NEW_SHARE = 3, 0.25  # a result with more new words than either of these is news
_NEW_IN_ARGUMENTS = 8  # a reworded call has fewer new words; more are code or a text that the run wrote
_NEARLY = 0.6  # the weight of an error that is nearly the same as the earlier ones
_WAITS = frozenset((Event.SLEEP, Event.PENDING, Event.PAUSE))

_Round = tuple[Move, Stall | None]
"""None means progress. A move that shows neither progress nor a stall makes no round."""


def find_old_words(
    moves: list[Move], lane: list[Step], settings: LoopSettings, usual_rounds: Callable[[str], int]
) -> Iterator[Loop]:
    limits = repeat_limits(settings)
    for rounds in (_tool_rounds(moves, lane, settings), _reply_rounds(moves, settings)):
        series = None
        for move, stall in rounds:
            if series and stall:
                series.add([move.step], stall, _NEARLY if stall is Stall.SAME_ERROR else 1)
                continue
            if series and series.confirmed_by:
                yield _loop(series, series.confirmed_by, lane, ongoing=False)
            series = Series([[move.step]], Evidence(limits, usual_rounds(move.name)))
        if series and series.suspected_by:
            yield _loop(series, series.suspected_by, lane, ongoing=True)


def says_something_new(said: Set[int], known: Set[int]) -> bool:
    return len(said - known) > min(NEW_WORDS, NEW_SHARE * len(said))


def _tool_rounds(moves: list[Move], lane: list[Step], settings: LoopSettings) -> Iterator[_Round]:
    has_model_calls = any(step.kind is StepKind.LLM for step in lane)
    recent: deque[Words] = deque(maxlen=2 * settings.longest_cycle)
    outcomes: dict[Hashable, Hashable] = {}
    argued: set[int] = set()
    previous, turn, has_edited = None, None, False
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
        asked = words(move.arguments) if move.arguments else Words()
        said = words(move.result) if move.result else Words()
        known = set().union(*recent)
        names_something_new = not asked <= argued
        argued |= asked
        recent.append(asked | said)
        changed = was_made and not move.failed and Mark.OUTAGE not in move.marks
        # One short question, asked again and again, may read a counter. In a cycle of several calls, or after
        # a whole text is sent again, a number that changes is more often a ticket's or a page's view count.
        is_counter = call == previous and len(asked) <= _NEW_IN_ARGUMENTS and not said <= known
        moves_on |= (changed and (is_counter or has_edited)) or (names_something_new and is_work(move.marks))
        is_next_item = names_something_new and (move.next_item or Mark.BY_ID in move.marks)
        if moves_on or _is_news(move, asked, known):
            yield move, None
        elif move.turn != turn and not is_next_item:
            yield move, Stall.SAME_ERROR if is_failure(move) else Stall.OLD_WORDS
        previous, turn, has_edited = call, move.turn, has_edited or is_work(move.marks)


def _is_news(move: Move, asked: Set[int], known: Set[int]) -> bool:
    went_somewhere = Mark.NAVIGATES in move.marks and not move.failed
    if not (move.arguments and move.result and move.result.sketch) or went_somewhere:
        return True
    return len(asked - known) > _NEW_IN_ARGUMENTS or says_something_new(words(move.result), known | asked)


def _reply_rounds(moves: list[Move], settings: LoopSettings) -> Iterator[_Round]:
    """A round is a message and its reply, in a conversation with no tools. A validator may send them."""
    recent: deque[Words] = deque(maxlen=2 * settings.longest_cycle)
    history: Sequence[int] = ()
    for move in moves:
        own = content(move.step)
        if not (move.is_reply and move.result and own.prompt) or is_judgement(move.result):
            yield move, None  # only `reflexion` knows whether a verdict or a score is progress
            continue
        heard, said, known = words(own.prompt), words(move.result), set().union(*recent)
        # A call with no history and a prompt of its own may be the next item of a batch.
        goes_on = len(own.messages) > len(history) or (
            move.shown is Shown.NOTHING_NEW and own.messages != history
        )
        history = own.messages
        is_news = says_something_new(heard, known) or says_something_new(said, known)
        recent.append(heard | said)
        yield move, Stall.OLD_WORDS if goes_on and not is_news else None


def _loop(series: Series, detected_by: Step, lane: list[Step], *, ongoing: bool) -> Loop:
    stall, first = series.evidence.main_stall, series.rounds[1][0]
    if first.kind is StepKind.LLM:
        pattern, subject, what = Pattern.REPEAT, REPLY, "messages in a row got much the same reply"
    elif stall is Stall.SAME_ERROR:
        pattern, subject, what = Pattern.SAME_ERROR, first.tool, "tool calls in a row got much the same error"
    else:
        pattern, subject, what = (
            Pattern.SAME_RESULT,
            first.tool,
            "tool calls in a row got much the same result",
        )
    return Loop(
        pattern=pattern,
        subject=subject or first.name,
        sentence=f"{{rounds}} {what}",
        rounds=series.rounds,
        detected_by=series.suspected_by or detected_by,
        confirmed_by=series.confirmed_by,
        lane=lane,
        ongoing=ongoing,
        evidence={"reason": stall.reason},
    )
