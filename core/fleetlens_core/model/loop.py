"""What a run says about its loops while it is going."""

from enum import StrEnum

import msgspec

from fleetlens_core.model.finding import Confidence


class Pattern(StrEnum):
    REPEAT = "repeat"
    CYCLE = "cycle"
    SAME_ERROR = "same_error"
    POLLING = "polling"
    """Beyond the budget."""
    HANDOFF = "handoff"
    REFLEXION = "reflexion"
    STRUCTURE = "structure"
    """The same tools in the same order for too long, with no content to judge by."""
    RUNAWAY = "runaway"


class LoopVerdict(msgspec.Struct, kw_only=True):
    """A run's `details["loop"]`, absent until it has looped. It describes the latest loop."""

    looping: bool = False
    """False again once the run has moved on."""
    pattern: Pattern | None = None
    subject: str | None = None
    rounds: int | None = None
    confidence: Confidence | None = None
    finding_id: str | None = None
