"""What the job reads of a closed run."""

from typing import Any, Protocol

from fleetlens_core.model import Row
from fleetlens_core.model.note import Note


class Closed(Row, kw_only=True):
    json_fields = ("details",)

    trace_id: str
    agent: str
    environment: str
    started_at: int
    labels: dict[str, str]
    finding_kinds: list[str]
    details: dict[str, Any] = {}


class Memory(Protocol):
    """The latest runs that carry one label. It is a cache, read again after a restart."""

    def remember(self, runs: list[Closed]) -> None:
        """Take in runs without judging them."""

    def observe(self, runs: list[Closed]) -> list[Note]:
        """Runs are in order of start, and may have been seen before. An empty note withdraws a finding."""
