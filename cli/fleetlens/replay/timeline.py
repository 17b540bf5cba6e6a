"""Puts the spans in some files into the order in which they ended, without holding them in memory."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, NamedTuple

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import DAY, EARLIEST_PLAUSIBLE, MINUTE, plausible

# Each release costs a round of every job, so quiet minutes are released together. Releases grow
# to a tenth of what has gone before, by when one more changes little of what has been learned.
_SPANS_PER_RELEASE = 2000
_GROWTH = 0.1
_MOST_SPANS = 20_000
_MOST_BYTES = 32 * 2**20
_LATEST = EARLIEST_PLAUSIBLE + 100 * 365 * DAY


class _Piece(NamedTuple):
    minute: int
    offset: int
    size: int
    items: int
    signal: Signal


class Timeline:
    def __init__(self, scratch: IO[bytes], now: int) -> None:
        self._scratch = scratch
        self._now = now
        self._pieces: list[_Piece] = []
        self.items = 0

    def add(self, signal: Signal, payload: bytes) -> None:
        for minute, piece, items in _by_minute(payload) if signal is Signal.TRACES else _logs(payload):
            self._pieces.append(_Piece(minute, self._scratch.tell(), len(piece), items, signal))
            self._scratch.write(piece)
            self.items += items

    def releases(self) -> Iterator[list[Record]]:
        """Batches in order of time. Each is received at the end of its last minute."""
        batch: list[_Piece] = []
        items = size = released = 0
        for piece in sorted(self._believed()):
            wanted = min(max(_SPANS_PER_RELEASE, released * _GROWTH), _MOST_SPANS)
            enough = items >= wanted and piece.minute > batch[-1].minute
            if enough or size >= _MOST_BYTES:
                yield self._records(batch)
                batch, items, size, released = [], 0, 0, released + items
            batch.append(piece)
            items, size = items + piece.items, size + piece.size
        if batch:
            yield self._records(batch)

    def _believed(self) -> Iterator[_Piece]:
        """A piece with an implausible time goes with the piece before it, so it never moves the clock.

        Times ahead of today are believed where most of the spans have them, as in a simulated fleet.
        """
        minutes = [p.minute for p in self._pieces if EARLIEST_PLAUSIBLE <= p.minute * MINUTE < _LATEST]
        middle = statistics.median_low(minutes) * MINUTE if minutes else 0
        horizon = self._now if middle <= self._now else middle + 365 * DAY
        minute = next((m for m in minutes if plausible(m * MINUTE, horizon)), self._now // MINUTE)
        for piece in self._pieces:
            minute = piece.minute if plausible(piece.minute * MINUTE, horizon) else minute
            yield piece._replace(minute=minute)

    def _records(self, batch: list[_Piece]) -> list[Record]:
        received_at = (batch[-1].minute + 1) * MINUTE
        records = []
        for piece in batch:
            self._scratch.seek(piece.offset)
            payload = self._scratch.read(piece.size)
            records.append(
                Record(signal=piece.signal, payload=payload, items=piece.items, received_at=received_at)
            )
        return records


def _by_minute(payload: bytes) -> Iterator[tuple[int, bytes, int]]:
    request = ExportTraceServiceRequest.FromString(payload)
    pieces: dict[int, ExportTraceServiceRequest] = defaultdict(ExportTraceServiceRequest)
    counts: dict[int, int] = defaultdict(int)
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            by_minute = defaultdict(list)
            for span in scope.spans:
                by_minute[max(span.end_time_unix_nano, span.start_time_unix_nano) // MINUTE].append(span)
            for minute, spans in by_minute.items():
                copy = pieces[minute].resource_spans.add(
                    resource=resource.resource, schema_url=resource.schema_url
                )
                copy.scope_spans.add(scope=scope.scope, schema_url=scope.schema_url, spans=spans)
                counts[minute] += len(spans)
    for minute, piece in pieces.items():
        yield minute, piece.SerializeToString(), counts[minute]


def _logs(payload: bytes) -> Iterator[tuple[int, bytes, int]]:
    request = ExportLogsServiceRequest.FromString(payload)
    times = [
        record.time_unix_nano or record.observed_time_unix_nano
        for resource in request.resource_logs
        for scope in resource.scope_logs
        for record in scope.log_records
    ]
    if times:
        yield max(times) // MINUTE, payload, len(times)
