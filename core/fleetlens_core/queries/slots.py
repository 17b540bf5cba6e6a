"""Slots in SQL. `model/slots.py` explains them."""

from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.model.slots import ALL_SLOTS, SLOT_COUNT, Slots

SLOT = f"CRC32(trace_id) % {SLOT_COUNT}"

_FRONT = "toInt64(reinterpretAsUInt64(reverse(unhex(substring(trace_id, 1, 12)))))"  # the first 48 bits
# X-Ray ids start with 32 bits of seconds, and UUIDv7 ids with 48 bits of milliseconds.
_STARTS_WITH_TIME = " OR ".join(
    f"abs(intDiv({_FRONT}, {per_second}) - intDiv(first_seen, {SECOND})) < {30 * DAY // SECOND}"
    for per_second in (2**16, 1000)
)
SLOT_IN_ID_ORDER = f"if({_FRONT} = 0 OR {_STARTS_WITH_TIME}, {SLOT}, intDiv({_FRONT}, {2**40}))"
"""Another division of the traces, for a job that reads whole spans. It needs a `first_seen` column.

Spans are sorted by trace id, so a range of these slots is a range of rows. The slot is the id's first byte,
unless the id starts with zeros or with the time.
"""


def owned_by(slots: Slots, slot: str = SLOT) -> str:
    """Return an SQL condition that selects the traces of these slots, in any table with a `trace_id`."""
    if slots == ALL_SLOTS:
        return "1"
    ranges = " OR ".join(f"{slot} BETWEEN {first} AND {last}" for first, last in slots.ranges)
    return f"({ranges or 0})"
