"""Follows each result that a lane has had, and counts the rounds in which it comes again.

A result has two series: one for the call that got it, and one for other calls to the same tool. A round is
everything that the run did since the result last came, so a cycle of several calls needs no rule of its own.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

from fleetlens_analytics.detectors.loops.evidence import Evidence, Limits, Series, Stall, cycle_weight
from fleetlens_analytics.detectors.loops.findings import Loop
from fleetlens_analytics.detectors.loops.moves import MODEL_CALL, Move
from fleetlens_analytics.detectors.loops.stalls import (
    PROGRESS,
    Event,
    events_before,
    is_sample,
    is_work,
    other_call_stall,
    same_call_stall,
    same_reply_stall,
)
from fleetlens_core.model.digest import Mark, Words, has_new_words, new_words, words
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings.analytics import LoopSettings

_USUAL_MODEL_REPEATS = 5  # the samples for a vote, or the retries of an SDK
_NEW_WORDS_IN_REPLY = 0.25  # a reply with a smaller share of new words says the same in other words
_RECENT_REPLIES = 4
_FEW_WORDS = 2
_ECHOES = 3  # how often a result may quote its arguments
_OLD_WORDS = "old words"  # the key of the one series that takes every reply that says nothing new
_MAY_BE_WAITS = (Stall.WAITING, Stall.MAYBE_STATUS)
_OUTLAST_PROGRESS = (Stall.NOT_FIXED, Stall.STILL_FAILING)

Judge = Callable[[Move, Move, Event], Stall | None]


@dataclass(slots=True)
class _Followed:
    series: Series
    last: int
    """The index of the latest move that had the result."""
    same_call: bool
    lap: tuple[str, ...] = ()
    """The names of the different moves in the latest round."""
    resolved: bool = False
    """True once the call has had a new result."""


def repeat_limits(settings: LoopSettings) -> Limits:
    default = LoopSettings.model_fields["repeats"].default
    return Limits.scaled(settings.repeats - 1, default - 1)


class Repeats:
    """Reads one lane's moves in order. `usual_rounds(tool)` is how often healthy runs repeat a tool."""

    def __init__(self, lane: list[Step], settings: LoopSettings, usual_rounds: Callable[[str], int]) -> None:
        self._lane = lane
        self._has_model_calls = any(step.kind is StepKind.LLM for step in lane)
        self._limits = repeat_limits(settings)
        self._one_call_limits = replace(self._limits, rounds=settings.poll_budget)
        self._longest_cycle = settings.longest_cycle
        self._usual_rounds = usual_rounds
        self._moves: list[Move] = []
        self._happened: dict[Event, int] = {}
        self._by_call: dict[Hashable, _Followed] = {}
        self._by_result: dict[Hashable, _Followed] = {}
        self._first_like: dict[Hashable, Hashable] = {}
        """For each tool and result, the first one that was the same. That is its key in `_by_result`."""
        self._unresolved: dict[Hashable, list[_Followed]] = {}
        self._recent_replies: deque[Words] = deque(maxlen=_RECENT_REPLIES)
        self._replies: set[Hashable] = set()
        self._long: list[_Followed] = []

    def add(self, move: Move) -> None:
        followed = self._by_call.get(_call_key(move))
        if followed and move.action is not None and _chosen_together(self._moves[followed.last], move):
            return  # equal calls that were chosen together count once
        sleeps = Mark.WAITS in move.marks and Mark.OK in move.marks
        self._record(len(self._moves), *events_before(move, has_model_calls=self._has_model_calls))
        if sleeps:
            return
        self._moves.append(move)
        if move.is_reply:
            self._add_reply(move)
        elif followed and move.action is not None:
            self._count(self._by_call, _call_key(move), same_call_stall)
        else:
            self._add_new_call(move)

    def loops(self) -> Iterator[Loop]:
        for followed in self._long:
            if followed.series.suspected_by and not self._was_healthy(followed):
                yield self._loop(followed, followed.series.suspected_by)

    def healthy_rounds(self) -> Iterator[tuple[str, int]]:
        """Yield each tool and count of rounds that was harmless, if the run goes on to end well."""
        for each in self._long:
            move, evidence = self._moves[each.last], each.series.evidence
            harmless = not evidence.proves or (each.resolved and evidence.main_stall in _MAY_BE_WAITS)
            is_notable = evidence.doubt >= self._limits.doubt
            if move.step.kind is StepKind.TOOL and is_notable and harmless:
                yield move.name, evidence.rounds

    def _add_reply(self, move: Move) -> None:
        at, said = len(self._moves) - 1, words(move.result) if move.result else Words()
        is_repeat = _call_key(move) in self._by_call
        new_share = len(said.difference(*self._recent_replies)) / max(1, len(said))
        is_new = move.outcome not in self._replies and new_share > _NEW_WORDS_IN_REPLY
        self._replies.add(move.outcome)
        self._recent_replies.append(said)
        if is_repeat:
            self._count(self._by_call, _call_key(move), same_reply_stall)
        else:
            self._start(self._by_call, _call_key(move))
        if is_new or _OLD_WORDS not in self._by_result:
            self._start(self._by_result, _OLD_WORDS)
        else:
            self._count(self._by_result, _OLD_WORDS, _reworded_stall)
        if not is_repeat and not move.summarises:
            self._record(at, Event.NEW_REPLY if is_new else Event.REWORDED_REPLY)

    def _add_new_call(self, move: Move) -> None:
        at = len(self._moves) - 1
        key = self._known_result(move)
        if key is None or is_work(move.marks):
            self._record(at, self._kind_of_progress(move))
            for asked in ((move.name, move.action), move.name):
                for followed in self._unresolved.pop(asked, ()):
                    followed.resolved = True
            if move.outcome is not None:
                own = move.name, move.outcome
                self._start(self._by_result, self._first_like.setdefault(own, own))
        elif self._moves[self._by_result[key].last].turn != move.turn:
            stall = self._count(self._by_result, key, other_call_stall)
            if stall is Stall.UNCLEAR and not move.failed:
                self._record(at, Event.MAYBE_WORK)
        self._start(self._by_call, _call_key(move))

    def _kind_of_progress(self, move: Move) -> Event:
        if is_work(move.marks):
            return Event.NEW_WORK
        asked = self._unresolved.get((move.name, move.action))
        before = self._moves[asked[-1].last].result if asked else None
        if before and move.result and 0 < len(new_words(move.result, before)) <= _FEW_WORDS:
            return Event.SMALL_CHANGE
        return Event.NEW_RESULT

    def _known_result(self, move: Move) -> Hashable | None:
        """Return the key of an earlier result that is the same, once each call's arguments are taken out."""
        if key := self._first_like.get((move.name, move.outcome)):
            return key
        if move.result is None or not move.result.sketch or (move.name, move.action) in self._unresolved:
            return None  # an equal call has nothing to take out, so any difference is news
        for earlier in reversed(self._moves[-1 - self._longest_cycle : -1]):
            key = self._first_like.get((earlier.name, earlier.outcome))
            if key and earlier.name == move.name and _only_echoes(move, earlier):
                return self._first_like.setdefault((move.name, move.outcome), key)
        return None

    def _start(self, table: dict[Hashable, _Followed], key: Hashable) -> None:
        """Begin a series at the latest move."""
        move, same_call = self._moves[-1], table is self._by_call
        limits = self._one_call_limits if same_call and not move.is_reply else self._limits
        series = Series([[move.step]], Evidence(limits, self._usual_rounds(move.name)))
        table[key] = _Followed(series, len(self._moves) - 1, same_call)
        asked = (move.name, move.action) if same_call else move.name
        self._unresolved.setdefault(asked, []).append(table[key])

    def _count(self, table: dict[Hashable, _Followed], key: Hashable, judge: Judge) -> Stall | None:
        """Add the latest move to a series as a stall, or else begin that series again."""
        followed, move = table[key], self._moves[-1]
        earlier, since = self._moves[followed.last], self._since(followed.last)
        lap = [move] if since & PROGRESS else self._moves[followed.last + 1 :][-4 * self._longest_cycle :]
        distinct = {_call_key(each): each.name for each in lap if _same_sort(each, move)}
        stall = judge(move, earlier, since) if len(distinct) <= self._longest_cycle else None
        if stall is None:
            self._start(table, key)
            return None
        series = followed.series
        if len(series.rounds) == 1:
            self._long.append(followed)
            series.rounds[0][:0] = self._lead_in(followed.last, distinct)
        if move.name == MODEL_CALL or is_sample(move, earlier):
            series.evidence.usual_rounds = _USUAL_MODEL_REPEATS
        is_cycle = followed.same_call and not move.is_reply and stall in (Stall.REPEATED, Stall.MAYBE_STATUS)
        weight = cycle_weight(len(distinct)) if is_cycle else 1
        series.add([each.step for each in lap], stall, weight)
        followed.last, followed.lap = len(self._moves) - 1, tuple(distinct.values())
        return stall

    def _lead_in(self, end: int, cycle: dict[Hashable, str]) -> list[Step]:
        """Return the steps of a cycle's first round that came before the move at `end`."""
        before = self._moves[max(0, end + 1 - len(cycle)) : end]
        return [each.step for each in before if _call_key(each) in cycle]

    def _record(self, at: int, *events: Event) -> None:
        self._happened.update(dict.fromkeys(events, at))

    def _since(self, index: int) -> Event:
        found = Event(0)
        for event, at in self._happened.items():
            if at > index:
                found |= event
        return found

    def _was_healthy(self, followed: _Followed) -> bool:
        """A new result clears a suspicion. It also shows that equal answers were only a wait."""
        waited = followed.series.evidence.main_stall in _MAY_BE_WAITS
        return followed.resolved and (waited or not followed.series.confirmed_by)

    def _loop(self, followed: _Followed, suspected_by: Step) -> Loop:
        series, move = followed.series, self._moves[followed.last]
        stall = series.evidence.main_stall
        ends_it = Event.NEW_PROMPT if stall in _OUTLAST_PROGRESS else PROGRESS
        is_recent = len(self._moves) - followed.last <= 2 * self._longest_cycle
        pattern, subject, sentence = _describe(move, stall, followed)
        return Loop(
            pattern=pattern,
            subject=subject,
            sentence=sentence,
            rounds=series.rounds,
            detected_by=suspected_by,
            confirmed_by=series.confirmed_by,
            lane=self._lane,
            ongoing=is_recent and not followed.resolved and not self._since(followed.last) & ends_it,
            evidence={"reason": stall.reason},
        )


def _call_key(move: Move) -> Hashable:
    return move.name, move.action, move.outcome


def _chosen_together(earlier: Move, move: Move) -> bool:
    """A harness retries a call that met an outage without asking the model, so each retry is a round."""
    is_retry = Mark.OUTAGE in earlier.marks and move.step.started_at >= earlier.step.ended_at
    return earlier.turn == move.turn and not is_retry


def _same_sort(one: Move, other: Move) -> bool:
    """Replies and thoughts between tool calls are not part of their cycle."""
    return (one.is_reply, one.thinks) == (other.is_reply, other.thinks)


def _reworded_stall(move: Move, earlier: Move, since: Event) -> Stall | None:
    return None if since & PROGRESS else Stall.UNCLEAR


def _only_echoes(move: Move, earlier: Move) -> bool:
    """Return True if the result differs from the earlier one only where it repeats its own arguments."""
    if not (move.result and earlier.result and move.arguments and earlier.arguments):
        return False
    room = _ECHOES * max(move.arguments.chars, earlier.arguments.chars)
    return (
        abs(move.result.chars - earlier.result.chars) <= room
        and not has_new_words(move.result, earlier.result, apart_from=move.arguments)
        and not has_new_words(earlier.result, move.result, apart_from=earlier.arguments)
    )


def _describe(move: Move, stall: Stall, followed: _Followed) -> tuple[Pattern, str, str]:
    """Return the loop's pattern, its subject, and a sentence with `{rounds}` in place of their number."""
    name, subject = move.name, " + ".join(sorted(set(followed.lap)))
    if stall is Stall.WAITING:
        return Pattern.POLLING, subject, f"{subject} was polled {{rounds}} times with no change"
    if stall is Stall.NO_BACK_OFF:
        return Pattern.NO_BACK_OFF, name, f"{name} was tried {{rounds}} times with no pause, during an outage"
    if stall in (Stall.SAME_ERROR, *_OUTLAST_PROGRESS) or (
        move.failed and (name == MODEL_CALL or not followed.same_call)
    ):
        return Pattern.SAME_ERROR, name, f"{name} failed {{rounds}} times with the same error"
    if not followed.same_call and not move.is_reply:
        return Pattern.SAME_RESULT, name, f"{name} gave the same result for {{rounds}} different calls"
    if (size := len(followed.lap)) > 1:
        sentence = f"A cycle of {size} steps ({subject}) ran {{rounds}} times with the same results"
        return Pattern.CYCLE, subject, sentence
    if move.is_reply:
        what = "an empty" if move.result is None else "the same" if followed.same_call else "much the same"
        return Pattern.REPEAT, name, f"The model gave {what} reply {{rounds}} times"
    same = "the same arguments" + ("" if move.outcome is None else " and the same result")
    return Pattern.REPEAT, name, f"{name} was called {{rounds}} times with {same}"
