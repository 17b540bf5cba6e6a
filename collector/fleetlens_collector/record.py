"""The record: one accepted request, on its way from the receivers through the spool to the loader."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from fleetlens_core.model.score import Source


class Signal(StrEnum):
    """The kinds of OTLP data that Fleetlens accepts."""

    TRACES = "traces"
    LOGS = "logs"


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    signal: Signal
    payload: bytes
    """An OTLP export request in protobuf that the official parser accepts. Every span has valid ids."""
    items: int
    """The number of spans or log records in the request."""
    received_at: int
    """When the collector received the request, in nanoseconds since the Unix epoch."""
    source: Source = Source.AGENT
    """Who sent the scores in the request: the agent itself, or a grader."""
    derived: bytes = b""
    """The packed table rows, if `redaction.store_content` is false. The payload is then empty."""


def count_spans_in(records: Iterable[Record]) -> int:
    return sum(record.items for record in records if record.signal is Signal.TRACES)
