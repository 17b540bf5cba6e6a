"""Acknowledged data that did not reach ClickHouse, for alerts and the front page."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Loss:
    file: str
    """The name of the file in `spool/set-aside`, or of a file that went missing. Unique to this loss."""
    problem: str
    """One sentence for people."""
    spans: int | None
    """How many spans were not loaded, or None if that is not known."""
