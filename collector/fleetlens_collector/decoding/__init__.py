"""OTLP protobuf to columns, in bulk across requests."""

from collections.abc import Sequence

from fleetlens_collector.decoding.logs import decode_logs
from fleetlens_collector.decoding.spans import decode_batch
from fleetlens_collector.frames import SpanFrames
from fleetlens_collector.record import Record

__all__ = ["decode_batch", "decode_logs", "decode_spans"]


def decode_spans(records: Sequence[Record]) -> SpanFrames:
    return decode_batch(records)[0]
