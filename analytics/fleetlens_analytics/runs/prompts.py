"""Lists a run's prompts for the variants job, and applies the job's answer."""

import msgspec

from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.note import VARIANT
from fleetlens_core.model.prompt import (
    COMMON_PROMPTS,
    PROMPT_VARIANT,
    PROMPTS,
    CommonPrompts,
    RunPrompts,
    prompts_key,
)

# A prompt that holds the agent's notes differs at every call. The first and last few stand for them all.
_PROMPTS_AT_EACH_END = 6


def add_prompt_variant(view: RunView, learned: Learned) -> None:
    """An answer counts only for the prompts that it was given for. A late span can add another."""
    run = view.run
    used = (call.content.instructions for call in view.calls if call.content)
    ids = list(dict.fromkeys(filter(None, used)))
    if not ids or PROMPT_VARIANT in run.dimensions:  # the user's settings may read it from an attribute
        return
    del ids[_PROMPTS_AT_EACH_END:-_PROMPTS_AT_EACH_END]
    answers = (msgspec.convert(note.value, RunPrompts) for note in view.notes if note.kind == VARIANT)
    prompts = next((answer for answer in answers if set(answer.ids) == set(ids)), None)
    prompts = prompts or _presumed(run.agent, ids, learned)
    run.details[PROMPTS] = msgspec.to_builtins(prompts)
    if prompts.variant:
        run.dimensions = dict(sorted({**run.dimensions, PROMPT_VARIANT: prompts.variant}.items()))


def _presumed(agent: str, ids: list[int], learned: Learned) -> RunPrompts:
    """Return the answer that the job usually gives for these prompts, or else an unanswered question."""
    common = learned.get(COMMON_PROMPTS, agent, CommonPrompts) or {}
    variant, roles = common.get(prompts_key(ids), ("", 0))
    return RunPrompts(ids=ids, answered=bool(variant), variant=variant, roles=roles, presumed=bool(variant))
