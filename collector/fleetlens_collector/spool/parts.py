"""Halving a batch that is too large to load at once, or that fails, to find the spans at fault."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from fleetlens_collector.otlp.parse import REQUESTS
from fleetlens_collector.record import Record, Signal

_TIME_DIGITS, _RANDOM_DIGITS = 16, 12  # of a batch id
# Half as much again as a full segment, so that ordinary batches are loaded whole.
_MOST_ITEMS, _MOST_BYTES = 30_000, 24 * 2**20
_LISTS = {
    Signal.TRACES: ("resource_spans", "scope_spans", "spans"),
    Signal.LOGS: ("resource_logs", "scope_logs", "log_records"),
}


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

    def halves_if_large(self) -> list["Part"]:
        """Empty if it is small enough to load at once, or if halving would not help."""
        if sum(record.items for record in self.records) > _MOST_ITEMS:
            return self.halves()
        halves = self.halves() if self._size > _MOST_BYTES else []
        # Both halves carry the resource and scope that they share, which may be most of the bytes.
        return halves if sum(half._size for half in halves) < 1.5 * self._size else []

    def bounded(self) -> Iterator["Part"]:
        """All of it, in order, in parts that are small enough to load at once."""
        if halves := self.halves_if_large():
            while halves:
                yield from halves.pop(0).bounded()
        else:
            yield self

    @property
    def _size(self) -> int:
        return sum(len(record.payload) + len(record.derived) for record in self.records)


def derived_id(batch_id: str, label: str) -> str:
    """The same on every replay, yet new to ClickHouse, which would skip an id that it has seen."""
    digest = xxhash.xxh3_64_hexdigest(f"{batch_id}/{label}".encode(errors="replace"))
    return batch_id[:_TIME_DIGITS] + digest[:_RANDOM_DIGITS]


def _slice(record: Record, start: int, end: int) -> Record:
    request = REQUESTS[record.signal].FromString(record.payload)
    _keep(request, _LISTS[record.signal], start, end)
    return replace(record, payload=request.SerializeToString(), items=end - start)


def _keep(message: Any, lists: tuple[str, ...], start: int, end: int) -> int:
    """Delete the items outside the range, and the resources and scopes around it. Return the old count."""
    children = getattr(message, lists[0])
    if len(lists) == 1:
        count, first, last = len(children), max(0, start), max(0, end)
    else:
        count = first = last = 0
        for position, child in enumerate(children, 1):
            if count < end:
                last = position
            count += _keep(child, lists[1:], start - count, end - count)
            if count <= start:
                first = position
    del children[last:]
    del children[:first]
    return count
