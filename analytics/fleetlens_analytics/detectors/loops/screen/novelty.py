"""Screens for repeated calls and replies. As in `evidence.py`, stalls add up and progress clears them.

Here a round is progress only if it is plainly new, and a stall gets the most doubt that its kind could have.
"""

from collections.abc import Hashable, Sequence

import msgspec

from fleetlens_analytics.detectors.loops.evidence import Stall
from fleetlens_analytics.detectors.loops.moves import FAILURES, action_of, is_thinking_tool
from fleetlens_analytics.detectors.loops.old_words import NEW_SHARE, NEW_WORDS
from fleetlens_analytics.detectors.loops.stalls import is_work
from fleetlens_analytics.detectors.screens import LLM_STEP, TOOL_STEP, ToolUse
from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.threads import CLOCK_SLACK
from fleetlens_core.model.digest import Digest, Mark
from fleetlens_core.model.step import Content, Step
from fleetlens_core.settings.analytics import LoopSettings

# Doubt is kept in hundredths, so that a round takes one byte.
_SAME_CALL, _SAME_RESULT, _SAME_REPLY, _OLD_WORDS = (
    round(100 * stall.doubt) for stall in (Stall.REPEATED, Stall.SAME_ERROR, Stall.UNCLEAR, Stall.OLD_WORDS)
)
_KEY_BYTES = 4
_ROUNDS_IN_TAIL = 6  # if each round has five spans, as in a graph
_TOOL_WORD_BYTES, _SPOKEN_WORD_BYTES = 2048, 1024  # two bytes a word: about the last twenty and ten texts


class Novelty(msgspec.Struct, gc=False):
    """The memory is in byte strings, which are small and quick to search. A false match only adds doubt."""

    tool_doubts: bytes = b""
    reply_doubts: bytes = b""
    """The doubt of each tool call and of each reply since the last progress."""
    keys: bytes = b""
    """Short hashes of the arguments, results and replies since the last progress, that round included."""
    failures: bytes = b""
    """The same for the latest failures. A failure that stays is a stall even when there is other progress."""
    prompts: bytes = b""
    tool_words: bytes = b""
    spoken_words: bytes = b""
    """The sketches of the latest arguments and results, and of the latest prompts and replies."""
    ends_with_doubted_reply: bool = False
    busy_until: int = 0
    parent: str = ""
    is_parallel: bool = False
    """Steps under different parents have overlapped. Progress in one lane then says nothing of another."""

    def check(self, step: Step, tool_uses: Sequence[ToolUse], rules: LoopSettings) -> bool:
        kind, content = step.kind, step.content
        if kind is LLM_STEP or kind is TOOL_STEP:
            if step.parent_span_id != self.parent:
                self.is_parallel |= step.started_at + CLOCK_SLACK < self.busy_until
                self.parent = step.parent_span_id
            if step.ended_at > self.busy_until:
                self.busy_until = step.ended_at
            if self.ends_with_doubted_reply and kind is TOOL_STEP and not self.is_parallel:
                self.reply_doubts = self.reply_doubts[:-1]  # the text before a tool call is thinking
            self.ends_with_doubted_reply = False
        if not (content or step.error):
            if self.tool_doubts and kind is TOOL_STEP and not self.tool_words:
                self._add_progress(b"", rules)  # where no content is recorded, a call that works is progress
            return False
        if kind is TOOL_STEP and is_thinking_tool(step.tool or step.name):
            return self._add_tool_stall(_SAME_CALL, b"", rules)
        fired = False
        for arguments, result in tool_uses:
            fired |= self._check_tool_use(step, arguments, result, rules)
        if content and kind is not TOOL_STEP:
            fired |= self._check_messages(content, rules)
        if step.error and failed(step) and not (content and content.result):
            fired |= self._add_tool_stall(_SAME_CALL, b"", rules)
            fired |= self._keeps_failing(_key(step.error_type), rules)
        return fired

    def may_be_long_cycle(self, rules: LoopSettings) -> bool:
        """Return True if the stall is longer than a run's tail, and not yet longer than this memory."""
        return _ROUNDS_IN_TAIL < max(len(self.tool_doubts), len(self.reply_doubts)) < _history(rules)

    def _check_tool_use(
        self, step: Step, arguments: Digest | None, result: Digest | None, rules: LoopSettings
    ) -> bool:
        marks: set[str] = {Mark.ERROR} if step.kind is TOOL_STEP and failed(step) else set()
        marks.update(arguments.marks if arguments else (), result.marks if result else ())
        call = _key((step.tool, action_of(arguments, marks))) if arguments else b""
        is_same_call = bool(call) and call in self.keys
        names_something_new = False
        if arguments and not is_same_call:
            names_something_new = _count_new(arguments, self.tool_words, 1) > 0
            self.tool_words = (self.tool_words + arguments.sketch)[-_TOOL_WORD_BYTES:]
        if result is None:
            return self._add_tool_stall(_SAME_CALL if is_same_call else 0, call, rules)
        outcome = _key(result.loose or result.fingerprint)
        keeps_failing = not FAILURES.isdisjoint(marks) and self._keeps_failing(call + outcome, rules)
        new = 0 if outcome in self.keys else _count_new(result, self.tool_words, NEW_WORDS + 1)
        if new:
            self.tool_words = (self.tool_words + result.sketch)[-_TOOL_WORD_BYTES:]
        is_new_answer = arguments is not None and new > NEW_SHARE * len(result.sketch) / 2
        is_new_work = names_something_new and is_work(marks) and Mark.WAITS not in marks
        if new > NEW_WORDS or (not is_same_call and (is_new_answer or is_new_work)):
            self._add_progress(call + outcome, rules)
            return keeps_failing
        doubt = _SAME_CALL if is_same_call else _OLD_WORDS if new else _SAME_RESULT
        return self._add_tool_stall(doubt, call + outcome, rules) or keeps_failing

    def _check_messages(self, content: Content, rules: LoopSettings) -> bool:
        prompt, reply = content.prompt, content.output
        if prompt and (key := _key(prompt.loose or prompt.fingerprint)) not in self.prompts:
            if _count_new(prompt, self.spoken_words + self.tool_words, NEW_WORDS + 1) > NEW_WORDS:
                self._add_progress(b"", rules)
            self.prompts = _latest(self.prompts + key, rules)
            self.spoken_words = (self.spoken_words + prompt.sketch)[-_SPOKEN_WORD_BYTES:]
        if content.requests or not (reply or content.blank):
            return False
        doubt = _SAME_CALL
        if reply and (key := _key(reply.fingerprint)) not in self.keys:
            most_in_stall = int(NEW_SHARE * len(reply.sketch) / 2)
            is_new = _count_new(reply, self.spoken_words, most_in_stall + 1) > most_in_stall
            self.keys = _latest(self.keys + key, rules)
            self.spoken_words = (self.spoken_words + reply.sketch)[-_SPOKEN_WORD_BYTES:]
            if is_new:
                return False
            doubt = _SAME_REPLY
        self.reply_doubts = _with_round(self.reply_doubts, doubt, rules)
        self.ends_with_doubted_reply = True
        return _is_enough(self.reply_doubts, rules)

    def _add_progress(self, keys: bytes, rules: LoopSettings) -> None:
        if self.is_parallel:  # earlier rounds only grow old
            self._add_tool_stall(0, keys, rules)
            self.reply_doubts = _with_round(self.reply_doubts, 0, rules)
        else:
            self.tool_doubts, self.reply_doubts, self.keys = b"", b"", keys

    def _add_tool_stall(self, doubt: int, keys: bytes, rules: LoopSettings) -> bool:
        self.tool_doubts = _with_round(self.tool_doubts, doubt, rules)
        self.keys = _latest(self.keys + keys, rules)
        return doubt > 0 and _is_enough(self.tool_doubts, rules)

    def _keeps_failing(self, failure: bytes, rules: LoopSettings) -> bool:
        self.failures = _latest(self.failures + failure, rules)
        return self.failures.count(failure) >= rules.repeats


def _is_enough(doubts: bytes, rules: LoopSettings) -> bool:
    return sum(doubts) >= 100 * (rules.repeats - 1)


def _with_round(doubts: bytes, doubt: int, rules: LoopSettings) -> bytes:
    return (doubts + doubt.to_bytes())[-_history(rules) :]


def _latest(keys: bytes, rules: LoopSettings) -> bytes:
    return keys[-_KEY_BYTES * _history(rules) :]


def _history(rules: LoopSettings) -> int:
    """Return how many entries to remember: those of the rounds that make a suspicion of the longest cycle."""
    return 2 * rules.repeats * rules.longest_cycle


def _key(value: Hashable) -> bytes:
    return (hash(value) & 0xFFFF_FFFF).to_bytes(_KEY_BYTES)


def _count_new(text: Digest, known: bytes, enough: int) -> int:
    """Count the text's words that are not in `known`, and stop at `enough`."""
    sketch, new = text.sketch, 0
    for at in range(0, len(sketch), 2):
        if sketch[at : at + 2] not in known and (new := new + 1) == enough:
            break
    return new
