"""Faults in Fleetlens itself: stalled jobs and damaged data."""

from dataclasses import dataclass

import msgspec

from fleetlens_core.model import Row

SPOOL = "spool"
"""The value of `Damage.place` when the damage is in a collector's spool and not in a table."""


class Stall(msgspec.Struct, kw_only=True, frozen=True, gc=False):
    """A job that keeps failing or is stuck."""

    process: str
    job: str
    """Empty if the whole process has stopped reporting."""
    problem: str
    """Completes the sentence "The job ...". It never quotes an error, which could contain users' text."""
    seconds: float
    """How long the job has been stalled."""
    stops_alerts: bool
    """True if a problem in the fleet could go unreported because of this stall."""


class ProcessHealth(Row, kw_only=True):
    """One process's report of its own stalled jobs."""

    json_fields = ("stalls",)

    process: str
    stalls: list[Stall] = []


class Damage(Row, kw_only=True):
    """A damaged ClickHouse data part or spool file, which has been taken out of use."""

    id: str
    place: str
    """The table's name, or `SPOOL`."""
    file: str
    """The name of the detached part or of the spool file."""
    partition: str = ""
    problem: str = ""
    rows: int | None = None
    """The number of rows, or of spans for a spool file. None if they can no longer be counted."""
    found_at: int
    read_until: dict[str, int] = {}
    """How far each stream had been read before the damage. The repair publishes later batches again."""
    repaired: bool = False
    """True once everything that can be rebuilt has been rebuilt."""
    rebuilt_traces: int = 0
    lost_traces: int = 0
    """The number of traces that have no summary, and no steps from which to rebuild it."""
    version: int = 0


@dataclass(frozen=True)
class DamagedPlace:
    """The total damage to one table, or to all the spools, over some period."""

    place: str
    files: int
    uncounted_files: int
    """The number of files whose rows could not be counted."""
    rows: int
    """The number of rows in the other files."""
    repaired: bool
    rebuilt_traces: int
    lost_traces: int
    first_found: int
    last_found: int
