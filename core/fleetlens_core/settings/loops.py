"""When repetition is a loop."""

from pydantic import Field

from fleetlens_core.settings.section import Section


class LoopSettings(Section):
    repeats: int = Field(default=4, ge=3)
    """Equal calls with equal results that make a loop: a try and two retries are ordinary. A cycle of
    several calls, a rejected answer and a handoff need one round fewer, an error met with varying
    arguments two more."""
    longest_cycle: int = Field(default=12, ge=1, le=100)
    """The most steps that one round of a cycle may have."""
    revisions: int = Field(default=4, ge=2)
    """Revisions in a row without progress that make a reflexion loop. Early drafts are often rewritten
    two or three times before they settle."""
    poll_budget: int = Field(default=100, ge=1)
    """Polls of a pending job that may give the same answer: over eight minutes at one every 5 s."""
    runaway_factor: float = Field(default=3, gt=1)
    """A run is a runaway at this many times its agent's 99th percentile of calls, tokens or cost."""
    ignore_tools: list[str] = []
    """Tools that are meant to be called again and again, such as a heartbeat."""
