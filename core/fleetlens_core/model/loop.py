"""The patterns of loops, and a run's current loop status."""

from enum import StrEnum

import msgspec

from fleetlens_core.model.finding import Confidence

LOOPED = "looped"
"""The key in `Run.measures` of a run with a `loop` finding: 1, or 0 if it is only suspected or only large."""


class Pattern(StrEnum):
    REPEAT = "repeat"
    CYCLE = "cycle"
    SAME_ERROR = "same_error"
    POLLING = "polling"
    """Checking a job's status more often than `loops.poll_budget` allows."""
    HANDOFF = "handoff"
    REFLEXION = "reflexion"
    STRUCTURE = "structure"
    """The same tools in the same order for too long, in a run whose content was not recorded."""
    RUNAWAY = "runaway"
    """Far more calls, tokens or cost than the agent's runs usually have."""


class LoopStatus(msgspec.Struct, kw_only=True):
    """A run's latest loop. It is stored in `details["loop"]`, which is absent until the run has looped."""

    looping: bool = False
    """True while the loop continues. False after the run has moved on."""
    pattern: Pattern | None = None
    subject: str | None = None
    rounds: int | None = None
    confidence: Confidence | None = None
    finding_id: str | None = None
