import io
import json
import tracemalloc

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from fleetlens.replay.files import read_paths
from fleetlens_collector.record import Signal
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.intake import LimitSettings
from testkit.traces import Trace
from tests.support.encodings import otlp_json

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
ROOT, CHILD = "00f067aa0ba902b7", "b7ad6b7169203331"
START, ISO_START = 1_750_000_000 * 10**9, "2025-06-15T15:06:40Z"
MICROS = START // 1000
ERROR, CLIENT = 2, 3


class Read:
    """What a file gave: `spans` by name, `logs`, `warnings`, and each span's `resources` and `scopes`."""

    def __init__(self, path):
        self.spans, self.resources, self.scopes, self.logs, self.warnings = {}, {}, {}, [], []
        self.count = 0
        for signal, parsed in read_paths([path], LimitSettings(), warn=self.warnings.append, progress=max):
            if signal is Signal.LOGS:
                resources = ExportLogsServiceRequest.FromString(parsed.payload).resource_logs
                self.logs += [log for each in resources for log in each.scope_logs[0].log_records]
                continue
            self.count += parsed.items
            for resource in ExportTraceServiceRequest.FromString(parsed.payload).resource_spans:
                for scope in resource.scope_spans:
                    for span in scope.spans:
                        self.spans[span.name] = span
                        self.resources[span.name] = attributes(resource.resource)
                        self.scopes[span.name] = scope.scope.name


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="saved.json"):
        path = tmp_path / name
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        return Read(path)

    return write_and_read


def tags(values):
    return [{"key": key, "type": "string", "value": value} for key, value in values.items()]


JAEGER = {
    "traceID": "abc",
    "spans": [
        {
            "traceID": "abc",
            "spanID": CHILD,
            "operationName": "call",
            "references": [
                {"refType": "CHILD_OF", "traceID": TRACE, "spanID": CHILD},
                {"refType": "FOLLOWS_FROM", "traceID": "abc", "spanID": ROOT.lstrip("0")},
            ],
            "startTime": MICROS,
            "duration": 1500,
            "tags": tags(
                {"n": 7, "error": True, "otel.status_description": "no", "span.kind": "client"}
                | {"otel.scope.name": "sdk"}
            ),
            "logs": [{"timestamp": MICROS + 1, "fields": tags({"event": "exception", "why": "late"})}],
            "processID": "p1",
            "warnings": None,
        }
    ],
    "processes": {"p1": {"serviceName": "shop", "tags": tags({"host.name": "a"})}},
}


@pytest.mark.parametrize("saved", [{"data": [JAEGER], "errors": None}, JAEGER, [JAEGER]])
def test_a_jaeger_span_gets_back_its_otlp_fields(read, saved):
    file = read(saved)
    span = file.spans["call"]
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == ("abc".zfill(32), ROOT)
    assert (span.start_time_unix_nano, span.end_time_unix_nano) == (START, START + 1_500_000)
    assert (span.kind, span.status.code, span.status.message) == (CLIENT, ERROR, "no")
    assert (attributes(span), file.scopes["call"]) == ({"n": 7}, "sdk")
    assert file.resources["call"] == {"service.name": "shop", "host.name": "a"}
    assert [(event.name, attributes(event)) for event in span.events] == [("exception", {"why": "late"})]
    assert [link.trace_id.hex() for link in span.links] == [TRACE]


def test_tempo_and_bare_resource_spans_give_the_same_as_otlp(read):
    request = otlp_json(Trace().llm().root().request())
    resources = request["resourceSpans"]
    older = json.dumps({"batches": resources}).replace("scopeSpans", "instrumentationLibrarySpans")
    expected = read(request).spans
    for saved in ({"batches": resources}, older, {"trace": request}, {"result": request}, resources):
        assert read(saved).spans == expected
    assert "only a part" in read({"trace": request, "status": "PARTIAL"}).warnings[0]


def zipkin(name, span_id, service, **more):
    times = {"timestamp": MICROS, "duration": 5}
    return (
        {"traceId": ROOT, "id": span_id, "name": name, "localEndpoint": {"serviceName": service}}
        | times
        | more
    )


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("flag", [{}, {"shared": True}])
def test_both_halves_of_a_shared_zipkin_span_are_kept(read, nested, flag):
    spans = [
        zipkin("work", "3", "back", parentId=CHILD),
        zipkin("serve", CHILD, "back", parentId=ROOT, kind="SERVER", **flag),
        zipkin("ask", CHILD, "front", parentId=ROOT, kind="CLIENT"),
        zipkin("root", ROOT, "front", kind="SERVER", **flag),
    ]
    got = read([spans] if nested else spans).spans
    names = {span.span_id: name for name, span in got.items()}
    parents = {name: names.get(span.parent_span_id) for name, span in got.items()}
    assert parents == {"work": "serve", "serve": "ask", "ask": "root", "root": None}
    assert {span.trace_id.hex() for span in got.values()} == {ROOT.zfill(32)}


@pytest.mark.parametrize("event", ['{"e": {"a": 1}}', '"e":{"a":1}', 'e|{"a":1}|0'])
def test_a_zipkin_span_in_parts_is_joined_with_its_events_and_error(read, event):
    late = {"traceId": ROOT, "id": ROOT, "annotations": [{"timestamp": MICROS, "value": event}]}
    file = read([zipkin("a", ROOT, "s", tags={"error": "", "n": "1"}), late])
    span = file.spans["a"]
    assert (file.count, span.status.code, attributes(span)) == (1, ERROR, {"n": "1"})
    assert [(each.name, attributes(each)) for each in span.events] == [("e", {"a": 1})]


def observation(name, **more):
    fields = {"id": f"id-{name}", "traceId": "my-trace", "name": name, "type": "GENERATION"}
    return fields | {"startTime": ISO_START, "endTime": None, "parentObservationId": None} | more


CALL = observation(
    "call",
    model="gpt-4o",
    input=[{"role": "user", "content": "é"}],
    usage={"input": 10, "output": 2, "total": 12, "unit": "TOKENS"},
    calculatedTotalCost=0.5,
    level="ERROR",
)
SCORE = {"traceId": "my-trace", "name": "tone", "source": "EVAL", "timestamp": ISO_START}
LANGFUSE = {
    "id": "my-trace",
    "name": "support",
    "timestamp": ISO_START,
    "htmlPath": "/project/p/traces/my-trace",
    "sessionId": "s1",
    "userId": "u1",
    "release": "r1",
    "metadata": '{"tenant": "acme"}',
    "scores": [
        SCORE | {"dataType": "NUMERIC", "value": 0},
        SCORE | {"dataType": "CATEGORICAL", "value": 0, "stringValue": "good", "observationId": "id-call"},
    ],
}


@pytest.mark.parametrize(
    "saved",
    [
        LANGFUSE | {"observations": [CALL]},
        {"trace": LANGFUSE | {"observations": [CALL]}, "observations": [CALL]},
        [{"data": [LANGFUSE | {"observations": ["id-call"]}]}, {"data": [CALL], "meta": {}}],
    ],
)
def test_a_langfuse_trace_gets_a_root_and_keeps_its_usage_cost_and_scores(read, saved):
    file = read(saved)
    root, call = file.spans["support"], file.spans["call"]
    assert (file.count, call.parent_span_id, call.status.code) == (2, root.span_id, ERROR)
    assert {
        "langfuse.session.id": "s1",
        "langfuse.user.id": "u1",
        "langfuse.release": "r1",
        "langfuse.trace.metadata.tenant": "acme",
    }.items() <= attributes(root).items()
    assert {
        "langfuse.observation.usage_details": '{"input": 10, "output": 2, "total": 12}',
        "langfuse.observation.cost_details": '{"total": 0.5}',
        "langfuse.observation.input": '[{"role": "user", "content": "é"}]',
    }.items() <= attributes(call).items()
    assert [(log.trace_id, log.span_id, list(attributes(log).values())) for log in file.logs] == [
        (root.trace_id, b"", ["tone", 0]),
        (root.trace_id, call.span_id, ["tone", "good"]),
    ]


def test_a_langfuse_observation_has_the_same_ids_in_every_download(read):
    first = read(LANGFUSE | {"observations": [CALL]}).spans["call"]
    second = read({"observations": [CALL], "scores": []}).spans["call"]
    assert (first.trace_id, first.span_id) == (second.trace_id, second.span_id)


def test_langfuse_adds_no_usage_or_call_that_the_agent_did_not_send(read):
    original = {"attributes": {"gen_ai.usage.input_tokens": "9"}, "resourceAttributes": {"service.name": "s"}}
    file = read(
        [
            observation("holder", usage={"input": 0, "output": 0, "total": 0}, totalCost=0),
            CALL | {"parentObservationId": "id-holder", "metadata": original},
        ]
    )
    assert attributes(file.spans["holder"]) == {"langfuse.observation.type": "span"}
    assert attributes(file.spans["call"])["gen_ai.usage.input_tokens"] == "9"
    assert "langfuse.observation.usage_details" not in attributes(file.spans["call"])
    assert file.resources["call"] == {"service.name": "s"}


def test_a_score_from_the_newest_langfuse_api_finds_its_observation(read):
    subject = {"kind": "observation", "id": "id-call", "traceId": "my-trace"}
    score = SCORE | {"traceId": None, "dataType": "BOOLEAN", "value": True, "subject": subject}
    file = read([{"data": [CALL]}, {"data": [score]}])
    call = file.spans["call"]
    assert [(log.trace_id, log.span_id) for log in file.logs] == [(call.trace_id, call.span_id)]


def test_a_list_of_langfuse_traces_says_that_it_has_no_calls(read):
    assert "no model calls" in read({"data": [LANGFUSE | {"observations": ["id-call"]}]}).warnings[0]


def console_output(between):
    out = io.StringIO()
    provider = TracerProvider(resource=Resource({"service.name": "shop"}), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=out)))
    tracer = provider.get_tracer("test")
    out.write(between)
    with tracer.start_as_current_span("root") as root:
        out.write(root.to_json() + between)
        tracer.start_span("call", attributes={"n": 7}).end()
        out.write(between)
        root.set_attribute("done", True)
    return out.getvalue()


@pytest.mark.parametrize(
    "between",
    ["", '[INFO] {oops} {"a": \n{"name": "log"}\nno newline', "x" * 900_000],
    ids=["alone", "prints", "long"],
)
def test_console_spans_are_found_among_other_output_and_count_once(read, between):
    file = read(console_output(between), "out.log")
    root, call = file.spans["root"], file.spans["call"]
    assert (file.count, file.warnings, call.parent_span_id) == (2, [], root.span_id)
    assert (attributes(root), attributes(call)) == ({"done": True}, {"n": 7})
    assert file.resources["call"] == {"service.name": "shop"}


def test_the_console_output_of_a_killed_program_is_read_with_warnings(read):
    file = read(console_output("")[:-50])
    assert list(file.spans) == ["call"]
    assert ["never finished: 1" in file.warnings[0], "JSON is broken: 1" in file.warnings[1]] == [True, True]


def test_a_console_log_record_becomes_a_log_record(read):
    record = {"body": {"content": "hi"}, "severity_number": 9, "attributes": None, "timestamp": ISO_START}
    record |= {"trace_id": f"0x{TRACE}", "span_id": f"0x{ROOT}", "event_name": "gen_ai.choice"}
    (log,) = read(console_output("") + json.dumps(record, indent=4)).logs
    assert (log.event_name, log.trace_id.hex(), log.time_unix_nano) == ("gen_ai.choice", TRACE, START)
    assert log.body.kvlist_value.values[0].value.string_value == "hi"


def test_a_span_that_is_an_example_in_a_readme_is_not_read(read):
    with pytest.raises(FleetlensError, match="Not a trace file"):
        read("# Output\n" + console_output(""), "README.md")


PLAIN = {
    "ids": {"trace_id": TRACE, "span_id": CHILD, "parent_span_id": ROOT},
    "name": {"name": "call"},
    "times": {"start_time": START, "end_time": START + 1_500_000_000},
    "status": {"status": {"code": "ERROR", "message": "no"}},
    "attributes": {"attributes": {"llm.token_count.prompt": 7}},
}
SPELLINGS = [
    ("ids", {"traceId": TRACE.upper(), "spanId": CHILD, "parentSpanId": ROOT}),
    ("ids", {"context": {"trace_id": f"0x{TRACE}", "span_id": CHILD}, "parent": {"span_id": ROOT}, "id": 1}),
    ("ids", {"context.trace_id": TRACE, "context.span_id": CHILD, "parent_id": ROOT}),
    ("ids", {"trace_id": int(TRACE, 16), "span_id": str(int(CHILD, 16)), "parent_id": int(ROOT, 16)}),
    ("ids", {"trace_id": "4bf92f35-77b3-4da6-a3ce-929d0e0e4736", "id": CHILD, "parent_id": ROOT[2:]}),
    ("ids", {"traceId": "S/kvNXezTaajzpKdDg5HNg==", "spanId": "t61rcWkgMzE=", "parentId": "APBnqgupArc="}),
    ("name", {"SpanName": "call"}),
    ("times", {"startTimeUnixNano": str(START), "endTimeUnixNano": str(START + 1_500_000_000)}),
    ("times", {"start_time": 1_750_000_000, "end_time": 1_750_000_001.5}),
    ("times", {"startTime": 1_750_000_000_000, "duration_ms": 1500}),
    ("times", {"startTime": [1_750_000_000, 0], "duration": [1, 500_000_000]}),
    ("times", {"start": "2025-06-15 17:06:40+02:00", "end": "2025-06-15T15:06:41.500000000Z"}),
    ("times", {"timestamp": ISO_START, "duration": "PT1.5S"}),
    ("status", {"status": {"status_code": "StatusCode.ERROR", "description": "no"}}),
    ("status", {"status": {"code": 2, "message": "no"}}),
    ("status", {"status": "error", "statusMessage": "no"}),
    ("status", {"status_code": "STATUS_CODE_ERROR", "status_message": "no"}),
    ("attributes", {"attributes": [{"key": "llm.token_count.prompt", "value": {"intValue": "7"}}]}),
    ("attributes", {"span_attributes": '{"llm.token_count.prompt": 7}'}),
    ("attributes", {"attributes": {"llm": {"token_count": {"prompt": 7}}}}),
    ("attributes", {"attributes.llm.token_count.prompt": 7, "attributes.other": float("nan")}),
]


def plain(**parts):
    return {key: value for part in (PLAIN | parts).values() for key, value in part.items()}


@pytest.mark.parametrize(("part", "spelling"), SPELLINGS)
def test_each_spelling_of_a_plain_span_gives_the_same_span(read, part, spelling):
    file = read([plain(**{part: spelling})])
    span = file.spans["call"]
    assert [span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()] == [TRACE, CHILD, ROOT]
    assert (span.start_time_unix_nano, span.end_time_unix_nano) == (START, START + 1_500_000_000)
    assert (span.status.code, span.status.message) == (ERROR, "no")
    assert (attributes(span), file.warnings) == ({"llm.token_count.prompt": 7}, [])


def test_nested_spans_take_their_trace_service_and_parent_from_around_them(read):
    child = plain(ids={"span_id": "step two"})
    root = plain(ids={"span_id": "step one"}, name={"name": "root", "children": [child]})
    file = read({"trace_id": "run 1", "service_name": "shop", "spans": [root]})
    assert file.spans["call"].parent_span_id == file.spans["root"].span_id
    assert file.spans["call"].trace_id == file.spans["root"].trace_id
    assert file.resources["call"] == {"service.name": "shop"}


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({"times": {"start_time": ISO_START[:-1], "duration_ms": 1}}, "read as UTC"),
        ({"times": {"start_time": MICROS, "duration": 1}}, "unit of the start time"),
        ({"status": {"status": "timeout"}}, "'timeout' is not OK"),
        ({"attributes": {"tokens": 7}}, "no `attributes`"),
        ({"ids": {}}, "lack a span's ids"),
    ],
)
def test_what_is_assumed_or_left_out_is_said(read, parts, said):
    (warning,) = read({"spans": [plain(ids={"trace_id": TRACE, "span_id": ROOT}), plain(**parts)]}).warnings
    assert said in warning


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (plain(times={"start_time": 12.5, "end_time": 13}), "line 1: .*time 12.5 is not in this century"),
        (plain(times={"start_time": "01/02/2025", "duration_s": 1}), "Cannot read the time '01/02/2025'"),
        (
            plain(times={"start_time": ISO_START, "duration": 5}),
            "duration 5 is not a number with a known unit",
        ),
        (zipkin("a", ROOT, "s", duration="long"), r"Zipkin.*\$\.duration"),
        ({"traces": [{"traceID": TRACE, "rootServiceName": "a"}]}, "Jaeger, Tempo, Langfuse and Zipkin"),
        ({"trace_id": TRACE, "span_id": ROOT, "name": "a log line", "timestamp": 1}, "none of the formats"),
    ],
)
def test_what_cannot_be_read_stops_with_the_cause(read, saved, said):
    with pytest.raises(FleetlensError, match=said):
        read(saved)


def test_spans_that_were_saved_as_json_strings_are_read(read):
    assert read([json.dumps(plain())]).count == 1


def test_a_header_line_does_not_hide_the_spans_after_it(read):
    assert read('{"version": 1}\n' + json.dumps(plain())).count == 1


def test_a_long_list_of_spans_is_streamed(tmp_path):
    path = tmp_path / "long.json"
    text = {"attributes": {"text": "x" * 100_000}}
    spans = (plain(ids={"trace_id": TRACE, "span_id": n + 1}, attributes=text) for n in range(300))
    path.write_text(json.dumps(list(spans)))
    tracemalloc.start()
    try:
        assert sum(p.items for _, p in read_paths([path], LimitSettings(), warn=print, progress=max)) == 300
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()
