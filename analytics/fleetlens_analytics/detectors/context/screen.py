"""The screen that `context_risk` and `context_exhausted` share."""

import math
from collections.abc import Sequence

from fleetlens_analytics.detectors.context.chance import CHARS_PER_TOKEN
from fleetlens_analytics.detectors.context.exhaustion import CUT_OFF_REASONS
from fleetlens_analytics.detectors.context.truncation import chars_of, has_stalled, is_cut_to_size
from fleetlens_analytics.detectors.context.windows import SMALLEST_WINDOW, Window, window_for
from fleetlens_analytics.detectors.screens import (
    LLM_STEP,
    TOOL_STEP,
    Screen,
    ScreenContext,
    ToolUse,
)
from fleetlens_core.model.step import Step


class ContextScreen(Screen):
    """Fires when the next prompt may reach the warning level, a prompt or reply is cut, or a step fails."""

    prompt_tokens: int = 0
    prompt_chars: int = 0
    largest_growth: int = 0
    """The most tokens that a prompt has gained from one call to the next."""
    room: float = math.inf
    """The tokens that the latest call's thread can gain before it reaches the warning level."""
    least_room: float = math.inf
    """The least room after any call. A tool's result may go to another thread than the latest."""

    def check(self, step: Step, tool_uses: Sequence[ToolUse], context: ScreenContext) -> bool:
        if step.kind is TOOL_STEP:
            if content := step.content:
                result_tokens = content.result.chars / CHARS_PER_TOKEN if content.result else 0
                self.room -= result_tokens
                if result_tokens >= self.least_room:
                    return True
        elif step.kind is LLM_STEP:
            tokens = step.input_tokens or 0
            if self.prompt_tokens and tokens - self.prompt_tokens > self.largest_growth:
                self.largest_growth = tokens - self.prompt_tokens
            seems_cut = self._seems_cut(step, tokens) if step.content and tokens else False
            self.prompt_tokens = tokens
            self.room = _warning_level(step, context) - tokens - (step.output_tokens or 0)
            if self.room < self.least_room:
                self.least_room = self.room
            if seems_cut or step.error or step.finish_reason in CUT_OFF_REASONS:
                return True
        elif step.error:
            return True  # a context error can also be recorded on a span that encloses the model call
        return self.largest_growth >= self.room

    def _seems_cut(self, call: Step, tokens: int) -> bool:
        before, self.prompt_chars = self.prompt_chars, chars_of(call)
        stalled = before > 0 and has_stalled(self.prompt_chars - before, tokens - self.prompt_tokens)
        return tokens >= SMALLEST_WINDOW and (stalled or is_cut_to_size(call))


def _warning_level(call: Step, context: ScreenContext) -> float:
    """Return the size of prompt, in tokens, below which there is never a `context_risk` finding."""
    key = "window", call.model, call.response_model, call.provider
    try:
        window: Window | None = context.cache[key]
    except KeyError:
        window = context.cache[key] = window_for(call, 0, context.settings, context.learned)
    return window.input_limit(call) * context.settings.context.warn_share if window else math.inf
