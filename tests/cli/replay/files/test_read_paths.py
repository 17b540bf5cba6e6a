import codecs
import gzip
import io
import json
import sys
import tracemalloc
from pathlib import Path

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from fleetlens.replay.files import read_paths
from fleetlens_collector.otlp.compression import zstd
from fleetlens_collector.record import Signal
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.intake import LimitSettings
from testkit.traces import Trace
from tests.support.encodings import length_prefixed, otlp_json
from tests.support.requests import logs_request, rich_request, spans_in

REQUESTS = [rich_request(), rich_request(), rich_request()]
SPANS = [span for request in REQUESTS for span in spans_in(request)]
PROTOBUF = [request.SerializeToString() for request in REQUESTS]
LINES = [json.dumps(otlp_json(request)).encode() for request in REQUESTS]
PRETTY = [json.dumps(otlp_json(request), indent=2).encode() for request in REQUESTS]
FORMS = {
    "bare protobuf": b"".join(PROTOBUF),
    "length-prefixed": length_prefixed(*PROTOBUF),
    "zstd per protobuf message": length_prefixed(*map(zstd.compress, PROTOBUF)),
    "zstd per JSON message": length_prefixed(*map(zstd.compress, LINES)),
    "JSON Lines": b"\n".join(LINES) + b"\n",
    "BOM, CRLF and blank lines": codecs.BOM_UTF8 + b"\r\n" + b"\r\n \r\n".join(LINES),
    "joined files with BOMs": b"".join(codecs.BOM_UTF8 + line for line in LINES),
    "UTF-16": b"\r\n".join(LINES).decode().encode("utf-16"),
    "pretty-printed": b"\n" + b"\n".join(PRETTY),
    "an array": b"[\n" + b",\n".join(PRETTY) + b"\n]",
    "an empty request first": b"\n".join([b"{}", *LINES]),
}


class Reader:
    def __init__(self, folder):
        self.folder = folder
        self.warnings = []
        self.progress = []

    def write(self, name, data):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        return path

    def read(self, *paths, **limits):
        return read_paths(
            paths,
            LimitSettings(**limits),
            warn=self.warnings.append,
            progress=lambda *at: self.progress.append(at),
        )

    def spans(self, *paths, **limits):
        return [span for _, parsed in self.read(*paths, **limits) for span in spans_in(parsed.payload)]


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress], ids=["plain", "gzip", "zstd"])
@pytest.mark.parametrize("form", FORMS)
def test_every_format_is_detected_from_its_content(reader, form, compress):
    half = len(FORMS[form]) // 2
    reader.write("no-suffix", compress(FORMS[form][:half]) + compress(FORMS[form][half:]))
    assert reader.spans(reader.folder) == SPANS
    assert reader.warnings == []


@pytest.mark.parametrize("form", ["bare protobuf", "JSON Lines"])
def test_standard_input_is_read(reader, monkeypatch, form):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(FORMS[form]))))
    assert reader.spans(Path("-")) == SPANS


@pytest.mark.parametrize("first", "{[")
def test_protobuf_that_begins_like_json_is_protobuf(reader, first):
    bodies = (Trace(service="s").span("x" * size).request().SerializeToString() for size in range(60))
    body = next(body for body in bodies if body[1] == ord(first))
    assert reader.spans(reader.write("short", body)) == spans_in(body)


@pytest.mark.parametrize("form", ["json", "protobuf"])
def test_logs_are_distinguished_from_traces_and_metrics_are_skipped(reader, form):
    metrics = ExportMetricsServiceRequest()
    metric = metrics.resource_metrics.add().scope_metrics.add().metrics.add(name="sixteen.letters.", unit="s")
    metric.sum.data_points.add(as_int=1)
    mixed = [metrics, logs_request(Trace(), "first", "second"), REQUESTS[0]]
    lines = b"\n".join(json.dumps(otlp_json(each)).encode() for each in mixed)
    data = lines if form == "json" else length_prefixed(*(each.SerializeToString() for each in mixed))
    read = [(signal, parsed.items) for signal, parsed in reader.read(reader.write("mixed", data))]
    assert read == [(Signal.LOGS, 2), (Signal.TRACES, 3)]
    assert "neither traces nor logs" in reader.warnings[0]


def test_other_files_in_a_folder_are_skipped_with_one_warning_each(reader):
    others = {
        "README.md": b'\n# Traces\nEach has "resourceSpans".',
        "truth.json": b'{"calls": 3}',
        "settings.json": b"{ // a comment\n}",
        "rows.jsonl": b'{"a": 1}\n{"a": 2}\n',
        "picture.png": b"\x89PNG\r\n\x1a\n",
        "notes.txt.gz": gzip.compress(b"notes"),
        "empty.pb": b"",
        "._run.pb": b"\0\5\x16\7",
    }
    for name, data in others.items():
        reader.write(name, data)
    reader.write("nested/run.pb", FORMS["bare protobuf"])
    (reader.folder / "nested" / "loop").symlink_to(reader.folder)
    assert reader.spans(reader.folder) == SPANS
    assert [Path(warning.split()[1]).name for warning in reader.warnings] == [f"{n}:" for n in sorted(others)]


BROKEN = {
    "cut.jsonl": (b"\n".join([LINES[0], b"", LINES[1][:-40], LINES[2]]), "line 3: Not valid JSON"),
    "cut-at-a-value.jsonl": (b"\n".join([LINES[0], LINES[1][:19], LINES[2], b""]), "line 2: Not valid JSON"),
    "cut-last.jsonl": (b"\n".join([LINES[0], LINES[1][:50], b""]), "line 2: Not valid JSON"),
    "cut-first.jsonl": (b"\n".join([LINES[0][41:], LINES[1]]), "line 1: Not valid JSON"),
    "stray.jsonl": (b"\n".join([*LINES, b"Killed"]), "line 4: Not valid JSON"),
    "pretty.json": (PRETTY[0].replace(b'"resource":', b"resource:"), "line 4: Not valid JSON"),
    "shape.jsonl": (LINES[0] + b'\n{"resourceSpans": 3}', "line 2: Not OTLP/JSON"),
    "array.json": (b"[" + LINES[0] + b",\n", "line 2: The file ends inside"),
    "cut.pb": (PROTOBUF[0] + PROTOBUF[1][:-5], f"byte {len(PROTOBUF[0])}: The file is cut short"),
    "cut-without-suffix": (PROTOBUF[0][:-5], "byte 0: The file is cut short"),
    "cut-prefixed": (length_prefixed(*PROTOBUF)[:-5], "message 3 "),
    "garbage.pb": (b"garbage", "byte 0: Not OTLP protobuf"),
    "cut.jsonl.gz": (gzip.compress(LINES[0])[:-9], ".*cut short"),
    "cut.jsonl.zst": (zstd.compress(LINES[0])[:-2], ".*cut short"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_place(reader, name):
    data, expected = BROKEN[name]
    reader.write(name, data)
    with pytest.raises(FleetlensError, match=f"{name}, {expected}"):
        reader.spans(reader.folder)


def test_a_named_file_must_exist_and_hold_traces(reader):
    good = reader.write("good.pb", PROTOBUF[0])
    with pytest.raises(FleetlensError, match=r"absent: No such file"):
        reader.spans(good, reader.folder / "absent")
    with pytest.raises(FleetlensError, match=r"notes\.txt: Not a trace file"):
        reader.spans(good, reader.write("notes.txt", b"notes"))


def test_finding_nothing_is_an_error(reader):
    with pytest.raises(FleetlensError, match="Found no spans"):
        reader.spans(reader.folder)


def test_refused_spans_are_reported_with_their_line(reader):
    bad = json.dumps(otlp_json(Trace().llm(span_id="00" * 8).llm().request())).encode()
    assert len(reader.spans(reader.write("ids.jsonl", b"\n".join([LINES[0], bad, bad])))) == 5
    (warning,) = reader.warnings
    assert "ids.jsonl, line 2: Spans refused" in warning


@pytest.mark.parametrize("form", ["json", "protobuf"])
def test_a_file_far_larger_than_a_request_is_streamed(reader, form):
    request = Trace().llm(text="é" * 20_000).request()
    one = json.dumps(otlp_json(request)).encode() + b"\n" if form == "json" else request.SerializeToString()
    copies = 30_000_000 // len(one)
    path = reader.write("large", one * copies)
    tracemalloc.start()
    try:
        assert sum(parsed.items for _, parsed in reader.read(path, request_bytes=2**20)) == copies
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    assert reader.progress == sorted(reader.progress)
    assert reader.progress[0][0] < reader.progress[-1][0] == reader.progress[-1][1] == len(one) * copies


def test_one_document_may_span_many_reads_up_to_the_limit(reader):
    request = Trace().llm(text="x" * 3_000_000).request()
    path = reader.write("long.json", json.dumps(otlp_json(request), indent=1).encode())
    assert reader.spans(path) == spans_in(request)
    with pytest.raises(FleetlensError, match=r"line 1: .*limits\.request_bytes"):
        reader.spans(path, request_bytes=2**20)
