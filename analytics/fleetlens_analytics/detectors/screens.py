"""Screens: cheap checks on each arriving step that decide which runs to assess at once.

Assessing a run takes time in proportion to its length, so under load the tracker makes most runs wait for
their routine turn. A run goes to the front of the queue when one of its screens fires. A screen may fire
when there is nothing to find. If a screen misses a step, the finding is still made, but later.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from fleetlens_core.model.digest import Digest
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings import Settings

ToolUse = tuple[Digest | None, Digest | None]
"""The arguments and the result of one tool call. Either is None if the step does not show it."""

# Screens test a step's kind many times, and on Python 3.11 `StepKind.LLM` is much slower than a global name.
LLM_STEP, TOOL_STEP, AGENT_STEP = StepKind.LLM, StepKind.TOOL, StepKind.AGENT

MAX_NAMES = 16
"""How many agents, models or system prompts a screen may remember for one run."""

# The evidence for a finding can arrive a step or two after the step that fired a screen. It can be in the
# enclosing span or, if tool spans have no content, in the input messages of the next model call.
_FOLLOW_UP_STEPS = 2


@dataclass(slots=True)
class ScreenContext:
    """What the screens of all runs share. Make a new one for each tick, because `cache` is never cleared."""

    settings: Settings
    learned: Learned
    cache: dict[Hashable, Any] = field(default_factory=dict)
    """For values that are too slow to look up at every step. Start each key with the value's name."""


class Screen(msgspec.Struct, gc=False):
    """The base class of a detector's screen. Each open run has one instance, with its state in the fields.

    The tracker holds up to 100,000 open runs, so the fields must stay small however long a run is.
    """

    def check(self, step: Step, tool_uses: Sequence[ToolUse], context: ScreenContext) -> bool:
        """Return True if the run may have a new finding now that this step has arrived.

        `tool_uses` come from the step itself if it is a tool span. If the run's tool spans have no content,
        they come from the messages of a model call.
        """
        raise NotImplementedError


class RunScreens(msgspec.Struct, gc=False):
    """All the screens of one open run."""

    screens: tuple[Screen, ...]
    follow_up_steps: int = 0
    tools_have_content: bool = False

    def check(self, step: Step, context: ScreenContext) -> bool:
        """Show a new step to every screen. Return True if the run should be assessed at once."""
        tool_uses: Sequence[ToolUse] = ()
        if content := step.content:
            if step.kind is TOOL_STEP:
                self.tools_have_content = bool(content.arguments and content.result)
                tool_uses = [(content.arguments, content.result)]
            elif not self.tools_have_content and step.kind is not AGENT_STEP:
                requested = [(request.arguments, None) for request in content.requests]
                tool_uses = [*requested, *[(each.arguments, each.result) for each in content.returns]]
        fired = False
        for screen in self.screens:
            if screen.check(step, tool_uses, context):
                fired = True
        if fired:
            self.follow_up_steps = _FOLLOW_UP_STEPS
        elif self.follow_up_steps:
            self.follow_up_steps -= 1
            return not self.tools_have_content or step.kind not in (LLM_STEP, TOOL_STEP)
        return fired
