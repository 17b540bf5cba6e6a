"""A request to erase traces, and how far it has got."""

from enum import StrEnum

from fleetlens_core.model import Row
from fleetlens_core.model.owners import Owners


class Target(StrEnum):
    TRACE = "trace_id"
    SESSION = "session_id"
    USER = "user_id"
    TENANT = "tenant"


class Erasure(Row, kw_only=True):
    id: str
    target: Target
    value: str
    """The id or the tenant. It is emptied after the last round, as it may be personal data."""
    requested_at: int
    within: Owners = {}
    """The limits of the caller who asked. Only traces that are inside them are erased."""
    searched_until: int = 0
    """Rows that were inserted before this time have been searched for matching traces."""
    due_at: int | None = 0
    """When the next round is due. None after the last round."""
    done_at: int | None = None
    """When a round first left no matching trace."""
    traces: int = 0
    """How many traces have been erased so far."""
    skipped: int = 0
    """How many matching runs had the caller's dimensions, but were not known to be wholly theirs."""
    version: int = 0
