"""Screens for runs that are much larger than their agent's usual ones. `unusual.py` has the rules."""

import math
import struct
from itertools import groupby
from operator import itemgetter

import msgspec
from xxhash import xxh32_intdigest

from fleetlens_analytics.detectors.loops.unusual import (
    RunawayLimits,
    long_run_tools,
    min_moves,
    runaway_limits,
)
from fleetlens_analytics.detectors.screens import (
    AGENT_STEP,
    LLM_STEP,
    MAX_NAMES,
    TOOL_STEP,
    ScreenContext,
)
from fleetlens_analytics.runs.prices import price
from fleetlens_core.model.norm import NORMS, Norm
from fleetlens_core.model.step import Step
from fleetlens_core.settings.analytics import LoopSettings

_TOOL_CALL = struct.Struct("qBB")
"""A tool call's start time, and one byte each for its turn and its name. A false match only adds firings."""
_REMEMBERED_BYTES = 64 * _TOOL_CALL.size

_Limits = tuple[list[RunawayLimits], float]
"""The limits of each agent that the run may belong to, and the fewest tool calls that may show a shape."""


class Size(msgspec.Struct, gc=False):
    """Fires once at each limit that the run passes, and while a long run without content is in a cycle."""

    agents: tuple[str, ...] = ()
    calls: int = 0
    tokens: int = 0
    usd: float = 0
    passed: int = 0
    tools: int = 0
    """How many of the latest tool spans in a row lack their arguments or their result."""
    latest_tools: bytes = b""

    def check(self, step: Step, context: ScreenContext, *, is_parallel: bool) -> bool:
        kind = step.kind
        if kind is TOOL_STEP:
            if step.content and step.content.arguments and step.content.result:
                self.tools = 0
                return False
            self.tools += 1
            name = xxh32_intdigest((step.tool or step.name).encode()) & 0xFF
            packed = _TOOL_CALL.pack(step.started_at, self.calls & 0xFF, name)
            self.latest_tools = (self.latest_tools + packed)[-_REMEMBERED_BYTES:]
            if self.tools <= (usual := self._limits(context)[1]):
                return False
            # In several lanes, one lane's order of tools does not show in the run's.
            has_lanes = is_parallel or len(self.agents) > 1
            return has_lanes or self._is_in_cycle(int(usual), context.settings.loops)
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

    def _is_in_cycle(self, usual: int, rules: LoopSettings) -> bool:
        """As in the rule, tools are in order of start, and one turn's calls of a tool are one move."""
        calls = sorted(_TOOL_CALL.iter_unpack(self.latest_tools), key=itemgetter(0))
        moves = bytes(name for (_, name), _ in groupby(calls, key=itemgetter(1, 2)))
        for size in range(1, rules.longest_cycle + 1):
            # Leave out the oldest move, because some calls of its turn may be forgotten.
            latest = moves[1:][-max(usual, min_moves(size, rules)) :]
            if latest[size:] == latest[:-size]:
                return True
        return False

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
