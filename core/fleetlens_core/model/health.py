"""Faults of Fleetlens itself."""

import msgspec

from fleetlens_core.model import Row

SPOOL = "spool"
"""The `place` of damage that is in a collector's spool and not in a table."""


class Stall(msgspec.Struct, kw_only=True, frozen=True, gc=False):
    """A job that is not doing its work."""

    process: str
    job: str
    problem: str
    """Completes "The job ...". It never quotes an error, which could hold users' text."""
    seconds: float
    """For how long."""
    stops_alerts: bool
    """Whether a problem in the fleet could go unreported because of it."""


class ProcessHealth(Row, kw_only=True):
    json_fields = ("stalls",)

    process: str
    stalls: list[Stall] = []


class Damage(Row, kw_only=True):
    """A part of a table, or a spool file, that was set aside."""

    id: str
    place: str
    """The table, or `SPOOL`."""
    file: str
    """The name of the detached part, or of the file that was kept."""
    partition: str = ""
    problem: str = ""
    rows: int | None = None
    """Spans, for a spool file. None if they can no longer be counted."""
    found_at: int
    read_until: dict[str, int] = {}
    """How far each stream had been read before the damage. Manifests lost after that are published again."""
    repaired: bool = False
    """Whether all that can be rebuilt has been."""
    rebuilt_traces: int = 0
    lost_traces: int = 0
    """Traces that have no summary and no steps to make one from."""
    version: int = 0
