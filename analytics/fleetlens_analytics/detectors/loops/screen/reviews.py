"""Screens for revisions that get no closer to an approval. `attempts.py` and `reflexion.py` have the rule."""

import math
from collections.abc import Sequence

import msgspec

from fleetlens_analytics.detectors.loops.attempts import is_judgement
from fleetlens_analytics.detectors.loops.evidence import Stall
from fleetlens_analytics.detectors.screens import AGENT_STEP, TOOL_STEP, ToolUse
from fleetlens_core.model.digest import Digest, Mark
from fleetlens_core.model.step import Content, Step
from fleetlens_core.settings.analytics import LoopSettings


class _Turns(msgspec.Struct, frozen=True, gc=False):
    """How a model that reviews itself has alternated between drafts and reviews."""

    attempts: int = 0
    has_draft: bool = False
    in_review: bool = True

    def after(self, reply: Digest) -> "_Turns":
        if self.in_review and not is_judgement(reply):
            return _Turns(self.attempts, has_draft=True, in_review=False)
        return _Turns(0 if Mark.APPROVED in reply.marks else self.attempts + self.has_draft, self.has_draft)


class Reviews(msgspec.Struct, gc=False):
    """Counts the verdicts of tools, and the replies that may be drafts and their reviews."""

    tool_verdicts: int = 0
    replies: int = 0
    speaker: int | None = None
    has_one_speaker: bool = True
    turns: _Turns = _Turns()
    turns_if_thought: _Turns = _Turns()
    """What `turns` is if a tool call comes next, because the latest reply was then only thinking."""

    def check(self, step: Step, content: Content, tool_uses: Sequence[ToolUse], rules: LoopSettings) -> bool:
        fired = False
        for _, result in tool_uses:
            if result and is_judgement(result):
                self.tool_verdicts += 1
                fired |= self.tool_verdicts >= _fewest_attempts(rules) and Mark.APPROVED not in result.marks
        if step.kind is TOOL_STEP:
            self.turns = self.turns_if_thought
        elif step.kind is not AGENT_STEP and content.output:
            speaker = hash((step.agent, content.system))
            self.has_one_speaker &= self.speaker in (None, speaker)
            self.speaker = speaker
            if not content.requests or is_judgement(content.output):
                fired |= self._check_reply(content.output, rules)
        return fired

    def _check_reply(self, reply: Digest, rules: LoopSettings) -> bool:
        self.replies += 1
        before, self.turns = self.turns, self.turns.after(reply)
        self.turns_if_thought = self.turns if is_judgement(reply) else before
        if self.has_one_speaker:
            return self.turns.in_review and self.turns.attempts >= _fewest_attempts(rules)
        return self.replies > _fewest_attempts(rules)


def _fewest_attempts(rules: LoopSettings) -> int:
    """Return how many attempts it takes to raise a suspicion, if each gets the most doubt."""
    return 1 + math.ceil(rules.revisions / Stall.ATTEMPT_RECURS.doubt)
