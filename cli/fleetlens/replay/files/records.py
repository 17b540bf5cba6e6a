"""Finds the records in a file's JSON documents, and hands each to the reader of its format."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from fleetlens.replay.files.json_documents import JsonDocument
from fleetlens.replay.files.readers import console, jaeger, langfuse, span_list, tempo, zipkin
from fleetlens.replay.files.readers.otlp import Document, Reader
from fleetlens.replay.files.readers.values import Fields, decoded
from fleetlens.replay.files.requests import OTLP_KEYS, BrokenRecordError, Request, from_document, warning
from fleetlens_collector.otlp.errors import MalformedError

_OTLP = Reader("", lambda record: not record or bool(record.keys() & OTLP_KEYS), lambda records, _: records)
# The keys under which downloads and API replies hold their records.
_WRAPPERS = ("data", "result", "batches", "trace", "traces", "spans", "observations", "scores")
# A record may need its neighbours, such as the other half of a Zipkin span. So records are read in groups,
# which end between two traces if they can.
_GROUP_CHARACTERS = 2**20
_MAX_GROUP_CHARACTERS = 8 * _GROUP_CHARACTERS


@dataclass
class _Group:
    place: str
    records: dict[Reader, list[Document]] = field(default_factory=dict)
    characters: int = 0
    last_trace: object = None

    def is_full(self, next_trace: object) -> bool:
        within_trace = next_trace is not None and next_trace == self.last_trace
        return self.characters >= (_MAX_GROUP_CHARACTERS if within_trace else _GROUP_CHARACTERS)


def read_documents(documents: Iterable[JsonDocument]) -> Iterator[Request]:
    """Yield one file's requests. A document in no known format gives a request with no signal."""
    spans = span_list.SpanList()
    readers = (
        _OTLP,
        tempo.READER,
        jaeger.READER,
        zipkin.READER,
        langfuse.READER,
        console.READER,
        spans.reader,
    )
    warned: set[str] = set()
    group: _Group | None = None
    for line, characters, document in documents:
        place = f"line {line}"
        try:
            found = list(_find_records(document, readers, {}))
        except RecursionError:
            raise BrokenRecordError(place, "The JSON is nested too deeply.") from None
        trace = document.get("traceId") if isinstance(document, dict) else None
        if group and (group.is_full(trace)):
            yield from _read(group, warned)
            group = None
        if not any(reader for reader, _ in found):
            yield from from_document(place, None)
            continue
        group = group or _Group(place)
        group.characters, group.last_trace = group.characters + characters, trace
        for reader, record in found:
            if reader:
                group.records.setdefault(reader, []).append(record)
        if unknown := sum(not reader for reader, _ in found):
            yield warning(
                place, f"Objects left out because they lack a span's ids, name or times: {unknown}."
            )
        if _OTLP in group.records:  # a request needs no neighbours
            yield from _read(group, warned)
            group = None
        if Fields(document).get("status") == "PARTIAL":
            yield warning(place, "Tempo returned only a part of this trace.")
    if group:
        yield from _read(group, warned)
    if spans.unfinished:
        yield warning("at the end", f"Spans left out because they never finished: {len(spans.unfinished)}.")


def _find_records(
    value: object, readers: tuple[Reader, ...], inherited: Document
) -> Iterator[tuple[Reader | None, Document]]:
    """Yield each record with its reader. An object in a list that has no record is yielded with None."""
    value = decoded(value)  # a program may save each span's JSON as a string
    if isinstance(value, list):
        for each in value:
            found = list(_find_records(each, readers, inherited))
            yield from [(None, each)] if not found and isinstance(each, dict) else found
    elif isinstance(value, dict):
        record = inherited | value
        if reader := next((each for each in readers if each.recognises(record)), None):
            yield reader, record
            return
        fields = Fields(record)
        shared = {key: each for key in span_list.INHERITED if (each := fields.get(key)) is not None}
        for key in _WRAPPERS:
            if inner := value.get(key):
                yield from _find_records(inner, readers, shared)


def _read(group: _Group, warned: set[str]) -> Iterator[Request]:
    warnings: dict[str, None] = {}
    for reader, records in group.records.items():
        try:
            for document in reader.read(records, warnings.setdefault):
                yield from from_document(group.place, document)
        except (MalformedError, msgspec.ValidationError, RecursionError, UnicodeError) as error:
            reason = error if reader is _OTLP else f"{reader.name}, from this line on: {error}"
            raise BrokenRecordError(group.place, reason) from None
    yield from (warning(group.place, each) for each in warnings if each not in warned)
    warned.update(warnings)
