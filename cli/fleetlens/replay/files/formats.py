"""Tells the formats apart by their first bytes, and cuts a stream into requests."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import count

from fleetlens.replay.files.json_text import JsonDocuments
from fleetlens.replay.files.requests import BrokenError, Request, from_document, from_protobuf
from fleetlens.replay.files.streams import Readable, look_ahead
from fleetlens_collector.otlp import json_request, wire
from fleetlens_collector.otlp.compression import GZIP_MAGIC, ZSTD_MAGIC, decompress, zstd
from fleetlens_collector.otlp.errors import MalformedError, TooLargeError
from fleetlens_core.settings.intake import LimitSettings

_HEAD = 2**16
_RESOURCE_TAG = wire.tag(1, wire.DELIMITED)
# Protobuf begins with the byte of a newline, and its length may be that of `{`, so look further.
_JSON_START = re.compile(r'\s*(\[\s*)?(\{\s*("\w|\})|\])')
_OTLP_KEY = re.compile(r'"resource(Spans|Logs|Metrics|_spans|_logs|_metrics)"')
_PROTOBUF_SUFFIXES = {".pb", ".binpb", ".protobuf", ".otlp"}
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_ZSTD_SKIPPABLE = b"\x50\x2a\x4d\x18"  # pzstd begins with one
_DECOMPRESSION_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError)


class NotOtlpError(Exception):
    """Some other kind of file, as opposed to OTLP that is broken."""


def read_stream(source: Readable, suffixes: Sequence[str], limits: LimitSettings) -> Iterator[Request]:
    """The suffixes only settle whether a file that cannot be read is broken or is something else."""
    place = "at the start"
    try:
        head, stream = look_ahead(source, _HEAD)
        if head.startswith(GZIP_MAGIC):
            head, stream = look_ahead(gzip.open(stream), _HEAD)  # noqa: SIM115 - the caller closes the file
        elif head.startswith((ZSTD_MAGIC, _ZSTD_SKIPPABLE)):
            head, stream = look_ahead(zstd.ZstdFile(stream), _HEAD)
        for request in _recognise(head, stream, {suffix.lower() for suffix in suffixes}, limits):
            place = f"after {request.place}"
            yield request
    except _DECOMPRESSION_ERRORS as error:
        raise BrokenError(place, f"The compressed data is damaged or cut short: {error}.") from None


def _recognise(
    head: bytes, stream: io.BufferedReader, suffixes: set[str], limits: LimitSettings
) -> Iterator[Request]:
    encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = head.decode(encoding, "replace")
    certain = bool(suffixes & _PROTOBUF_SUFFIXES)
    if _is_length_prefixed(head):
        requests = _length_prefixed(stream, limits)
    elif head.startswith(_RESOURCE_TAG) and b"\x12" in head and not _JSON_START.match(text):
        requests = _bare(stream, limits)
        certain = certain or b"\n\x0cservice.name\x12" in head
    elif not text.strip() or _JSON_START.match(text) or suffixes & _JSON_SUFFIXES:
        requests = _json(io.TextIOWrapper(stream, encoding, "replace"), limits)
        certain = bool(_OTLP_KEY.search(text))
    elif certain:
        requests = _bare(stream, limits)
    else:
        raise NotOtlpError("Not OTLP.")
    if not certain:
        yield from _first(requests)
    yield from requests


def _first(requests: Iterator[Request]) -> list[Request]:
    """Where nothing marks a file as OTLP, its first request decides."""
    try:
        first = next(requests, None)
    except BrokenError as error:
        raise NotOtlpError(f"Not OTLP ({str(error).rstrip('.')}).") from None
    # Protobuf of the right shape may be metrics, with traces to follow.
    if first and not first.signal and first.place.startswith("line"):
        raise NotOtlpError("JSON, but with no resourceSpans or resourceLogs.")
    return [first] if first else []


def _is_length_prefixed(head: bytes) -> bool:
    starts = (_RESOURCE_TAG, b"{", ZSTD_MAGIC)
    return len(head) > 4 and head[0] < ord("\t") and head[4:].startswith(starts)


def _json(stream: io.TextIOWrapper, limits: LimitSettings) -> Iterator[Request]:
    for line, document in JsonDocuments(stream, limits.request_bytes):
        try:
            yield from from_document(f"line {line}", document)
        except MalformedError as error:
            raise BrokenError(f"line {line}", error) from None


def _length_prefixed(stream: Readable, limits: LimitSettings) -> Iterator[Request]:
    """The Collector's file exporter: a big-endian length, then protobuf or JSON, perhaps in zstd."""
    offset = 0
    for number in count(1):
        if not (prefix := stream.read(4)):
            return
        place = f"message {number} (byte {offset})"
        try:
            size = int.from_bytes(prefix + _exactly(stream, 4 - len(prefix), limits))
            body = _exactly(stream, size, limits)
            if body.startswith(ZSTD_MAGIC):
                body = decompress("zstd", body, limits.request_bytes)
            if body.startswith(b"{"):
                yield from from_document(place, json_request.load(body))
            else:
                yield from_protobuf(place, body)
        except (MalformedError, TooLargeError) as error:
            raise BrokenError(place, error) from None
        offset += 4 + size


def _bare(stream: Readable, limits: LimitSettings) -> Iterator[Request]:
    """One resource at a time, since requests joined with `cat` are one request of any size."""
    offset = 0
    while prefix := stream.read(1):
        place = f"byte {offset}"
        try:
            if prefix != _RESOURCE_TAG:
                raise MalformedError("Not OTLP protobuf: a resource should begin here.")
            prefix += _exactly(stream, 1, limits)
            while prefix[-1] >= 128 and len(prefix) <= wire.MAX_VARINT_BYTES:
                prefix += _exactly(stream, 1, limits)
            body = prefix + _exactly(stream, wire.read_varint(prefix, 1)[0], limits)
            yield from_protobuf(place, body)
        except (MalformedError, TooLargeError) as error:
            raise BrokenError(place, error) from None
        offset += len(body)


def _exactly(stream: Readable, size: int, limits: LimitSettings) -> bytes:
    if size > limits.request_bytes:
        raise TooLargeError(limits.request_bytes)
    data = stream.read(size)
    if len(data) < size:
        raise MalformedError(f"The file is cut short: {size - len(data):,} bytes are missing.")
    return data
