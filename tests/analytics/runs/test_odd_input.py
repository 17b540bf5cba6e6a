import json

import pytest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

from fleetlens_core.clock import DAY, SECOND
from testkit.traces import START, Trace

pytestmark = pytest.mark.jobs("tracker")

CACHED, TOTAL = "gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.total_tokens"


def test_the_cache_is_counted_once_and_priced_as_cached(open_fleet):
    fleet = open_fleet(models={"gpt-4o": {"input_price": 10, "cache_read_price": 1, "output_price": 0}})
    included = Trace().llm(130_000, 20, attributes={CACHED: 128_000}).root()
    apart = Trace().llm(40, 20, attributes={CACHED: 9000}).root()
    apart_by_total = Trace().llm(900, 20, attributes={CACHED: 100, TOTAL: 1020}).root()
    included_by_total = Trace().llm(900, 20, attributes={CACHED: 100, TOTAL: 920}).root()
    traces = included, apart, apart_by_total, included_by_total
    fleet.send(*traces)
    assert [fleet.run(trace).input_tokens for trace in traces] == [130_000, 9040, 1000, 900]
    assert fleet.run(included).cost_usd == pytest.approx((2000 * 10 + 128_000) / 1e6)


def test_counts_are_read_in_any_form_and_nonsense_is_unknown(fleet):
    span = {"traceId": "ab" * 16, "spanId": "cd" * 8, "name": "chat"}
    span["attributes"] = [{"key": "gen_ai.usage.input_tokens", "value": {"intValue": "25"}}]
    in_json = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).encode()
    forms = Trace().llm("25").llm(25.0).llm(" 25 ").root()
    nonsense = Trace()
    for count in (-1, float("nan"), float("inf"), 10**15, "many", True, [1], AnyValue()):
        nonsense.llm(count, 3)
    fleet.send(in_json, forms, nonsense.root())
    assert (fleet.run("ab" * 16).input_tokens, fleet.run(forms).input_tokens) == (25, 75)
    run = fleet.run(nonsense)
    assert (run.llm_calls, run.output_tokens) == (8, 24)
    assert (run.input_tokens, run.peak_context_tokens) == (None, None)


def test_odd_structure_and_times_leave_one_whole_run(fleet):
    early_root = Trace().llm().root().llm()
    two_tops = Trace().llm(parent="").llm(parent="")
    times = Trace().llm(seconds=-5).llm().llm().root()
    times.spans[1].start_time_unix_nano = times.spans[1].end_time_unix_nano = 0
    times.spans[2].end_time_unix_nano = START + 40 * 365 * DAY
    times.spans[3].start_time_unix_nano = 2**64 - 1
    fleet.send(early_root, two_tops, times)
    fleet.advance(60)
    runs = [fleet.run(trace) for trace in (early_root, two_tops, times)]
    assert [(run.llm_calls, run.state) for run in runs] == [(2, "complete"), (2, "complete"), (3, "complete")]
    assert runs[0].ended_at == START + 2 * SECOND
    assert START <= runs[2].started_at <= runs[2].ended_at <= START + 2 * SECOND
    assert fleet.store.scalar("SELECT countIf(ended_at < started_at) FROM steps") == 0


def test_huge_names_are_cut_and_markup_stays_text(fleet):
    markup = "x'); DROP TABLE steps; -- <script>\"\\{a:String}"
    trace = Trace(agent=markup).llm(70, 3).root()
    trace.spans[0].events.add(name="e" * 2_000_000)
    trace.spans[0].name = trace.spans[1].name = "é" * 1_000_000
    fleet.send(trace)
    run = fleet.run(trace)
    assert (run.agent, run.input_tokens) == (markup, 70)
    assert run.name == "é" * 256 + "...[cut]"
