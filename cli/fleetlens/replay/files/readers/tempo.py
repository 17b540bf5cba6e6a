"""OTLP/JSON under other names: Tempo's `batches`, and a bare `ResourceSpans` or `ResourceLogs`."""

from collections.abc import Iterator

from fleetlens.replay.files.readers.otlp import Document, Reader
from fleetlens.replay.files.readers.values import Warn

_SPAN_LISTS = {"scopeSpans", "scope_spans", "instrumentationLibrarySpans"}
_LOG_LISTS = {"scopeLogs", "scope_logs", "instrumentationLibraryLogs"}


def _read(resources: list[Document], _: Warn) -> Iterator[Document]:
    for resource in resources:
        yield {"resourceSpans" if resource.keys() & _SPAN_LISTS else "resourceLogs": [resource]}


READER = Reader("OTLP", lambda record: bool(record.keys() & (_SPAN_LISTS | _LOG_LISTS)), _read)
