"""The loop detector's screen. It fires shortly before a loop could be suspected, and while one may go on.

Each part follows a rule of the detector, with less memory and more suspicion: `novelty.py` the rules for
repeated calls and replies, `reviews.py` the rule for revisions, and `size.py` the rules for large runs.
"""

from collections.abc import Sequence

import msgspec

from fleetlens_analytics.detectors.loops.handoffs import is_handoff, is_handoff_tool
from fleetlens_analytics.detectors.loops.screen.novelty import Novelty
from fleetlens_analytics.detectors.loops.screen.reviews import Reviews
from fleetlens_analytics.detectors.loops.screen.size import Size
from fleetlens_analytics.detectors.screens import TOOL_STEP, Screen, ScreenContext, ToolUse
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.step import ErrorClass, Step


class LoopScreen(Screen):
    size: Size = msgspec.field(default_factory=Size)
    novelty: Novelty = msgspec.field(default_factory=Novelty)
    reviews: Reviews = msgspec.field(default_factory=Reviews)
    handoffs: int = 0
    """Since the last tool call that was not a handoff, and that brought something new."""

    def check(self, step: Step, tool_uses: Sequence[ToolUse], context: ScreenContext) -> bool:
        rules = context.settings.loops
        if step.tool in rules.ignore_tools:
            return False
        passed = self.size.passed
        is_large = self.size.check(step, context, is_parallel=self.novelty.is_parallel)
        stalls = self.novelty.check(step, tool_uses, rules)
        if self.size.passed > passed or (stalls and self.novelty.may_be_long_cycle(rules)):
            self.ask_for_whole_run()
        fired = is_large or stalls
        if step.error:
            fired |= step.error is ErrorClass.STEP_LIMIT
        if content := step.content:
            fired |= self.reviews.check(step, content, tool_uses, rules)
            fired |= content.output is not None and Mark.REPEATS_ITSELF in content.output.marks
        if (
            is_handoff(step)
            if content
            else step.kind is TOOL_STEP and is_handoff_tool(step.tool or step.name)
        ):
            self.handoffs += 1
            fired |= self.handoffs >= rules.repeats
        elif self.handoffs and step.kind is TOOL_STEP and not self.novelty.tool_doubts:
            self.handoffs = 0
        return fired
