"""The `forwarded` table, which records the spans that each forwarding destination has received."""

from collections.abc import Collection, Sequence

from fleetlens_core.clock import HOUR
from fleetlens_core.model import Row
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.queries.common import OF_TRACES
from fleetlens_core.store import Store


class Receipt(Row, kw_only=True):
    """The spans of one trace that one request delivered."""

    destination: str
    trace_id: str
    first_seen: int
    span_ids: list[str]
    placeholder_ids: list[str]


def insert_receipts(store: Store, receipts: Sequence[Receipt]) -> None:
    store.insert("forwarded", receipts)


def read_receipts(store: Store, destination: str, verdicts: Collection[Verdict]) -> list[Receipt]:
    """Return the destination's receipts for the traces of these verdicts."""
    return store.select(
        Receipt,
        "FROM forwarded WHERE destination = {destination:String}"
        f" AND hour IN {{hours:Array(UInt32)}} AND {OF_TRACES}",
        {
            "destination": destination,
            "hours": sorted({verdict.first_seen // HOUR for verdict in verdicts}),
            "ids": [verdict.trace_id for verdict in verdicts],
        },
    )
