"""Splits a batch in halves, when it is too large to load at once or to find the spans that make it fail."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from fleetlens_collector.otlp.parse import REQUESTS
from fleetlens_collector.record import Record, Signal

_TIME_DIGITS, _RANDOM_DIGITS = 16, 12  # the hex digits in the two parts of a batch id
# These are 1.5 times a full segment, so that an ordinary batch is never split.
_MAX_ITEMS, _MAX_BYTES = 30_000, 24 * 2**20
_LIST_FIELDS = {
    Signal.TRACES: ("resource_spans", "scope_spans", "spans"),
    Signal.LOGS: ("resource_logs", "scope_logs", "log_records"),
}


@dataclass(frozen=True)
class Part:
    """Records that are loaded together under one batch id: a whole segment, or a piece of one."""

    batch_id: str
    records: list[Record]

    def halves(self) -> list["Part"]:
        """Split between the requests, or split the only request. Return [] if that is not possible."""
        first = self.records[0]
        if len(self.records) > 1:
            middle = len(self.records) // 2
            halves = [self.records[:middle], self.records[middle:]]
        elif first.items > 1 and not first.derived:  # packed rows cannot be split
            middle = first.items // 2
            halves = [[_slice(first, 0, middle)], [_slice(first, middle, first.items)]]
        else:
            return []
        return [Part(child_batch_id(self.batch_id, str(index)), half) for index, half in enumerate(halves)]

    def halves_if_large(self) -> list["Part"]:
        """Return the halves, or [] if the part is small enough to load or splitting would not help."""
        if sum(record.items for record in self.records) > _MAX_ITEMS:
            return self.halves()
        halves = self.halves() if self._size > _MAX_BYTES else []
        # Each half gets a copy of a shared resource and scope, which may be most of the bytes.
        return halves if sum(half._size for half in halves) < 1.5 * self._size else []

    def split_to_size(self) -> Iterator["Part"]:
        """Yield all the records, in order, in parts that are small enough to load at once."""
        if halves := self.halves_if_large():
            while halves:
                yield from halves.pop(0).split_to_size()
        else:
            yield self

    @property
    def _size(self) -> int:
        return sum(len(record.payload) + len(record.derived) for record in self.records)


def child_batch_id(batch_id: str, label: str) -> str:
    """Derive the id for a piece of a batch.

    The id is the same at every retry, so that ClickHouse skips repeated rows. It differs from the parent's
    id, because ClickHouse would skip the piece if it had already seen that id.
    """
    digest = xxhash.xxh3_64_hexdigest(f"{batch_id}/{label}".encode(errors="replace"))
    return batch_id[:_TIME_DIGITS] + digest[:_RANDOM_DIGITS]


def _slice(record: Record, start: int, end: int) -> Record:
    request = REQUESTS[record.signal].FromString(record.payload)
    _keep_range(request, _LIST_FIELDS[record.signal], start, end)
    return replace(record, payload=request.SerializeToString(), items=end - start)


def _keep_range(message: Any, lists: tuple[str, ...], start: int, end: int) -> int:
    """Keep only the items from `start` up to `end`, with their resources and scopes.

    Return the number of items that the message had before.
    """
    children = getattr(message, lists[0])
    if len(lists) == 1:
        count, first, last = len(children), max(0, start), max(0, end)
    else:
        count = first = last = 0
        for position, child in enumerate(children, 1):
            if count < end:
                last = position
            count += _keep_range(child, lists[1:], start - count, end - count)
            if count <= start:
                first = position
    del children[last:]
    del children[:first]
    return count
