"""The current state of a run's context windows, which is stored in the run's `details["context"]`."""

from enum import StrEnum

import msgspec
from msgspec.structs import replace

from fleetlens_analytics.baselines.overflow_history import Ending
from fleetlens_analytics.detectors.context.exhaustion import Exhaustion
from fleetlens_analytics.detectors.context.forecast import ThreadState
from fleetlens_analytics.detectors.context.sessions import RECENT_PROMPTS
from fleetlens_analytics.detectors.context.windows import WindowSource, model_of

_MAX_THREADS = 4


class Status(StrEnum):
    """How close a thread is to its context limit. The worst status comes first."""

    EXHAUSTED = "exhausted"
    AT_RISK = "at_risk"
    UNKNOWN = "unknown"
    """The window or the prompt sizes are not known."""
    OK = "ok"


_WORST_FIRST = list(Status)


class ThreadStatus(msgspec.Struct, kw_only=True):
    status: Status
    agent: str
    model: str
    calls: int
    tokens: int | None
    """The size of the latest prompt."""
    peak_tokens: int | None
    limit: int | None
    """The input tokens that fit in the window, after subtracting the tokens reserved for output."""
    window_source: WindowSource | None
    share: float | None
    """`tokens` as a share of `limit`."""
    next_tokens: int | None
    growth_per_call: int | None
    calls_left: int | None
    """None if there is no forecast, or if the thread is not growing."""
    overflow_chance: float | None = None
    compactions: int
    recent_prompts: list[int]
    stated_limit: int | None
    """The limit given in the provider's error message."""


class ContextStatus(msgspec.Struct, kw_only=True):
    status: Status
    """The current status of the worst thread. Earlier problems are recorded as findings."""
    calls_left: int | None
    """The lowest `calls_left` of any thread."""
    overflow_chance: float | None = None
    """The highest `overflow_chance` of any thread."""
    compactions: int
    compacted_from: float | None
    """The highest share of its limit at which a thread that was at risk was compacted in time."""
    thread_count: int
    threads: list[ThreadStatus]
    """A few of the threads, sorted by worst status and then by largest prompt."""
    ending: Ending | None
    """The outcome so far, if any thread was ever forecast to fill its window."""


def context_status(states: list[ThreadState], exhaustions: list[Exhaustion | None]) -> ContextStatus:
    found = [_thread_status(state, each) for state, each in zip(states, exhaustions, strict=True)]
    found.sort(key=_worst_first)
    return ContextStatus(
        status=found[0].status,
        calls_left=_fewest_calls_left(found),
        overflow_chance=_highest_chance(found),
        compactions=sum(state.compactions for state in states),
        compacted_from=round(max(state.compacted_from or 0 for state in states), 3) or None,
        thread_count=len(found),
        threads=found[:_MAX_THREADS],
        ending=Ending.FILLED if any(exhaustions) else _ending(states),
    )


def extended_status(
    status: ContextStatus, before: ContextStatus, after: ContextStatus
) -> ContextStatus | None:
    """Return the run's status with the figures of its tail, or None if their threads cannot be matched.

    `before` and `after` are the tail's statuses, without and with its new steps.
    """
    own, earlier, latest = (
        {(thread.agent, thread.model): thread for thread in each.threads} for each in (status, before, after)
    )
    counts = (
        len(own) - status.thread_count,
        len(earlier) - before.thread_count,
        len(latest) - after.thread_count,
    )
    if any(counts) or earlier.keys() != latest.keys() or not latest.keys() <= own.keys():
        return None
    for key, thread in latest.items():
        if (thread.status, thread.limit) != (own[key].status, own[key].limit):
            return None
        own[key] = replace(
            thread,
            calls=own[key].calls + thread.calls - earlier[key].calls,
            peak_tokens=max(own[key].peak_tokens or 0, thread.peak_tokens or 0) or None,
            compactions=own[key].compactions,
            stated_limit=own[key].stated_limit,
        )
    found = sorted(own.values(), key=_worst_first)
    return replace(
        status, calls_left=_fewest_calls_left(found), overflow_chance=_highest_chance(found), threads=found
    )


def _worst_first(thread: ThreadStatus) -> tuple[int, int]:
    return _WORST_FIRST.index(thread.status), -(thread.peak_tokens or 0)


def _fewest_calls_left(threads: list[ThreadStatus]) -> int | None:
    return min((each.calls_left for each in threads if each.calls_left is not None), default=None)


def _highest_chance(threads: list[ThreadStatus]) -> float | None:
    return max((each.overflow_chance for each in threads if each.overflow_chance is not None), default=None)


def _thread_status(state: ThreadState, exhaustion: Exhaustion | None) -> ThreadStatus:
    last, forecast = state.last or state.thread.calls[-1], state.forecast
    prompts = [call.input_tokens or 0 for call in state.thread.measured]
    window = state.windows[model_of(last)]
    status = Status.AT_RISK if state.at_risk else Status.OK if forecast else Status.UNKNOWN
    calls_left, chance = (forecast.calls_left, forecast.chance) if forecast else (None, None)
    if exhaustion and not exhaustion.recovered:
        status, calls_left, chance = Status.EXHAUSTED, 0, 1.0
    return ThreadStatus(
        status=status,
        agent=state.thread.agent,
        model=model_of(last),
        calls=len(prompts),
        tokens=prompts[-1] if prompts else None,
        peak_tokens=max(prompts, default=None),
        limit=window.input_limit(last) if window else None,
        window_source=window.source if window else None,
        share=round(prompts[-1] / forecast.limit, 3) if prompts and forecast else None,
        next_tokens=forecast.next_tokens if forecast else None,
        growth_per_call=round(forecast.growth) if forecast else None,
        calls_left=calls_left,
        overflow_chance=chance,
        compactions=state.compactions,
        recent_prompts=prompts[-RECENT_PROMPTS:],
        stated_limit=exhaustion.stated_limit if exhaustion else None,
    )


def _ending(states: list[ThreadState]) -> Ending | None:
    if any(state.compacted_from for state in states):
        return Ending.COMPACTED
    were_at_risk = [state for state in states if state.was_at_risk]
    if any(c.at_risk and c.forecast and (c.forecast.calls_left or 0) <= 1 for c in were_at_risk):
        return Ending.FILLED
    return Ending.FINISHED if were_at_risk else None
