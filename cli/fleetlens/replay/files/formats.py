"""Detects a file's format from its first bytes, and splits the file into requests."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, Protocol

from fleetlens.replay.files.json_documents import JsonDocuments
from fleetlens.replay.files.requests import BrokenFileError, Request, from_document, from_protobuf
from fleetlens_collector.otlp import json_request, wire
from fleetlens_collector.otlp.compression import GZIP_MAGIC, ZSTD_MAGIC, decompress, zstd
from fleetlens_collector.otlp.errors import MalformedError, TooLargeError
from fleetlens_core.settings.intake import LimitSettings

_HEAD_BYTES = 2**16
_RESOURCE_TAG = wire.tag(1, wire.DELIMITED)
# A protobuf request begins with 0x0A, a newline, and its next byte (a length) can be `{`. So two bytes are
# not enough to recognise JSON.
_JSON_START = re.compile(r'\s*(\[\s*)?(\{\s*("\w|\})|\])')
_OTLP_KEY = re.compile(r'"resource(Spans|Logs|Metrics|_spans|_logs|_metrics)"')
_PROTOBUF_SUFFIXES = {".pb", ".binpb", ".protobuf", ".otlp"}
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_ZSTD_SKIPPABLE = b"\x50\x2a\x4d\x18"  # files from pzstd begin with this "skippable frame"
_DECOMPRESSION_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class NotOtlpError(Exception):
    """The file is some other kind of file. For broken OTLP, see `BrokenFileError`."""


def read_stream(source: Readable, suffixes: Sequence[str], limits: LimitSettings) -> Iterator[Request]:
    """Yield a file's requests. The name's suffixes only decide if an unreadable file is broken OTLP."""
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
    known_to_be_otlp = bool(suffixes & _PROTOBUF_SUFFIXES)
    if _is_length_prefixed(head):
        requests = _read_length_prefixed(stream, limits)
    elif head.startswith(_RESOURCE_TAG) and b"\x12" in head and not _JSON_START.match(text):
        requests = _read_bare_protobuf(stream, limits)
        known_to_be_otlp = known_to_be_otlp or b"\n\x0cservice.name\x12" in head
    elif not text.strip() or _JSON_START.match(text) or suffixes & _JSON_SUFFIXES:
        requests = _read_json(io.TextIOWrapper(stream, encoding, "replace"), limits)
        known_to_be_otlp = bool(_OTLP_KEY.search(text))
    elif known_to_be_otlp:
        requests = _read_bare_protobuf(stream, limits)
    else:
        raise NotOtlpError("Not OTLP.")
    if not known_to_be_otlp:
        yield from _check_first_request(requests)
    yield from requests


def _check_first_request(requests: Iterator[Request]) -> list[Request]:
    """Read the first request, and raise `NotOtlpError` unless it shows that the file is OTLP."""
    try:
        first = next(requests, None)
    except BrokenFileError as error:
        raise NotOtlpError(f"Not OTLP ({str(error).rstrip('.')}).") from None
    # Only JSON is rejected here. Protobuf with the right structure may be metrics, followed by traces.
    if first and not first.signal and first.place.startswith("line"):
        raise NotOtlpError("JSON, but with no resourceSpans or resourceLogs.")
    return [first] if first else []


def _is_length_prefixed(head: bytes) -> bool:
    starts = (_RESOURCE_TAG, b"{", ZSTD_MAGIC)
    return len(head) > 4 and head[0] < ord("\t") and head[4:].startswith(starts)


def _read_json(stream: io.TextIOWrapper, limits: LimitSettings) -> Iterator[Request]:
    for line, document in JsonDocuments(stream, limits.request_bytes):
        try:
            yield from from_document(f"line {line}", document)
        except MalformedError as error:
            raise BrokenFileError(f"line {line}", error) from None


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
    return head, io.BufferedReader(_HeadThenRest(head, stream), size)
