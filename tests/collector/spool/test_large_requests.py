import json
from contextlib import suppress
from functools import cache

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fleetlens_collector.loader import Loader
from fleetlens_collector.otlp.errors import TooLargeError
from fleetlens_collector.otlp.parse import parse_request
from fleetlens_collector.otlp.wire import delimited
from fleetlens_collector.record import Record, Signal
from fleetlens_collector.spool.directory import Spool
from fleetlens_collector.spool.job import SpoolJob
from fleetlens_collector.spool.parts import Part
from fleetlens_core.clock import SimulatedClock
from fleetlens_core.settings import Settings
from fleetlens_core.settings.intake import LimitSettings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from testkit.traces import START, Trace
from tests.support.otlp import record_of


@cache
def small_spans(count):
    ids = (delimited(1, b"t" * 16) + delimited(2, n.to_bytes(8)) for n in range(1, count + 1))
    return delimited(1, delimited(2, b"".join(delimited(2, each) for each in ids)))


def large_record(count):
    return Record(signal=Signal.TRACES, payload=small_spans(count), items=count, received_at=START)


def placed_spans(records):
    return [
        (resource.schema_url, scope.scope.name, span.span_id)
        for record in records
        for resource in ExportTraceServiceRequest.FromString(record.payload).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


@pytest.fixture
def spool(tmp_path):
    spool = Spool(tmp_path, 2**30, SimulatedClock(START))
    spool.open()
    yield spool
    spool.close()


def test_a_request_of_many_spans_loads_in_pieces_with_later_requests_between_them(spool):
    large, other, loads = large_record(100_000), record_of(Trace().llm().request()), []

    def load(batch_id, records):
        loads.append((batch_id, records))
        if len(loads) == 1:
            spool.write([other])

    spool.write([large])
    job = SpoolJob(spool, load)
    while job.tick():
        pass
    assert [sum(each.items for each in records) for _, records in loads] == [25_000, 1, *[25_000] * 3]
    pieces = [each for _, records in loads for each in records if each != other]
    assert placed_spans(pieces) == placed_spans([large])
    assert (len(dict(loads)), spool.size) == (5, 0)


def test_pieces_that_meet_an_outage_are_each_loaded_once(spool):
    attempts, loaded = [], []

    def load(batch_id, records):
        attempts.append(batch_id)
        if len(attempts) % 3:
            raise StoreError("down")
        loaded.extend(each.items for each in records)

    large = large_record(40_000)
    for _ in range(6):
        spool.write([large])
    job = SpoolJob(spool, load)
    for _ in range(100):
        with suppress(StoreError):
            job.tick()
    assert (loaded, spool.size) == ([20_000] * 12, 0)


@pytest.mark.parametrize(("resource_bytes", "span_bytes", "pieces"), [(0, 2**20, 2), (25 * 2**20, 0, 1)])
def test_a_request_of_many_bytes_is_divided_unless_its_spans_share_them(resource_bytes, span_bytes, pieces):
    trace = Trace(resource={"shared": "x" * resource_bytes})
    for _ in range(25 if span_bytes else 2):
        trace.span("a", {"own": "x" * span_bytes})
    assert len(list(Part("batch", [record_of(trace.request())]).split_to_size())) == pieces


def test_a_half_has_its_own_resources_and_scopes_and_no_others():
    request = ExportTraceServiceRequest()
    for url, sizes in (("a", [2, 1]), ("b", [0, 1, 2, 1]), ("c", [3])):
        resource = request.resource_spans.add(schema_url=url)
        for name, size in enumerate(sizes):
            scope = resource.scope_spans.add(scope={"name": str(name)})
            scope.spans.extend(Trace().llm().spans[0] for _ in range(size))
    record = record_of(request)
    halves = [half.records[0] for half in Part("batch", [record]).halves()]
    assert placed_spans(halves) == placed_spans([record])
    resources = [ExportTraceServiceRequest.FromString(half.payload).resource_spans for half in halves]
    assert [[each.schema_url for each in half] for half in resources] == [["a", "b"], ["b", "c"]]


def test_a_request_of_many_log_records_is_divided_too():
    logs = ExportLogsServiceRequest()
    records = logs.resource_logs.add().scope_logs.add().log_records
    for n in range(40_000):
        records.add(time_unix_nano=n)
    record = Record(signal=Signal.LOGS, payload=logs.SerializeToString(), items=40_000, received_at=START)
    pieces = [logs.FromString(part.records[0].payload) for part in Part("batch", [record]).split_to_size()]
    times = [
        [log.time_unix_nano for log in each.resource_logs[0].scope_logs[0].log_records] for each in pieces
    ]
    assert times == [list(range(20_000)), list(range(20_000, 40_000))]


def test_content_is_stripped_from_a_large_request_in_pieces():
    settings = Settings.model_validate({"redaction": {"store_content": False}})
    loader = Loader(settings, Store(settings, SimulatedClock(START)))
    assert [record.items for record in loader.prepare([large_record(40_000)])] == [20_000, 20_000]


def json_spans(count):
    spans = [{"traceId": "ab" * 16, "spanId": f"{n + 1:016x}"} for n in range(count)]
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]} for span in spans]}).encode()


def empty_logs(count):
    return delimited(1, delimited(2, delimited(2, b"") * count))


@pytest.mark.parametrize(
    ("signal", "is_json", "body"),
    [
        (Signal.TRACES, False, small_spans),
        (Signal.TRACES, True, json_spans),
        (Signal.LOGS, False, empty_logs),
    ],
)
def test_a_request_over_the_limit_on_spans_is_refused_with_the_setting_to_raise(signal, is_json, body):
    limits = LimitSettings(request_spans=10)
    assert parse_request(signal, body(10), json=is_json, limits=limits).items == 10
    with pytest.raises(TooLargeError, match=r"limits\.request_spans"):
        parse_request(signal, body(11), json=is_json, limits=limits)


def test_a_million_spans_are_refused_before_the_request_is_parsed():
    assert LimitSettings().request_spans == 250_000
    body = small_spans(1000) * 1000 + b"not protobuf"
    with pytest.raises(TooLargeError, match="over 5,000 spans"):
        parse_request(Signal.TRACES, body, json=False, limits=LimitSettings(request_spans=5000))
