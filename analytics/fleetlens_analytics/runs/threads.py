"""The conversations in a run: which model calls extend which.

A call looks for its thread under its own agent span first, by content and then by size. It takes up a
thread from under another span only on evidence, since joining two conversations invents growth.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from fleetlens_analytics.runs.merging import NO_FAULT
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import SECOND
from fleetlens_core.model.step import Content, Step

# Dropping old reasoning or one stale result takes less than a quarter off a prompt.
_KEPT_BY_COMPACTION = 0.75
# A smaller fall is two unrelated short prompts, not a history that was cut.
_LEAST_COMPACTED_TOKENS = 2000
# Some SDKs round span times to the millisecond, so successive calls may seem to overlap.
_CLOCK_SLACK = SECOND // 1000
# Threads that one call is compared with, which keeps a wide fan-out linear.
_MOST_CANDIDATES = 16
_NO_CONTENT = Content()


@dataclass(eq=False)
class Thread:
    calls: list[Step]
    """In order of start, failed ones included."""
    tools: dict[str, list[Step]] = field(default_factory=dict)
    """The tool spans that followed each call, by the call's span id, in order of end."""

    @property
    def agent(self) -> str:
        return next((call.agent for call in self.calls if call.agent), "")

    @cached_property
    def measured(self) -> list[Step]:
        """The successful calls whose prompt size is known."""
        return [call for call in self.calls if is_measured(call)]

    @property
    def compactions(self) -> list[Step]:
        """The first call after each cut of the history."""
        measured = self.measured
        return [
            call
            for before, call in zip([None, *measured], measured, strict=False)
            if is_compaction(before, call)
        ]


def is_measured(call: Step) -> bool:
    return bool(call.input_tokens) and call.error in NO_FAULT


def was_cut(before: int, after: int) -> bool:
    """Whether a prompt fell by enough tokens to show that its history was cut."""
    return after < before * _KEPT_BY_COMPACTION and before - after >= _LEAST_COMPACTED_TOKENS


def is_compaction(before: Step | None, call: Step) -> bool:
    """The `compacted` flag may stay set on every later call, so it counts where it first appears."""
    if call.compacted and not (before and before.compacted):
        return True
    return (
        before is not None
        and call.compacted is not False
        and was_cut(before.input_tokens or 0, call.input_tokens or 0)
    )


def history(call: Step) -> tuple[int, ...]:
    """The hashes of a call's input messages, without the system prompt."""
    content = call.content or _NO_CONTENT
    return content.messages if content.system is None else content.messages[1:]


@dataclass(eq=False)
class _Strand:
    """A thread while it is being put together."""

    calls: list[Step]
    last: Step
    """Its latest measured call, or its first call."""


def threads(view: RunView) -> list[Thread]:
    """In order of first call. Every call is in exactly one."""
    if view.threads is None:
        view.threads = _threads(view)
        _hand_out_tools(view, view.threads)
    return view.threads


def _threads(view: RunView) -> list[Thread]:
    strands: list[_Strand] = []
    # Dictionaries serve as sets in order of last use.
    by_scope: dict[str, dict[_Strand, None]] = defaultdict(dict)
    recent: dict[_Strand, None] = {}
    for call in view.calls:
        neighbours = by_scope[view.scopes.get(call.span_id, "")]
        strand = _among_neighbours(call, neighbours) or _from_elsewhere(call, recent, neighbours)
        if strand is None:
            strand = _Strand([], call)
            strands.append(strand)
        elif _returns_from_aside(strand, call):
            aside = _Strand([strand.last], strand.calls.pop())
            strands.append(aside)
            _touch(neighbours, aside)
        strand.calls.append(call)
        if is_measured(call):
            strand.last = call
        if len(strands) > 1 or strand not in neighbours:
            _touch(neighbours, strand)
            _touch(recent, strand)
    strands.sort(key=lambda strand: strand.calls[0].started_at)
    return [Thread(strand.calls) for strand in strands]


def _touch(strands: dict[_Strand, None], strand: _Strand) -> None:
    strands.pop(strand, None)
    strands[strand] = None
    if len(strands) > _MOST_CANDIDATES:
        del strands[next(iter(strands))]


def _among_neighbours(call: Step, neighbours: dict[_Strand, None]) -> _Strand | None:
    free = [strand for strand in reversed(neighbours) if _can_follow(strand, call)]
    if len(free) == 1 and _same_role(free[0].last, call):
        return free[0]
    alike = [strand for strand in free if _same_role(strand.last, call)]
    # Under a rewritten system prompt, a conversation still gains a reply and an answer to it. A critic who
    # is shown the task and a draft gains one message.
    rewritten = [strand for strand in free if len(history(call)) > len(history(strand.last)) + 1]
    for strand in (*alike, *rewritten):
        if _extends(strand.last, call):
            return strand
    alike = [strand for strand in alike if _same_task(strand.last, call)] or alike
    size = call.input_tokens or 0
    grown = [strand for strand in alike if size and (strand.last.input_tokens or 0) <= size]
    if grown:
        return max(grown, key=lambda strand: strand.last.input_tokens or 0)
    return alike[0] if alike else None


def _from_elsewhere(
    call: Step, recent: dict[_Strand, None], neighbours: dict[_Strand, None]
) -> _Strand | None:
    """For an agent that is invoked again on its history, or whose spans above have not arrived."""
    free = [strand for strand in reversed(recent) if strand not in neighbours and _can_follow(strand, call)]
    alike = [strand for strand in free if _same_role(strand.last, call)]
    for strand in alike:
        if _extends(strand.last, call):
            return strand
    for strand in alike:
        last = strand.last
        if history(last) and history(call) and not call.dropped_attributes:
            continue
        named = call.agent and call.agent == last.agent and call.session_id and last.session_id
        grew = not is_measured(call) or (call.input_tokens or 0) > (last.input_tokens or 0)
        if grew and (named or _same_task(last, call)):
            return strand
    return None


def _can_follow(strand: _Strand, call: Step) -> bool:
    last = strand.calls[-1]
    return (
        last.ended_at <= call.started_at + _CLOCK_SLACK
        and (last.agent == call.agent or not last.agent or not call.agent)
        and (last.session_id == call.session_id or not last.session_id or not call.session_id)
    )


def _same_role(last: Step, call: Step) -> bool:
    """The same model, and the same system prompt as far as both calls show it."""
    # A failed call has no response, so where only the response names the model it may have another name.
    if last.model != call.model and is_measured(last) and is_measured(call):
        return False
    ours, theirs = last.content or _NO_CONTENT, call.content or _NO_CONTENT
    if ours.system is not None and theirs.system is not None:
        return ours.system == theirs.system
    whole = ours.messages and theirs.messages and not (last.dropped_attributes or call.dropped_attributes)
    return not whole or ours.system == theirs.system


def _same_task(last: Step, call: Step) -> bool:
    ours, theirs = (last.content or _NO_CONTENT).task, (call.content or _NO_CONTENT).task
    return ours is not None and theirs is not None and ours.fingerprint == theirs.fingerprint


def _extends(last: Step, call: Step) -> bool:
    earlier, later = history(last), history(call)
    return 0 < len(earlier) < len(later) and later[: len(earlier)] == earlier


def _returns_from_aside(strand: _Strand, call: Step) -> bool:
    """Whether the last call was a guardrail, a title or the like: the conversation goes on as before it."""
    if len(strand.calls) < 2 or strand.last is not strand.calls[-1] or not is_measured(call):
        return False
    before, aside = strand.calls[-2:]
    if aside.compacted or aside.finish_reason == "tool_calls":
        return False
    if _extends(before, aside) or _extends(aside, call):
        return False
    level, size = before.input_tokens or 0, call.input_tokens or 0
    dip = level - (aside.input_tokens or 0)
    return _extends(before, call) or (was_cut(level, level - dip) and level <= size < level + dip)


def _hand_out_tools(view: RunView, found: list[Thread]) -> None:
    """Give each tool span to the call that asked for it, else to the last call before it in its scope."""
    if not view.tools:
        return
    thread_of = {call.span_id: thread for thread in found for call in thread.calls}
    asked: dict[str, Step] = {}
    latest: dict[str, Step] = {}
    begun = 0
    for tool in view.tools:
        if tool.span_id in thread_of:
            continue  # recovered from the next call's messages, so it was never waiting to be sent
        while begun < len(view.calls) and view.calls[begun].started_at < tool.started_at:
            call = view.calls[begun]
            latest[view.scopes.get(call.span_id, "")] = call
            if call.content:
                asked.update((each.call_id, call) for each in call.content.requests if each.call_id)
            begun += 1
        caller = asked.get(tool.tool_call_id) or latest.get(view.scopes.get(tool.span_id, ""))
        if caller is None and begun and len(found) == 1:
            caller = view.calls[begun - 1]
        if caller is not None:
            thread_of[caller.span_id].tools.setdefault(caller.span_id, []).append(tool)
    for thread in found:
        for tools in thread.tools.values():
            if len(tools) > 1:
                tools.sort(key=lambda tool: tool.ended_at)
