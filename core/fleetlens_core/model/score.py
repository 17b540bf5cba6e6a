"""Quality scores, as they were sent."""

from enum import StrEnum

from fleetlens_core.model import Row


class Source(StrEnum):
    """Who sent it: the agent, with its spans, or a grader, with the `score` scope."""

    AGENT = "agent"
    GRADER = "grader"


class Score(Row, kw_only=True):
    trace_id: str
    """Empty while the score names its call only by `response_id`."""
    name: str
    span_id: str = ""
    response_id: str = ""
    value: float | None = None
    label: str = ""
    source: Source = Source.AGENT
    scored_at: int = 0
    """The sender's time, or the arrival time. A later score corrects an earlier one."""
    batch_id: str = ""
