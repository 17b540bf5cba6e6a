"""One accepted request, as it passes from the receivers through the spool to the loader."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from fleetlens_core.model.score import Source


class Signal(StrEnum):
    TRACES = "traces"
    LOGS = "logs"


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    signal: Signal
    payload: bytes
    """An OTLP export request in protobuf that the official parser accepts. Every span has valid ids."""
    items: int
    """Spans or log records in the payload."""
    received_at: int
    source: Source = Source.AGENT
    """Who the scores in it are from."""
    derived: bytes = b""
    """Where content was stripped before the spool: what had been read from it."""


def count_of_spans(records: Iterable[Record]) -> int:
    return sum(record.items for record in records if record.signal is Signal.TRACES)
