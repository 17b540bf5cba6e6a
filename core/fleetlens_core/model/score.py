"""Quality scores, as they were sent."""

from enum import StrEnum

from fleetlens_core.model import Row


class Source(StrEnum):
    """Who sent a score: the agent, along with its spans, or a grader, whose token has the `score` scope."""

    AGENT = "agent"
    GRADER = "grader"


class Score(Row, kw_only=True):
    trace_id: str
    """Empty if the score identifies its model call only by `response_id`. The linker then finds the trace."""
    name: str
    span_id: str = ""
    response_id: str = ""
    value: float | None = None
    label: str = ""
    source: Source = Source.AGENT
    scored_at: int = 0
    """The sender's time, or the arrival time. A later score corrects an earlier one."""
    batch_id: str = ""
