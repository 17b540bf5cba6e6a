"""Screens for runs that are much larger than their agent's usual ones. `unusual.py` has the rules."""

import math
from collections.abc import Sequence

import msgspec

from fleetlens_analytics.detectors.loops.unusual import RunawayLimits, long_run_tools, runaway_limits
from fleetlens_analytics.detectors.screens import (
    AGENT_STEP,
    LLM_STEP,
    MAX_NAMES,
    TOOL_STEP,
    ScreenContext,
    ToolUse,
)
from fleetlens_analytics.runs.prices import price
from fleetlens_core.model.norm import NORMS, Norm
from fleetlens_core.model.step import Step

_Limits = tuple[list[RunawayLimits], float]
"""The limits of each agent that the run may belong to, and the fewest tool calls that may show a shape."""


class Size(msgspec.Struct, gc=False):
    """Fires once at each limit that the run passes, and at each tool call of a long run without content."""

    agents: tuple[str, ...] = ()
    calls: int = 0
    tokens: int = 0
    usd: float = 0
    passed: int = 0
    tools: int = 0
    """How many of the latest tool spans in a row lack their arguments or their result."""

    def check(self, step: Step, tool_uses: Sequence[ToolUse], context: ScreenContext) -> bool:
        kind = step.kind
        if kind is TOOL_STEP:
            self.tools = (
                0 if step.content and step.content.arguments and step.content.result else self.tools + 1
            )
            return self.tools > 0 and self.tools > self._limits(context)[1]
        if kind is LLM_STEP:
            if not self.agents or (step.agent and step.agent not in self.agents):
                resource = step.resource_labels
                self._add_agent(step.agent or resource.get("agent") or resource.get("service", ""))
            self.calls += not step.error
            self.tokens += (step.input_tokens or 0) + (step.output_tokens or 0)
        elif kind is AGENT_STEP:
            self._add_agent(step.agent)
        else:
            return False
        if not (limits := self._limits(context)[0]):
            return False
        if kind is LLM_STEP and (found := price(step, context.settings)):
            self.usd += found.least_usd
        before, self.passed = self.passed, 0
        for calls, tokens, usd in limits:
            self.passed += (self.calls > calls) + (self.tokens > tokens) + (self.usd > usd)
        return self.passed > before

    def _add_agent(self, agent: str) -> None:
        if agent and agent not in self.agents:
            self.agents = (*self.agents[: MAX_NAMES - 1], agent)

    def _limits(self, context: ScreenContext) -> _Limits:
        limits: _Limits | None = context.cache.get(("size", self.agents))
        if limits is None:
            norms = [norm for agent in self.agents if (norm := context.learned.get(NORMS, agent, Norm))]
            limits = context.cache["size", self.agents] = (
                [runaway_limits(norm, context.settings.loops) for norm in norms],
                min(filter(None, map(long_run_tools, norms)), default=math.inf),
            )
        return limits
