"""Packs the spans and log records of files into requests of bounded size, for `fleetlens send`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fleetlens_collector.otlp.parse import REQUESTS
from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import EARLIEST_PLAUSIBLE, LATEST_PLAUSIBLE
from fleetlens_core.model.dimensions import SENT_FROM

MARK = SENT_FROM, "file"
"""The resource attribute that lets a sampling rule tell these spans from live ones."""

_REQUEST_BYTES = 1_000_000  # under the 1 MiB to which proxies often limit a body
_LISTS = {
    Signal.TRACES: ("resource_spans", "scope_spans", "spans"),
    Signal.LOGS: ("resource_logs", "scope_logs", "log_records"),
}


class Request(NamedTuple):
    signal: Signal
    body: bytes
    items: int


class Outgoing:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = min(max_bytes, _REQUEST_BYTES)
        self.period: tuple[int, int] | None = None
        """When the earliest and the latest span so far started."""

    def requests(self, records: Sequence[Record]) -> Iterator[Request]:
        """Only a request with one span or log record can be over the limit."""
        for signal in _LISTS:
            # Protobuf requests that are joined are one request.
            body, items = bytearray(), 0
            for part in (p for each in records if each.signal is signal for p in self._parts(each)):
                if body and len(body) + len(part.body) > self._max_bytes:
                    yield Request(signal, bytes(body), items)
                    body, items = bytearray(), 0
                body += part.body
                items += part.items
            if body:
                yield Request(signal, bytes(body), items)

    def _parts(self, record: Record) -> Iterator[Request]:
        resources, scopes, items = _LISTS[record.signal]
        for resource in getattr(REQUESTS[record.signal].FromString(record.payload), resources):
            attributes = resource.resource.attributes
            if all(each.key != MARK[0] for each in attributes):
                attributes.add(key=MARK[0]).value.string_value = MARK[1]
            for scope in getattr(resource, scopes):
                if record.signal is Signal.TRACES:
                    self._extend_period(scope.spans)
                yield from self._split(record.signal, resource, scope, getattr(scope, items))

    def _split(self, signal: Signal, resource: Any, scope: Any, some: Sequence[Any]) -> Iterator[Request]:
        resources, scopes, items = _LISTS[signal]
        request = REQUESTS[signal]()
        copy = getattr(request, resources).add(resource=resource.resource, schema_url=resource.schema_url)
        getattr(copy, scopes).add(scope=scope.scope, schema_url=scope.schema_url, **{items: some})
        body = request.SerializeToString()
        if len(body) > self._max_bytes and (half := len(some) // 2):
            yield from self._split(signal, resource, scope, some[:half])
            yield from self._split(signal, resource, scope, some[half:])
        elif some:
            yield Request(signal, body, len(some))

    def _extend_period(self, spans: Sequence[Any]) -> None:
        starts = (span.start_time_unix_nano for span in spans)
        times = [
            *(each for each in starts if EARLIEST_PLAUSIBLE <= each < LATEST_PLAUSIBLE),
            *(self.period or ()),
        ]
        self.period = (min(times), max(times)) if times else None
