"""The stages through which one problem passes in a run. Findings of several stages on one run have one cause.

Other kinds of finding have no stage. That a run also breaks the prompt cache, say, may be a coincidence,
and a ceiling is the user's own rule, so those findings keep their own incidents.
"""

from enum import IntEnum

from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.loop import Pattern


class Stage(IntEnum):
    """A later stage says more about what is wrong, and explains the earlier ones. The values are stored."""

    NONE = 0
    UNUSUALLY_LARGE = 1
    CONTEXT_AT_RISK = 2
    CONTEXT_EXHAUSTED = 3
    LOOP = 4


WARNS_OF = {Kind.CONTEXT_RISK: Kind.CONTEXT_EXHAUSTED}
"""A warning and the failure that it predicts share an incident, even if they are about different runs."""

_STAGES = {
    Kind.CONTEXT_RISK: Stage.CONTEXT_AT_RISK,
    Kind.CONTEXT_EXHAUSTED: Stage.CONTEXT_EXHAUSTED,
    Kind.LOOP: Stage.LOOP,
}


def stage_of(kind: Kind, subject: str) -> Stage:
    if kind is Kind.LOOP and subject == Pattern.RUNAWAY:
        return Stage.UNUSUALLY_LARGE
    return _STAGES.get(kind, Stage.NONE)
