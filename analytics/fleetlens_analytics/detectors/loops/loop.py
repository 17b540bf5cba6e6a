"""What each rule reports."""

from dataclasses import dataclass, field

from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step


@dataclass(kw_only=True)
class Loop:
    pattern: Pattern
    subject: str
    """Never an agent's name, which an open run may not know yet."""
    claim: str
    """The summary, with `{rounds}` standing for their number."""
    rounds: list[list[Step]]
    """The first is honest work; the rest are waste."""
    decisive: Step
    """The step at whose end the evidence first sufficed."""
    lane: list[Step]
    """The steps among which it happened, in order of start."""
    ongoing: bool = True
    confidence: Confidence = Confidence.HIGH
    evidence: dict[str, object] = field(default_factory=dict)
