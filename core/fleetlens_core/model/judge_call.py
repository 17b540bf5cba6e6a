"""The record of one attempt to judge a run. It holds no content and names no trace."""

from enum import StrEnum, auto

from fleetlens_core.model import Row


class Result(StrEnum):
    SCORED = auto()
    PENDING = auto()
    """The call has begun. It stays in this state if its process stopped."""
    TIMEOUT = auto()
    RATE_LIMITED = auto()
    HTTP_ERROR = auto()
    UNREACHABLE = auto()
    BAD_ANSWER = auto()
    TOO_LARGE = auto()
    NO_CONTENT = auto()
    """The run's spans hold no conversation, or they are no longer stored."""
    WAITED_TOO_LONG = auto()
    """The judge was too slow, or asked for too many pauses, to reach this run."""
    OVER_CAP = auto()
    """Another process took the last calls of the hour at the same moment."""


NOT_CALLED = (Result.NO_CONTENT, Result.WAITED_TOO_LONG, Result.OVER_CAP)
"""With these results nothing was sent, so they do not count against `runs_per_hour`."""


class JudgeCall(Row, kw_only=True):
    id: str
    judge: str
    grader: int
    started_at: int
    ended_at: int
    """While the call is pending, this is the latest time at which it can end."""
    result: Result = Result.PENDING
    error: str = ""
    """In Fleetlens's own words. It never quotes the judge, whose reply could echo the key."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    version: int = 0
    """0 while the call is pending, and then 1."""
