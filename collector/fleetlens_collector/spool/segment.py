"""The format of a segment, which is one file in the spool.

    file    "FLSPOOL", version (1 byte), marker (8 random bytes), records
    record  marker, XXH3-64 of the rest, fields, payload, derived bytes

Numbers are little-endian. After damaged bytes, reading continues at the next marker. A sender cannot know the
marker, so no part of a payload can be mistaken for a record.

A file that was truncated or zeroed cannot show what it lost, so its name records what it should hold:

    BATCH.open.spool          still being written, so a crash may have left the last write incomplete
    BATCH.BYTES.SPANS.spool   sealed, with the number of acknowledged bytes and spans
    BATCH.spool               written by an early release, whose names had no state or size

An incomplete last write is called a *torn write*. It was never acknowledged, so it is not a loss.

A later version of the format must derive its marker differently. `check_version` relies on that to tell a
newer file from a file whose version byte is damaged.
"""

import os
import re
import secrets
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from fleetlens_collector.record import Record, Signal
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.score import Source

SUFFIX = ".spool"

_MAGIC = b"FLSPOOL"
_VERSION = 1
_HEADER = struct.Struct("<7sB8s")
_FRAME = struct.Struct("<8sQ")
_FIELDS = struct.Struct("<BBIqII")  # signal, source, items, received_at, and the two lengths
# The indexes into these tuples are written to disk, so only add values at the end.
_SIGNALS = (Signal.TRACES, Signal.LOGS)
_SOURCES = (Source.AGENT, Source.GRADER)
_SEALED = re.compile(r"(.+)\.([0-9]+)\.([0-9]+)")
_OPEN = ".open"
# This many zeros at the end of a file mean unwritten blocks. A complete record may end with a few.
_MIN_UNWRITTEN_BYTES = 16

HEADER_BYTES = _HEADER.size


@dataclass(frozen=True)
class Name:
    """The parts of a segment's file name. Only a sealed segment has `size` and `spans`."""

    batch_id: str
    size: int | None = None
    spans: int | None = None
    is_open: bool = False

    @classmethod
    def parse(cls, path: Path) -> Self:
        if sealed := _SEALED.fullmatch(path.stem):
            return cls(sealed[1], int(sealed[2]), int(sealed[3]))
        return cls(path.stem.removesuffix(_OPEN), is_open=path.stem.endswith(_OPEN))

    def __str__(self) -> str:
        state = _OPEN if self.is_open else "" if self.size is None else f".{self.size}.{self.spans}"
        return f"{self.batch_id}{state}{SUFFIX}"


@dataclass(frozen=True)
class Contents:
    records: list[Record]
    damaged: bool
    """True if any bytes were lost, apart from a torn write at the end."""


class Encoder:
    """Encodes the header and the records of one segment."""

    def __init__(self, batch_id: str | None = None) -> None:
        # The marker is derived from the batch id, which is partly random. So the marker can be recovered from
        # the file's name if the header is damaged.
        self._marker = xxhash.xxh3_64_digest(os.fsencode(batch_id)) if batch_id else secrets.token_bytes(8)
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
    """Return the size of a file that holds these records. Appending them takes no more than this."""
    return _HEADER.size + sum(_FRAME.size + _FIELDS.size + len(r.payload) + len(r.derived) for r in records)


def check_version(path: Path) -> None:
    """Raise `FleetlensError` if a newer release wrote the file."""
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    # Only version 1 derives this marker from the batch id. If it matches, the file is not newer, whatever its
    # version byte says.
    if header[len(_MAGIC) + 1 :] == Encoder(Name.parse(path).batch_id).header[len(_MAGIC) + 1 :]:
        return
    if len(header) == _HEADER.size and header.startswith(_MAGIC) and header[len(_MAGIC)] > _VERSION:
        raise FleetlensError(
            f"{path} was written by a newer Fleetlens. Run that release until its spool is empty,"
            " or move the file away."
        )


def decode(data: bytes, name: Name | None = None) -> Contents:
    """Return the intact records, and whether the file is damaged."""
    if name and name.size is not None:
        header = Encoder(name.batch_id).header
        records, _, _ = _scan(data[: name.size], _HEADER.unpack(header)[2])
        return Contents(records, encoded_size(records) != name.size or not data.startswith(header))
    if len(data) <= _HEADER.size:
        return Contents([], damaged=False)
    is_open = name is not None and name.is_open
    _, _, marker = _HEADER.unpack_from(Encoder(name.batch_id).header if name and is_open else data)
    records, skipped, tail_at = _scan(data, marker) if any(marker) else ([], True, len(data))
    damaged = skipped or not data.startswith(_HEADER.pack(_MAGIC, _VERSION, marker))
    return Contents(records, damaged or not _is_torn(data[tail_at:], marker, is_open))


def _scan(data: bytes, marker: bytes) -> tuple[list[Record], bool, int]:
    """Return the intact records, whether bytes between them were skipped, and where reading stopped."""
    records = []
    skipped = False
    position = _HEADER.size
    while position < len(data):
        record, end = _record_at(data, position)
        if record:
            records.append(record)
            position = end
        elif (following := data.find(marker, position + 1)) >= 0:
            position, skipped = following, True
        else:
            break
    return records, skipped, position


def _is_torn(tail: bytes, marker: bytes, is_open: bool) -> bool:
    """Return True if a crash explains the tail: a record that runs past the end, or unwritten blocks."""
    written = tail.rstrip(b"\0")
    if not written or (is_open and len(tail) - len(written) >= _MIN_UNWRITTEN_BYTES):
        tail = written
    return marker.startswith(tail[: len(marker)]) and _record_at(tail, 0)[1] > len(tail)


def _record_at(data: bytes, position: int) -> tuple[Record | None, int]:
    """Return the record at `position`, or None if it is not intact, and the end that its fields give."""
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
