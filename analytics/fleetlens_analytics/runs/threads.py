"""Groups a run's model calls into threads. A thread is one conversation whose prompt grows.

A call is first matched with the threads under its own agent span, by content and then by prompt size. It
joins a thread under another span only if there is evidence, because wrongly joining two conversations
would look like a growing prompt.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from fleetlens_analytics.runs.merging import NO_FAULT
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import SECOND
from fleetlens_core.model.step import NO_CONTENT, Step

# Dropping old reasoning or one stale result takes less than a quarter off a prompt.
_KEPT_BY_COMPACTION = 0.75
# A smaller drop suggests two unrelated short prompts, not a history that was cut.
_MIN_COMPACTED_TOKENS = 2000
# Some SDKs round span times to the millisecond, so successive calls may seem to overlap.
CLOCK_SLACK = SECOND // 1000
# A call is compared with at most this many threads, which keeps the work linear for a wide fan-out.
_MAX_CANDIDATES = 16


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
    """Return True if the call succeeded and its prompt size is known."""
    return bool(call.input_tokens) and call.error in NO_FAULT


def was_cut(before: int, after: int) -> bool:
    """Return True if a prompt shrank by enough tokens to show that its history was cut."""
    return after < before * _KEPT_BY_COMPACTION and before - after >= _MIN_COMPACTED_TOKENS


def is_compaction(before: Step | None, call: Step) -> bool:
    """Return True if the history was cut between the two calls.

    The `compacted` flag may stay set on every later call, so it counts only where it first appears.
    """
    if call.compacted and not (before and before.compacted):
        return True
    return (
        before is not None
        and call.compacted is not False
        and was_cut(before.input_tokens or 0, call.input_tokens or 0)
    )


def history(call: Step) -> tuple[int, ...]:
    """Return the hashes of a call's input messages, without the system prompt."""
    content = call.content or NO_CONTENT
    return content.messages if content.system is None else content.messages[1:]


@dataclass(eq=False)
class _OpenThread:
    """A thread that calls are still being added to."""

    calls: list[Step]
    last: Step
    """The latest measured call, or the first call if none is measured."""


def threads(view: RunView) -> list[Thread]:
    """Return the run's threads in order of their first calls. Every call is in exactly one thread."""
    if view.threads is None:
        view.threads = _threads(view)
        _assign_tools(view, view.threads)
    return view.threads


def _threads(view: RunView) -> list[Thread]:
    open_threads: list[_OpenThread] = []
    # Dictionaries serve as sets in order of last use.
    by_scope: dict[str, dict[_OpenThread, None]] = defaultdict(dict)
    recent: dict[_OpenThread, None] = {}
    for call in view.calls:
        in_scope = by_scope[view.scopes.get(call.span_id, "")]
        thread = _match_in_scope(call, in_scope) or _match_in_other_scopes(call, recent, in_scope)
        if thread is None:
            thread = _OpenThread([], call)
            open_threads.append(thread)
        elif _follows_side_call(thread, call):
            side_call = _OpenThread([thread.last], thread.calls.pop())
            open_threads.append(side_call)
            _mark_used(in_scope, side_call)
        thread.calls.append(call)
        if is_measured(call):
            thread.last = call
        if len(open_threads) > 1 or thread not in in_scope:
            _mark_used(in_scope, thread)
            _mark_used(recent, thread)
    open_threads.sort(key=lambda thread: thread.calls[0].started_at)
    return [Thread(thread.calls) for thread in open_threads]


def _mark_used(open_threads: dict[_OpenThread, None], thread: _OpenThread) -> None:
    open_threads.pop(thread, None)
    open_threads[thread] = None
    if len(open_threads) > _MAX_CANDIDATES:
        del open_threads[next(iter(open_threads))]


def _match_in_scope(call: Step, in_scope: dict[_OpenThread, None]) -> _OpenThread | None:
    """Find the thread that the call continues, among the threads under the same agent span."""
    free = [thread for thread in reversed(in_scope) if _can_follow(thread, call)]
    if len(free) == 1 and _same_role(free[0].last, call):
        return free[0]
    alike = [thread for thread in free if _same_role(thread.last, call)]
    # A conversation whose system prompt was rewritten still gains two messages: a reply and its answer. A
    # separate critic that is shown the task and the reply has only one more message.
    rewritten = [thread for thread in free if len(history(call)) > len(history(thread.last)) + 1]
    for thread in (*alike, *rewritten):
        if _extends(thread.last, call):
            return thread
    alike = [thread for thread in alike if _same_task(thread.last, call)] or alike
    size = call.input_tokens or 0
    grown = [thread for thread in alike if size and (thread.last.input_tokens or 0) <= size]
    if grown:
        return max(grown, key=lambda thread: thread.last.input_tokens or 0)
    return alike[0] if alike else None


def _match_in_other_scopes(
    call: Step, recent: dict[_OpenThread, None], in_scope: dict[_OpenThread, None]
) -> _OpenThread | None:
    """Find the thread of an agent that is invoked again with its history, or whose ancestors are missing."""
    free = [thread for thread in reversed(recent) if thread not in in_scope and _can_follow(thread, call)]
    alike = [thread for thread in free if _same_role(thread.last, call)]
    for thread in alike:
        if _extends(thread.last, call):
            return thread
    for thread in alike:
        last = thread.last
        if history(last) and history(call) and not call.dropped_attributes:
            continue
        named = call.agent and call.agent == last.agent and call.session_id and last.session_id
        grew = not is_measured(call) or (call.input_tokens or 0) > (last.input_tokens or 0)
        if grew and (named or _same_task(last, call)):
            return thread
    return None


def _can_follow(thread: _OpenThread, call: Step) -> bool:
    """Return True if the call starts after the thread's last call, and nothing that they name differs."""
    last = thread.calls[-1]
    return (
        last.ended_at <= call.started_at + CLOCK_SLACK
        and last.thread == call.thread
        and (last.agent == call.agent or not last.agent or not call.agent)
        and (last.session_id == call.session_id or not last.session_id or not call.session_id)
    )


def _same_role(last: Step, call: Step) -> bool:
    """Return True if the calls have the same model and, as far as both show it, the same system prompt."""
    # If only the response names the model, a failed call may have another model name. Do not compare those.
    if last.model != call.model and is_measured(last) and is_measured(call):
        return False
    earlier, later = last.content or NO_CONTENT, call.content or NO_CONTENT
    if earlier.system is not None and later.system is not None:
        return earlier.system == later.system
    whole = earlier.messages and later.messages and not (last.dropped_attributes or call.dropped_attributes)
    return not whole or earlier.system == later.system


def _same_task(last: Step, call: Step) -> bool:
    earlier, later = (last.content or NO_CONTENT).task, (call.content or NO_CONTENT).task
    return earlier is not None and later is not None and earlier.fingerprint == later.fingerprint


def _extends(last: Step, call: Step) -> bool:
    """Return True if the call's messages start with all the messages of `last`, and add more."""
    earlier, later = history(last), history(call)
    return 0 < len(earlier) < len(later) and later[: len(earlier)] == earlier


def _follows_side_call(thread: _OpenThread, call: Step) -> bool:
    """Return True if the thread's last call was a side call, such as a guardrail or a request for a title.

    After a side call, the conversation continues from where it was before that call.
    """
    if len(thread.calls) < 2 or thread.last is not thread.calls[-1] or not is_measured(call):
        return False
    before, side_call = thread.calls[-2:]
    if side_call.compacted or side_call.finish_reason == "tool_calls":
        return False
    if _extends(before, side_call) or _extends(side_call, call):
        return False
    # Without messages to compare, look for a dip in prompt size that is undone at once, such as 9,000 tokens,
    # then 400, then 9,300. After a real compaction, the prompt would stay small.
    level, size = before.input_tokens or 0, call.input_tokens or 0
    dip = level - (side_call.input_tokens or 0)
    return _extends(before, call) or (was_cut(level, level - dip) and level <= size < level + dip)


def _assign_tools(view: RunView, found: list[Thread]) -> None:
    """Assign each tool span to the call that requested it, or else to the previous call in its scope."""
    if not view.tools:
        return
    thread_of = {call.span_id: thread for thread in found for call in thread.calls}
    asked: dict[str, Step] = {}
    latest: dict[str, Step] = {}
    begun = 0
    for tool in view.tools:
        if tool.span_id in thread_of:
            continue  # it comes from the next call's messages, so its result is already in a prompt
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
