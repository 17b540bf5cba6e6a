"""Halving a batch that cannot be loaded, to find the requests or spans at fault."""

from dataclasses import dataclass, replace
from typing import Any

import xxhash

from fleetlens_collector.otlp.parse import REQUESTS
from fleetlens_collector.record import Record, Signal

_TIME_DIGITS, _RANDOM_DIGITS = 16, 12  # of a batch id


@dataclass(frozen=True)
class Part:
    batch_id: str
    records: list[Record]

    def halves(self) -> list["Part"]:
        """Between requests, or else within the one. Empty if it cannot be divided."""
        first = self.records[0]
        if len(self.records) > 1:
            middle = len(self.records) // 2
            halves = [self.records[:middle], self.records[middle:]]
        elif first.items > 1 and not first.derived:  # what was derived belongs to the whole request
            middle = first.items // 2
            halves = [[_slice(first, 0, middle)], [_slice(first, middle, first.items)]]
        else:
            return []
        return [Part(derived_id(self.batch_id, str(index)), half) for index, half in enumerate(halves)]


def derived_id(batch_id: str, label: str) -> str:
    """The same on every replay, yet new to ClickHouse, which would skip an id that it has seen."""
    digest = xxhash.xxh3_64_hexdigest(f"{batch_id}/{label}".encode(errors="replace"))
    return batch_id[:_TIME_DIGITS] + digest[:_RANDOM_DIGITS]


def _slice(record: Record, start: int, end: int) -> Record:
    request: Any = REQUESTS[record.signal].FromString(record.payload)
    if record.signal is Signal.TRACES:
        lists = [scope.spans for resource in request.resource_spans for scope in resource.scope_spans]
    else:
        lists = [scope.log_records for resource in request.resource_logs for scope in resource.scope_logs]
    before = 0
    for items in lists:
        size = len(items)
        del items[max(0, end - before) :]
        del items[: max(0, start - before)]
        before += size
    return replace(record, payload=request.SerializeToString(), items=end - start)
