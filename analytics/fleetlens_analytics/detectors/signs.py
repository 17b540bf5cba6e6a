"""A glance at each step as it arrives, to tell which runs must be examined at once.

Every finding on an open run comes with a sign here, and many signs come to nothing. A finding without
one would still be made, but under load only when the run's turn comes.
"""

from array import array
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from fleetlens_analytics.detectors.context.exhaustion import CUT_OFF
from fleetlens_analytics.detectors.context.pace import CHARS_PER_TOKEN
from fleetlens_analytics.detectors.context.windows import Window, window_for
from fleetlens_analytics.detectors.loops.attempts import judges
from fleetlens_analytics.detectors.loops.handoffs import names_handoff
from fleetlens_core.model.digest import TAMPERS, Digest, Mark
from fleetlens_core.model.norm import NORMS, Norm
from fleetlens_core.model.step import Content, ErrorClass, Step, StepKind
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings

# The proof may come a step or two after the sign: in the span around it, or, where tools' spans lack
# content, in the next call's history.
_AFTERMATH = 2
_FAILURES = frozenset((Mark.ERROR, Mark.FAILED))
_RECENT_REPLIES = 10  # five drafts, with their reviews
_MOST_KEPT = 16  # agents, models and roles, for each run
_NEVER = float("inf")


class _Usual(NamedTuple):
    calls: float = _NEVER
    tools: float = _NEVER
    tokens: float = _NEVER


class Bounds:
    """What signs are judged by. It remembers every answer, so make one for each tick."""

    def __init__(self, settings: Settings, learned: Learned) -> None:
        self.repeats = settings.loops.repeats - 1
        self.revisions = settings.loops.revisions - 1
        self.memory = 2 * settings.loops.repeats * settings.loops.longest_cycle
        self._settings, self._learned = settings, learned
        self._share = settings.context.warn_share
        self._windows: dict[tuple[str, str, str], Window | None] = {}
        self._usual: dict[tuple[str, ...], _Usual] = {}

    def crowded_from(self, call: Step) -> float:
        """The size of prompt below which nobody is warned."""
        key = call.model, call.response_model, call.provider
        if key not in self._windows:
            self._windows[key] = window_for(call, 0, self._settings, self._learned)
        window = self._windows[key]
        return window.input_limit(call) * self._share if window else _NEVER

    def usual(self, agents: tuple[str, ...]) -> _Usual:
        """The least of each figure, since the run may be filed under any of these agents."""
        if agents not in self._usual:
            norms = filter(None, (self._learned.get(NORMS, agent, Norm) for agent in agents))
            figures = zip(*((norm.llm_calls, norm.tool_calls, norm.tokens) for norm in norms), strict=True)
            least = (min(each.p99 if each else _NEVER for each in figure) for figure in figures)
            self._usual[agents] = _Usual(*least)
        return self._usual[agents]


@dataclass(slots=True)
class Signs:
    """What a glance remembers of one run."""

    _agents: tuple[str, ...] = ()
    _aftermath: int = 0
    _calls: int = 0
    _tools: int = 0
    _tokens: int = 0
    _cached: int = 0
    _failures: int = 0
    _handoffs: int = 0
    _verdicts: int = 0
    _reviews: int = 0  # a bit for each recent reply
    _tools_shown: bool = False
    _prompt: int = 0
    _growth: int = 0
    _room: float = _NEVER
    """Tokens that the latest call's thread can gain before anyone is warned."""
    _least_room: float = _NEVER
    """The least of any call, since a tool's result may go to a thread other than the latest."""
    _said: "array[int]" = field(default_factory=partial(array, "q"))
    _latest: dict[str | int | None, tuple[int, int]] = field(default_factory=dict)

    def notice(self, step: Step, bounds: Bounds) -> bool:
        """Whether the run may have a new finding now."""
        kind, content = step.kind, step.content
        found = False
        if kind is StepKind.TOOL:
            found = self._of_tool(step, bounds)
        elif kind is StepKind.LLM:
            found = self._of_call(step, bounds)
        elif kind is StepKind.AGENT:
            self._meet(step.agent)
            content = None
        if content and kind is not StepKind.TOOL:
            found |= bool(content.messages) and self._of_prompt(content)
            found |= self._of_reply(content, bounds)
        if step.error:
            self._failures += 1
            found |= kind is not StepKind.TOOL or step.error is ErrorClass.STEP_LIMIT
            found |= self._failures > bounds.repeats
        if found:
            self._aftermath = _AFTERMATH
        elif self._aftermath:
            self._aftermath -= 1
            found = not self._tools_shown or kind not in (StepKind.LLM, StepKind.TOOL)
        return found or self._growth >= self._room

    def _of_tool(self, tool: Step, bounds: Bounds) -> bool:
        self._tools += 1
        found = self._tools > bounds.usual(self._agents).tools
        found |= names_handoff(tool.tool or tool.name) and self._hands_off(bounds)
        if content := tool.content:
            self._tools_shown = bool(content.arguments and content.result)
            tokens = content.result.chars / CHARS_PER_TOKEN if content.result else 0
            self._room -= tokens
            found |= tokens >= self._least_room
            found |= self._of_action(content.arguments, content.result, bounds)
        return found

    def _of_call(self, call: Step, bounds: Bounds) -> bool:
        resource = call.resource_labels
        if call.agent or not self._agents:
            self._meet(call.agent or resource.get("agent") or resource.get("service", ""))
        size, reply = call.input_tokens or 0, call.output_tokens or 0
        if self._prompt:
            self._growth = max(self._growth, size - self._prompt)
        self._prompt, self._room = size, bounds.crowded_from(call) - size - reply
        self._least_room = min(self._least_room, self._room)
        self._calls += 1
        self._tokens += size + reply
        usual = bounds.usual(self._agents)
        read = call.cache_read_tokens or 0
        collapsed = 2 * read < self._cached
        self._cached = max(self._cached, read + (call.cache_write_tokens or 0))
        weights = call.response_model, call.labels.get("checkpoint"), resource.get("checkpoint")
        served = hash(weights), 0
        before = self._latest.get(call.model)
        if before != served:
            self._keep(call.model, served)
        return (
            collapsed
            or before not in (None, served)
            or call.finish_reason in CUT_OFF
            or self._calls > usual.calls
            or self._tokens > usual.tokens
        )

    def _of_prompt(self, content: Content) -> bool:
        """Whether it fails to extend the last one under its system prompt."""
        messages = content.messages
        length, prefix = self._latest.get(content.system, (0, 0))
        self._keep(content.system, (len(messages), hash(messages)))
        return hash(messages[:length]) != prefix if length else self._calls > 1

    def _of_reply(self, content: Content, bounds: Bounds) -> bool:
        found = False
        if reply := content.output:
            found = self._recurs(reply.fingerprint, bounds)
            found |= Mark.HANDS_OFF in reply.marks and self._hands_off(bounds)
            if judges(reply) or not content.requests:
                review = judges(reply) or Mark.CRITIQUE in reply.marks
                self._reviews = (self._reviews << 1 | review) % 2**_RECENT_REPLIES
                found |= self._reviews.bit_count() >= min(bounds.repeats, bounds.revisions) - judges(reply)
        for request in content.requests:
            found |= names_handoff(request.tool) and self._hands_off(bounds)
        if not self._tools_shown:
            actions = [(each.arguments, None) for each in content.requests]
            for arguments, result in [*actions, *((r.arguments, r.result) for r in content.returns)]:
                found |= self._of_action(arguments, result, bounds)
        return found

    def _of_action(self, arguments: Digest | None, result: Digest | None, bounds: Bounds) -> bool:
        found = False
        if arguments:
            found = any(mark.startswith(TAMPERS) for mark in arguments.marks)
            action = 0 if Mark.WAITS in arguments.marks else arguments.loose or arguments.fingerprint
            found |= self._recurs(hash((action, result.fingerprint)) if result and action else action, bounds)
        if result and not _FAILURES.isdisjoint(result.marks):
            found |= self._recurs(result.fingerprint, bounds)
        if result and judges(result):
            self._verdicts += 1
            found |= self._verdicts > 1
        return found

    def _meet(self, agent: str) -> None:
        if agent and agent not in self._agents:
            self._agents = (*self._agents[: _MOST_KEPT - 1], agent)

    def _recurs(self, key: int, bounds: Bounds) -> bool:
        self._said.append(key)
        if len(self._said) > bounds.memory:
            del self._said[0]
        return self._said.count(key) >= bounds.repeats

    def _hands_off(self, bounds: Bounds) -> bool:
        self._handoffs += 1
        return self._handoffs > bounds.repeats

    def _keep(self, key: str | int | None, value: tuple[int, int]) -> None:
        self._latest[key] = value
        if len(self._latest) > _MOST_KEPT:
            del self._latest[next(iter(self._latest))]
