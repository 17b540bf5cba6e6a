"""Slots in SQL. `model/slots.py` explains them."""

from fleetlens_core.model.slots import ALL_SLOTS, SLOT_COUNT, Slots

SLOT = f"CRC32(trace_id) % {SLOT_COUNT}"


def owned_by(slots: Slots) -> str:
    """Return an SQL condition that selects the traces of these slots, in any table with a `trace_id`."""
    if slots == ALL_SLOTS:
        return "1"
    return (
        "(" + (" OR ".join(f"{SLOT} BETWEEN {first} AND {last}" for first, last in slots.ranges) or "0") + ")"
    )
