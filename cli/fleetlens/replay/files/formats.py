"""Detects a file's format from its first bytes, and splits the file into requests."""

import codecs
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any, Protocol

from fleetlens.replay.files.json_documents import JsonDocuments
from fleetlens.replay.files.readers import console
from fleetlens.replay.files.records import read_documents
from fleetlens.replay.files.requests import (
    NEITHER,
    BrokenFileError,
    BrokenRecordError,
    Request,
    from_document,
    from_protobuf,
    warning,
)
from fleetlens_collector.otlp import json_request, wire
from fleetlens_collector.otlp.compression import GZIP_MAGIC, ZSTD_MAGIC, decompress, zstd
from fleetlens_collector.otlp.errors import MalformedError, TooLargeError
from fleetlens_core.settings.intake import LimitSettings

_HEAD_BYTES = 2**20  # a program may print this much before its console exporter's first span
_BUFFER_BYTES = 2**16
_MAX_UNKNOWN_DOCUMENTS = 20  # at the start of a file, such as a header line
_RESOURCE_TAG = wire.tag(1, wire.DELIMITED)
# A protobuf request begins with 0x0A, a newline, and its next byte (a length) can be `{`. So two bytes are
# not enough to recognise JSON.
_JSON_START = re.compile(r'\s*(\[\s*){0,2}(\{\s*("\w|\})|\])')
# A JSON file with one of these keys holds telemetry. If it cannot be parsed, it is broken and not skipped.
_TELEMETRY_KEY = re.compile(
    r'"(resource(Spans|Logs|Metrics|_spans|_logs|_metrics)|(scope|instrumentationLibrary)Spans'
    r'|localEndpoint)"|"(spanID|parentObservationId|parent_span_id|parentSpanId)":\s*("|null)'
)
_PROTOBUF_SUFFIXES = {".pb", ".binpb", ".protobuf", ".otlp"}
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_PROSE_SUFFIXES = {".md", ".mdx", ".rst"}  # a span in these is an example
_ZSTD_SKIPPABLE = b"\x50\x2a\x4d\x18"  # files from pzstd begin with this "skippable frame"
_DECOMPRESSION_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class UnknownFormatError(Exception):
    """The file is some other kind of file. For a broken trace file, see `BrokenFileError`."""


def read_stream(source: Readable, suffixes: Sequence[str], limits: LimitSettings) -> Iterator[Request]:
    """Yield a file's requests. The name's suffixes mostly decide if an unreadable file is broken."""
    place = "at the start"
    try:
        head, stream = _peek(source, _HEAD_BYTES)
        if head.startswith(GZIP_MAGIC):
            head, stream = _peek(gzip.open(stream), _HEAD_BYTES)  # noqa: SIM115 - the caller closes the file
        elif head.startswith((ZSTD_MAGIC, _ZSTD_SKIPPABLE)):
            head, stream = _peek(zstd.ZstdFile(stream), _HEAD_BYTES)
        for request in _read_detected_format(head, stream, {suffix.lower() for suffix in suffixes}, limits):
            place = f"after {request.place}"
            yield request
    except _DECOMPRESSION_ERRORS as error:
        raise BrokenFileError(place, f"The compressed data is damaged or cut short: {error}.") from None


def _read_detected_format(
    head: bytes, stream: io.BufferedReader, suffixes: set[str], limits: LimitSettings
) -> Iterator[Request]:
    encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = head.decode(encoding, "replace")
    known = bool(suffixes & _PROTOBUF_SUFFIXES)
    if _is_length_prefixed(head):
        requests = _read_length_prefixed(stream, limits)
    elif head.startswith(_RESOURCE_TAG) and b"\x12" in head and not _JSON_START.match(text):
        requests = _read_bare_protobuf(stream, limits)
        known = known or b"\n\x0cservice.name\x12" in head
    elif console.SIGN.search(text) and not suffixes & _PROSE_SUFFIXES:
        requests, known = _read_console_output(io.TextIOWrapper(stream, encoding, "replace"), limits), True
    elif not text.strip() or _JSON_START.match(text) or suffixes & _JSON_SUFFIXES:
        lines = io.TextIOWrapper(stream, encoding, "replace")
        requests = read_documents(JsonDocuments(lines, limits.request_bytes))
        known = bool(_TELEMETRY_KEY.search(text))
    elif known:
        requests = _read_bare_protobuf(stream, limits)
    else:
        raise UnknownFormatError("Not a trace file.")
    if not known:
        yield from _check_start(requests)
    yield from requests


def _check_start(requests: Iterator[Request]) -> list[Request]:
    """Read the first requests, and raise `UnknownFormatError` unless one shows that the format is known."""
    first: list[Request] = []
    try:
        for request in islice(requests, _MAX_UNKNOWN_DOCUMENTS):
            first.append(request)
            # Only JSON is rejected here. Protobuf with the right structure may be metrics, then traces.
            if request.parsed is not NEITHER or not request.place.startswith("line"):
                return first
    except BrokenRecordError:
        raise
    except BrokenFileError as error:
        raise UnknownFormatError(f"Not a trace file ({str(error).rstrip('.')}).") from None
    if first:
        raise UnknownFormatError("JSON, but in none of the formats that are read.")
    return first


def _is_length_prefixed(head: bytes) -> bool:
    starts = (_RESOURCE_TAG, b"{", ZSTD_MAGIC)
    return len(head) > 4 and head[0] < ord("\t") and head[4:].startswith(starts)


def _read_console_output(stream: io.TextIOWrapper, limits: LimitSettings) -> Iterator[Request]:
    """A program that is killed cuts its last span short, so a broken document is only a warning."""
    broken: Counter[str] = Counter()

    def count_broken(error: BrokenFileError) -> None:
        broken[next(iter(broken), error.place)] += 1

    documents = JsonDocuments(stream, limits.request_bytes)
    yield from read_documents(documents.among_text(console.DOCUMENT_START, count_broken))
    for first_place, total in broken.items():
        yield warning(first_place, f"Spans or log records left out because their JSON is broken: {total}.")


def _read_length_prefixed(stream: Readable, limits: LimitSettings) -> Iterator[Request]:
    """Read the Collector's file exporter format: a big-endian length, then protobuf or JSON, maybe zstd."""
    offset = 0
    for number in count(1):
        if not (prefix := stream.read(4)):
            return
        place = f"message {number} (byte {offset})"
        try:
            size = int.from_bytes(prefix + _read_exactly(stream, 4 - len(prefix), limits))
            body = _read_exactly(stream, size, limits)
            if body.startswith(ZSTD_MAGIC):
                body = decompress("zstd", body, limits.request_bytes)
            if body.startswith(b"{"):
                yield from from_document(place, json_request.load(body))
            else:
                yield from_protobuf(place, body)
        except (MalformedError, TooLargeError) as error:
            raise BrokenFileError(place, error) from None
        offset += 4 + size


def _read_bare_protobuf(stream: Readable, limits: LimitSettings) -> Iterator[Request]:
    """Read one resource at a time, because files joined with `cat` form one request of any size."""
    offset = 0
    while prefix := stream.read(1):
        place = f"byte {offset}"
        try:
            if prefix != _RESOURCE_TAG:
                raise MalformedError("Not OTLP protobuf: a resource should begin here.")
            prefix += _read_exactly(stream, 1, limits)
            while prefix[-1] >= 128 and len(prefix) <= wire.MAX_VARINT_BYTES:
                prefix += _read_exactly(stream, 1, limits)
            body = prefix + _read_exactly(stream, wire.read_varint(prefix, 1)[0], limits)
            yield from_protobuf(place, body)
        except (MalformedError, TooLargeError) as error:
            raise BrokenFileError(place, error) from None
        offset += len(body)


def _read_exactly(stream: Readable, size: int, limits: LimitSettings) -> bytes:
    if size > limits.request_bytes:
        raise TooLargeError(limits.request_bytes)
    data = stream.read(size)
    if len(data) < size:
        raise MalformedError(f"The file is cut short: {size - len(data):,} bytes are missing.")
    return data


class _HeadThenRest(io.RawIOBase):
    def __init__(self, head: bytes, rest: Readable) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _peek(stream: Readable, size: int) -> tuple[bytes, io.BufferedReader]:
    """Return the first bytes, and a stream that still begins with them. Pipes cannot seek back."""
    head = stream.read(size)
    return head, io.BufferedReader(_HeadThenRest(head, stream), _BUFFER_BYTES)
