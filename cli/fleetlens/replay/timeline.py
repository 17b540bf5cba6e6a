"""Sorts spans by the minute in which they ended, using a file so that they need not fit in memory."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, NamedTuple

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import DAY, EARLIEST_PLAUSIBLE, LATEST_PLAUSIBLE, MINUTE, plausible

# Every batch costs one round of all the jobs, so minutes with few spans share a batch. A batch may grow to a
# tenth of the spans before it, because that many more spans change the baselines only a little.
MIN_BATCH_SPANS = 2000
_BATCH_GROWTH = 0.1
_MAX_BATCH_SPANS = 20_000
_MAX_BATCH_BYTES = 32 * 2**20


class _Piece(NamedTuple):
    """The items of one request that ended in the same minute, and their position in the scratch file."""

    minute: int
    offset: int
    size: int
    items: int
    signal: Signal


class Timeline:
    """Call `add` for every request, and then read `batches`."""

    def __init__(self, scratch_file: IO[bytes], now: int) -> None:
        self._scratch_file = scratch_file
        self._now = now
        self._pieces: list[_Piece] = []
        self.items = 0

    def add(self, signal: Signal, payload: bytes) -> None:
        for minute, piece, items in (
            _split_by_minute(payload) if signal is Signal.TRACES else _logs_as_one_piece(payload)
        ):
            self._pieces.append(_Piece(minute, self._scratch_file.tell(), len(piece), items, signal))
            self._scratch_file.write(piece)
            self.items += items

    def batches(self) -> Iterator[list[Record]]:
        """Yield batches in order of time. A batch counts as received at the end of its last minute."""
        batch: list[_Piece] = []
        items = size = released = 0
        for piece in sorted(self._with_plausible_times()):
            wanted = min(max(MIN_BATCH_SPANS, released * _BATCH_GROWTH), _MAX_BATCH_SPANS)
            enough = items >= wanted and piece.minute > batch[-1].minute
            if enough or size >= _MAX_BATCH_BYTES:
                yield self._records(batch)
                batch, items, size, released = [], 0, 0, released + items
            batch.append(piece)
            items, size = items + piece.items, size + piece.size
        if batch:
            yield self._records(batch)

    def _with_plausible_times(self) -> Iterator[_Piece]:
        """Give a piece with an implausible time the minute of the piece before it, so it cannot move the
        clock.

        Future times are accepted if most pieces have them, as the traces of a simulated fleet may.
        """
        minutes = [
            p.minute for p in self._pieces if EARLIEST_PLAUSIBLE <= p.minute * MINUTE < LATEST_PLAUSIBLE
        ]
        median = statistics.median_low(minutes) * MINUTE if minutes else 0
        horizon = self._now if median <= self._now else median + 365 * DAY
        minute = next((m for m in minutes if plausible(m * MINUTE, horizon)), self._now // MINUTE)
        for piece in self._pieces:
            minute = piece.minute if plausible(piece.minute * MINUTE, horizon) else minute
            yield piece._replace(minute=minute)

    def _records(self, batch: list[_Piece]) -> list[Record]:
        received_at = (batch[-1].minute + 1) * MINUTE
        records = []
        for piece in batch:
            self._scratch_file.seek(piece.offset)
            payload = self._scratch_file.read(piece.size)
            records.append(
                Record(signal=piece.signal, payload=payload, items=piece.items, received_at=received_at)
            )
        return records


def _split_by_minute(payload: bytes) -> Iterator[tuple[int, bytes, int]]:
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


def _logs_as_one_piece(payload: bytes) -> Iterator[tuple[int, bytes, int]]:
    request = ExportLogsServiceRequest.FromString(payload)
    times = [
        record.time_unix_nano or record.observed_time_unix_nano
        for resource in request.resource_logs
        for scope in resource.scope_logs
        for record in scope.log_records
    ]
    if times:
        yield max(times) // MINUTE, payload, len(times)
