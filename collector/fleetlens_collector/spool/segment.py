"""The format of a spool file.

    file    "FLSPOOL", version (1 byte), marker (8 random bytes), records
    record  marker, XXH3-64 of the rest, fields, payload, derived bytes

Numbers are little-endian. After damage, reading goes on at the next marker. A sender cannot know
the marker, so nothing in a payload can pass for a record.
"""

import secrets
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from fleetlens_collector.record import Record, Signal
from fleetlens_core.errors import FleetlensError
from fleetlens_core.rows.score import Source

SUFFIX = ".spool"

_MAGIC = b"FLSPOOL"
_VERSION = 1
_HEADER = struct.Struct("<7sB8s")
_FRAME = struct.Struct("<8sQ")
_FIELDS = struct.Struct("<BBIqII")  # signal, source, items, received_at, and the two lengths
# Positions in these are written to disk: only ever append.
_SIGNALS = (Signal.TRACES, Signal.LOGS)
_SOURCES = (Source.AGENT, Source.GRADER)


@dataclass(frozen=True)
class Contents:
    records: list[Record]
    damaged: bool
    """Whether bytes other than a torn tail were lost. A torn tail was never acknowledged."""


class Encoder:
    """Encodes one file."""

    def __init__(self) -> None:
        self._marker = secrets.token_bytes(8)
        self.header = _HEADER.pack(_MAGIC, _VERSION, self._marker)

    def encode(self, records: Iterable[Record]) -> bytes:
        parts: list[bytes] = []
        for record in records:
            fields = _FIELDS.pack(
                _SIGNALS.index(record.signal),
                _SOURCES.index(record.source),
                record.items,
                record.received_at,
                len(record.payload),
                len(record.derived),
            )
            checksum = xxhash.xxh3_64(fields)
            checksum.update(record.payload)
            checksum.update(record.derived)
            parts += (_FRAME.pack(self._marker, checksum.intdigest()), fields, record.payload, record.derived)
        return b"".join(parts)


def encoded_size(records: Iterable[Record]) -> int:
    """At most this many bytes are written for the records, even in a new file."""
    return _HEADER.size + sum(_FRAME.size + _FIELDS.size + len(r.payload) + len(r.derived) for r in records)


def check_version(path: Path) -> None:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) == _HEADER.size and header.startswith(_MAGIC) and header[len(_MAGIC)] > _VERSION:
        raise FleetlensError(
            f"{path} was written by a newer Fleetlens. Run that release until its spool is empty,"
            " or move the file away."
        )


def decode(data: bytes) -> Contents:
    if len(data) < _HEADER.size:
        return Contents([], damaged=False)
    magic, version, marker = _HEADER.unpack_from(data)
    if (magic, version) != (_MAGIC, _VERSION):
        return Contents([], damaged=any(data))
    records = []
    damaged = False
    position = _HEADER.size
    while position < len(data):
        record, end = _record_at(data, position)
        if record:
            records.append(record)
            position = end
            continue
        following = data.find(marker, position + 1)
        if following < 0:
            # A crash leaves a record that runs past the end, or blocks that were never filled.
            torn = end > len(data) and marker.startswith(data[position : position + len(marker)])
            return Contents(records, damaged or (not torn and any(data[position:])))
        position, damaged = following, True
    return Contents(records, damaged)


def _record_at(data: bytes, position: int) -> tuple[Record | None, int]:
    """The record if it is whole, and where it claims to end."""
    fields_at = position + _FRAME.size
    payload_at = fields_at + _FIELDS.size
    if payload_at > len(data):
        return None, payload_at
    _, checksum = _FRAME.unpack_from(data, position)
    signal, source, items, received_at, payload_size, derived_size = _FIELDS.unpack_from(data, fields_at)
    derived_at = payload_at + payload_size
    end = derived_at + derived_size
    if end > len(data) or xxhash.xxh3_64_intdigest(memoryview(data)[fields_at:end]) != checksum:
        return None, end
    record = Record(
        signal=_SIGNALS[signal],
        source=_SOURCES[source],
        items=items,
        received_at=received_at,
        payload=data[payload_at:derived_at],
        derived=data[derived_at:end],
    )
    return record, end
