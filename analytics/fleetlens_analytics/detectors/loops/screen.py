"""The loop detector's screen. It fires shortly before a loop could be suspected."""

import math
from array import array
from collections.abc import Sequence

import msgspec

from fleetlens_analytics.detectors.loops.attempts import is_judgement
from fleetlens_analytics.detectors.loops.handoffs import is_handoff_tool
from fleetlens_analytics.detectors.screens import (
    AGENT_STEP,
    LLM_STEP,
    MAX_NAMES,
    TOOL_STEP,
    Screen,
    ScreenContext,
    ToolUse,
)
from fleetlens_core.model.digest import Digest, Mark
from fleetlens_core.model.norm import NORMS, Norm
from fleetlens_core.model.step import Content, ErrorClass, Step

_FAILURE_MARKS = frozenset((Mark.ERROR, Mark.FAILED))
# Results that only say the same in other words repeat no fingerprint. So a run is also checked whenever its
# tool calls have grown by a share. That costs a few times its length, where every call would cost the square.
_FIRST_CHECK, _CHECK_GROWTH = 9, 1.25
# Once a run has repeated itself, this many more steps fire, to show at once that it moved on.
_STEPS_AFTER = 3
_ANY_FAILURE, _BLANK_REPLY = 1, 2  # these stand in for fingerprints


class _Thresholds(msgspec.Struct, frozen=True):
    repeats: int
    reviews: int
    """This and `repeats` are one less than the rules require, so that the screen fires in time."""
    history: int
    """How many fingerprints to remember."""
    calls: float
    tools: float
    tokens: float
    """This, `calls` and `tools` are the 99th percentiles of a run's size, or infinity if not yet learned."""


class LoopScreen(Screen):
    """Fires when something repeats, when errors, handoffs or reviews add up, or when the run is very long."""

    agents: tuple[str, ...] = ()
    calls: int = 0
    tools: int = 0
    tokens: int = 0
    errors: int = 0
    handoffs: int = 0
    tool_judgements: int = 0
    tool_uses: int = 0
    next_check: int = _FIRST_CHECK
    """The value of `tool_uses` at which to fire anyway."""
    steps_to_follow: int = 0
    replies: int = 0
    """Replies that request no tool. In a long series of them, some may be reviews."""
    fingerprints: "array[int]" = msgspec.field(default_factory=lambda: array("q"))
    """Those of the latest replies, tool calls and results."""

    def check(self, step: Step, tool_uses: Sequence[ToolUse], context: ScreenContext) -> bool:
        kind = step.kind
        if kind is LLM_STEP:
            if not self.agents or (step.agent and step.agent not in self.agents):
                resource = step.resource_labels
                self._add_agent(step.agent or resource.get("agent") or resource.get("service", ""))
        elif kind is AGENT_STEP:
            self._add_agent(step.agent)
        if not (kind is LLM_STEP or kind is TOOL_STEP or step.content or step.error):
            return False
        limits = context.cache.get(("loop", self.agents)) or _thresholds(self.agents, context)

        fired = False
        if kind is TOOL_STEP:
            self.tools += 1
            fired = self.tools > limits.tools
            if is_handoff_tool(step.tool or step.name):
                fired |= self._count_handoff(limits)
        elif kind is LLM_STEP:
            self.calls += 1
            self.tokens += (step.input_tokens or 0) + (step.output_tokens or 0)
            fired = self.calls > limits.calls or self.tokens > limits.tokens
        if step.content and kind is not TOOL_STEP and kind is not AGENT_STEP:
            fired |= self._check_reply(step.content, limits)
        for arguments, result in tool_uses:
            fired |= self._check_tool_use(arguments, result, limits)
        if step.error:
            self.errors += 1
            fired |= self.errors > limits.repeats or step.error is ErrorClass.STEP_LIMIT
        follows = self.steps_to_follow > 0
        self.steps_to_follow = _STEPS_AFTER if fired else max(0, self.steps_to_follow - 1)
        self.tool_uses += len(tool_uses)
        if is_due := self.tool_uses >= self.next_check:
            self.next_check = math.ceil(self.tool_uses * _CHECK_GROWTH)
        return fired or follows or is_due

    def _check_reply(self, content: Content, limits: _Thresholds) -> bool:
        fired = bool(content.blank) and self._repeats(_BLANK_REPLY, limits)
        if reply := content.output:
            fired = self._repeats(reply.fingerprint, limits) or Mark.REPEATS_ITSELF in reply.marks
            if Mark.HANDS_OFF in reply.marks:
                fired |= self._count_handoff(limits)
            if not content.requests or is_judgement(reply):
                self.replies += 1
                fired |= self.replies >= 2 * limits.reviews
        for request in content.requests:
            if is_handoff_tool(request.tool):
                fired |= self._count_handoff(limits)
        return fired

    def _check_tool_use(self, arguments: Digest | None, result: Digest | None, limits: _Thresholds) -> bool:
        fired = False
        if arguments:
            action = arguments.loose or arguments.fingerprint
            fired = self._repeats(hash((action, result.fingerprint)) if result else action, limits)
        if result and Mark.OK not in result.marks:
            # A result that quotes its arguments has a new fingerprint each time. Errors often do.
            failed = not _FAILURE_MARKS.isdisjoint(result.marks)
            fired |= self._repeats(_ANY_FAILURE if failed else result.loose or result.fingerprint, limits)
        if result and is_judgement(result):
            self.tool_judgements += 1
            fired |= self.tool_judgements > 1
        return fired

    def _add_agent(self, agent: str) -> None:
        if agent and agent not in self.agents:
            self.agents = (*self.agents[: MAX_NAMES - 1], agent)

    def _repeats(self, fingerprint: int, limits: _Thresholds) -> bool:
        """Remember the fingerprint, and return True if it has appeared often enough among the latest."""
        self.fingerprints.append(fingerprint)
        if len(self.fingerprints) > limits.history:
            del self.fingerprints[0]
        return self.fingerprints.count(fingerprint) >= limits.repeats

    def _count_handoff(self, limits: _Thresholds) -> bool:
        self.handoffs += 1
        return self.handoffs > limits.repeats


def _thresholds(agents: tuple[str, ...], context: ScreenContext) -> _Thresholds:
    """Compute and cache the thresholds. The run may belong to any of the agents, so the lowest apply."""
    rules = context.settings.loops
    norms = [norm for agent in agents if (norm := context.learned.get(NORMS, agent, Norm))]
    thresholds = context.cache["loop", agents] = _Thresholds(
        repeats=rules.repeats - 1,
        reviews=min(rules.repeats, rules.revisions) - 1,
        history=2 * rules.repeats * rules.longest_cycle,
        calls=min((norm.llm_calls.p99 for norm in norms if norm.llm_calls), default=math.inf),
        tools=min((norm.tool_calls.p99 for norm in norms if norm.tool_calls), default=math.inf),
        tokens=min((norm.tokens.p99 for norm in norms if norm.tokens), default=math.inf),
    )
    return thresholds
