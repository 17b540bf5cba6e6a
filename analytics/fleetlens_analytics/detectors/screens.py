"""Screens: cheap checks on each arriving step that decide which runs to assess at once.

Assessing a run takes time in proportion to its length, so under load the tracker makes most runs wait for
their routine turn. A run goes to the front of the queue when one of its screens fires. A screen may fire
when there is nothing to find. If a screen misses a step, the finding is still made, but later.

A long run may keep a screen firing, as when it is stuck or stays near its context limit. To assess all of it
at every step would cost the square of its length. So after many firings in a row, only its latest steps are
assessed, and the whole run only if those show a change. `runs/tail.py` does that.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from fleetlens_core.model.digest import Digest
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import Content, Step, StepKind
from fleetlens_core.settings import Settings

ToolUse = tuple[Digest | None, Digest | None]
"""The arguments and the result of one tool call. Either is None if the step does not show it."""

# Screens test a step's kind many times, and on Python 3.11 `StepKind.LLM` is much slower than a global name.
LLM_STEP, TOOL_STEP, AGENT_STEP = StepKind.LLM, StepKind.TOOL, StepKind.AGENT

MAX_NAMES = 16
"""How many agents, models or system prompts a screen may remember for one run."""

# The evidence for a finding can arrive a step or two after the step that fired a screen. It can be in the
# enclosing span or, if tool spans have no content, in the input messages of the next model call.
_STEPS_FOR_EVIDENCE = 2
_STEPS_TO_MOVE_ON = 3  # a run that has a finding is followed for this long, to show at once that it recovered
_FIRINGS_IN_A_ROW = 64  # enough to confirm a loop of the longest cycle, with the default settings
_STEPS_BETWEEN_ROWS = 32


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

    firings: int = 0
    fired_at: int = 0
    """`RunScreens` keeps these two: the firings in the latest row, and the step of the last one."""

    def check(self, step: Step, tool_uses: Sequence[ToolUse], context: ScreenContext) -> bool:
        """Return True if the run may have a new finding now that this step has arrived.

        `tool_uses` come from the step itself if it is a tool span. If the run's tool spans have no content,
        they come from the messages of a model call.
        """
        raise NotImplementedError

    def ask_for_whole_run(self) -> None:
        """Call this before firing for something that a tail cannot show. It begins a new row of firings."""
        self.firings = 0


class RunScreens(msgspec.Struct, gc=False):
    """All the screens of one open run."""

    screens: tuple[Screen, ...]
    steps: int = 0
    fired_at: int | None = None
    tools_have_content: bool = False
    want_whole_run: bool = False
    """True if the latest firing was one of the first in its row."""

    def check(self, step: Step, context: ScreenContext, *, has_findings: bool = False) -> bool:
        """Show a new step to every screen. Return True if the run should be assessed at once."""
        self.steps += 1
        tool_uses = self._tool_uses(step, step.content) if step.content else ()
        for screen in self.screens:
            if screen.check(step, tool_uses, context):
                self._count_firing(screen)
        if self.fired_at is None:
            return False
        since = self.steps - self.fired_at
        may_bring_evidence = not self.tools_have_content or step.kind not in (LLM_STEP, TOOL_STEP)
        return since <= (_STEPS_TO_MOVE_ON if has_findings else _STEPS_FOR_EVIDENCE * may_bring_evidence)

    def _tool_uses(self, step: Step, content: Content) -> Sequence[ToolUse]:
        if step.kind is TOOL_STEP:
            self.tools_have_content = bool(content.arguments and content.result)
            return [(content.arguments, content.result)]
        if self.tools_have_content or step.kind is AGENT_STEP:
            return ()
        requested = [(request.arguments, None) for request in content.requests]
        return [*requested, *[(each.arguments, each.result) for each in content.returns]]

    def _count_firing(self, screen: Screen) -> None:
        screen.firings = 1 + (screen.firings if self.steps - screen.fired_at <= _STEPS_BETWEEN_ROWS else 0)
        by_another = self.want_whole_run and self.fired_at == self.steps
        self.want_whole_run = by_another or screen.firings <= _FIRINGS_IN_A_ROW
        screen.fired_at = self.fired_at = self.steps
