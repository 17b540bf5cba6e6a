import base64
import random

import pytest

from fleetlens_analytics.detectors.context import assess
from fleetlens_analytics.detectors.context.usage import thread_series
from fleetlens_core.model.learned import Learned
from fleetlens_core.settings import Settings
from testkit import datasets
from testkit.traces import Trace
from tests.support.conversations import TOO_LONG, calls, prompt
from tests.support.shared import needs_data

SETTINGS = Settings.model_validate({"models": {"gpt-4o": {"context_window": 100_000}}})
BARE_400 = {
    "error": " ",
    "attributes": {"error.type": "invalid_request_error", "http.response.status_code": 400},
}


def view_of(trace):
    (read,) = datasets.read([trace.request().SerializeToString()], SETTINGS)
    return datasets.view(read, read.steps, SETTINGS)


def assessed(trace):
    return assess(view_of(trace), SETTINGS, Learned())


def finding(trace, kind="context_risk"):
    return next((each for each in assessed(trace).findings if each.kind == kind), None)


@pytest.mark.parametrize("first", [1000, 15_000, 30_000, 45_000])
@pytest.mark.parametrize("with_tools", [False, True])
def test_a_run_growing_by_15_percent_a_call_is_warned_of_by_60_percent(first, with_tools):
    trace = Trace()
    for size in range(first, 62_000, 15_000):
        trace.llm(size)
        if with_tools:
            trace.tool("read", {"from": size}, "short")
    assert finding(trace).evidence["calls_left"] >= 2


@pytest.mark.parametrize(
    "sizes",
    [
        [90_000],
        [85_000, 85_100, 85_200, 85_300],
        [5000, 60_000, 60_500, 61_000],
        list(range(2000, 70_000, 2000)),
        [2000, 12_000, 22_000, 32_000],
    ],
)
def test_a_full_but_steady_run_or_one_big_document_or_a_fast_start_is_not_a_risk(sizes):
    assert not assessed(calls(*sizes)).findings


def test_a_warning_below_the_warning_share_says_how_full_the_next_prompt_will_be():
    summary = finding(calls(15_000, 30_000, 45_000)).summary
    assert "used 45% of its 100,000-token input limit; the next will use about 60%" in summary


def test_a_warning_keeps_its_id_time_and_evidence_as_the_run_goes_on():
    trace = calls(15_000, 30_000, 45_000)
    early, crossed_at = finding(trace), trace.now
    assert early.detected_at == crossed_at
    assert finding(calls(60_000, 75_000, trace=trace)) == early


def test_a_large_result_is_warned_of_before_it_is_sent():
    trace = calls(10_000, 11_000).tool("read_log", {}, "line of a log\n" * 30_000)
    found = finding(trace)
    assert (found.span_id, found.detected_at, found.evidence["calls_left"]) == (trace.last_id, trace.now, 0)
    assert found.evidence["filled_by"][0]["source"] == "tool:read_log"


def test_an_agent_that_has_truncated_a_result_is_expected_to_do_so_again():
    trace = calls(10_000).tool("read_log", {}, "x " * 40_000).llm(12_000).tool("read_log", {}, "y " * 300_000)
    assert not finding(trace)


def test_a_final_answer_needs_no_further_call():
    def run(last):
        trace = calls(15_000, 30_000, attributes={"gen_ai.response.finish_reasons": ["tool_calls"]})
        return trace.llm(45_000, attributes={"gen_ai.response.finish_reasons": [last]})

    assert finding(run("tool_calls"))
    assert not finding(run("stop"))


def test_a_timely_compaction_makes_the_warning_informational_until_the_thread_passes_that_size():
    trace = calls(30_000, 45_000, 60_000, 75_000, 10_000, 25_000, 40_000, 55_000, 70_000)
    informational = finding(trace)
    assert informational.informational
    assert assessed(trace).measures == {"compactions": 1, "context_share": 0.75}
    overdue = finding(trace.llm(85_000))
    assert (overdue.id, overdue.informational, overdue.detected_at) == (informational.id, False, trace.now)


def test_an_unknown_window_is_a_gap_and_is_not_guessed():
    found = assessed(calls(100_000, 400_000, 900_000, model="our-own"))
    assert (found.findings, found.gaps) == ([], ["unknown_window"])
    assert found.details["context"]["status"] == "unknown"
    assert "context_share" not in found.measures


def test_a_providers_error_is_exhaustion_even_on_the_first_call_of_an_unknown_model():
    trace = Trace().llm(model="our-own", error=TOO_LONG.format(8192))
    found = finding(trace, "context_exhausted")
    assert (found.subject, found.detected_at, found.evidence["stated_limit"]) == ("our-own", trace.now, 8192)
    assert assessed(trace).details["context"]["status"] == "exhausted"


def test_an_overflow_that_the_run_recovers_from_is_informational():
    trace = calls(40_000).llm(error=TOO_LONG.format(100_000))
    assert not finding(trace, "context_exhausted").informational
    assert finding(trace.llm(9000), "context_exhausted").informational


@pytest.mark.parametrize(
    ("size", "reply", "cap", "exhausted"),
    [
        (99_000, 1000, None, True),
        (97_000, 2900, 8000, True),
        (5000, 256, 256, False),
        (98_500, 50, 50, False),
    ],
)
def test_a_length_stop_is_exhaustion_only_at_the_window(size, reply, cap, exhausted):
    attributes = {"gen_ai.response.finish_reasons": ["length"], "gen_ai.request.max_tokens": cap}
    assert bool(finding(Trace().llm(size, reply, attributes=attributes), "context_exhausted")) is exhausted


def test_a_bare_400_is_exhaustion_when_the_prompt_was_forecast_not_to_fit():
    found = finding(calls(60_000, 75_000, 90_000).llm(**BARE_400), "context_exhausted")
    assert (found.evidence["sign"], found.confidence) == ("inferred", "low")


def test_any_other_bare_400_is_a_gap_until_a_span_above_explains_it():
    trace = calls(5000, 6000).llm(**BARE_400)
    assert (assessed(trace).findings, assessed(trace).gaps) == ([], ["no_error_message"])
    trace.span("clean up").root(error="prompt is too long: 210000 tokens > 200000 maximum")
    found = finding(trace, "context_exhausted")
    assert (found.evidence["stated_limit"], found.detected_at) == (200_000, trace.now)


@pytest.mark.parametrize(
    ("sizes", "message", "sign"),
    [
        ([5000], "Die Anfrage hat 104.250 Token, erlaubt sind 100.000.", "error"),
        ([5000], "max_tokens: 120000 > 100000", None),
        ([5000], "The payload has 104250 bytes, and 100000 are allowed", None),
        ([5000], "Too many tokens", None),
        ([60_000, 75_000, 90_000], "Too many tokens", "inferred"),
        ([60_000, 75_000, 90_000], "Too many tokens, please wait before trying again.", None),
    ],
)
def test_the_numbers_decide_where_the_words_do_not(sizes, message, sign):
    found = finding(calls(*sizes).llm(error=message), "context_exhausted")
    assert (found and found.evidence["sign"]) == sign


def test_the_chance_of_overflow_starts_at_half_full_and_rises_as_the_room_shrinks():
    def chance(last):
        return assessed(calls(*range(5000, last + 1, 5000))).details["context"]["overflow_chance"]

    assert chance(30_000) is None
    assert 0.2 < chance(50_000) < chance(70_000) < 0.55 < chance(90_000) < chance(100_000) < 1
    assert finding(calls(15_000, 30_000, 45_000)).evidence["overflow_chance"] > 0.5


def test_reasoning_that_is_not_sent_on_is_not_expected_in_the_next_prompt():
    assert not finding(calls(20_000, 20_500, 21_000, 55_000, 55_500, tokens_out=15_000))


def test_without_tool_spans_the_messages_name_what_filled_the_window():
    trace = Trace()
    for turns, size in enumerate((15_000, 30_000, 45_000)):
        trace.llm(size, attributes=prompt(turns))
    assert [each["source"] for each in finding(trace).evidence["filled_by"][:2]] == ["user", "first_prompt"]


@needs_data
@pytest.mark.parametrize(
    "name",
    ["overflow_wording", "overflow_wording_b", "overflow_wording_c", "ollama_truncation", "bedrock_throttle"],
)
def test_the_reported_overflows_are_found_and_throttling_is_not_one(name):
    (trace,) = datasets.read([(datasets.DATA / "reported" / f"{name}.json").read_bytes()], SETTINGS)
    found = assess(datasets.view(trace, trace.steps, SETTINGS), SETTINGS, Learned()).findings
    assert [each.kind for each in found] == ([] if name == "bedrock_throttle" else ["context_exhausted"])


def test_a_context_error_in_a_tool_does_not_count_for_the_thread():
    trace = calls(5000).tool("embed", {}, error=TOO_LONG.format(8192)).llm(5200).root()
    assert not assessed(trace).findings


def test_the_verdict_stays_small_and_leads_with_the_worst_thread():
    trace = Trace()
    for agent in range(1, 50):
        calls(1000, 2000, trace=trace, parent=f"{agent:016x}")
    verdict = assessed(calls(30_000, 45_000, 60_000, trace=trace)).details["context"]
    assert (verdict["status"], verdict["calls_left"], verdict["thread_count"]) == ("at_risk", 2, 50)
    assert [thread["tokens"] for thread in verdict["threads"]] == [60_000, 2000, 2000, 2000]


def test_a_page_gets_every_call_against_the_limit():
    view = view_of(calls(50_000, 9000).llm(error=TOO_LONG.format(100_000)))
    (series,) = thread_series(view, SETTINGS, Learned())
    assert [(point.tokens, point.limit, point.compacted) for point in series.points] == [
        (50_000, 100_000, False),
        (9000, 100_000, True),
        (None, 100_000, False),
    ]


def test_an_image_in_a_result_is_not_counted_as_text():
    encoded = base64.b64encode(random.Random(1).randbytes(450_000)).decode()
    assert finding(Trace().llm(2000).tool("screenshot", {}, {"type": "image", "data": encoded})) is None
    assert finding(Trace().llm(2000).tool("read", {}, "word " * 120_000))


@pytest.mark.parametrize(("tokens", "recovered"), [(120_000, True), (200, False)])
def test_a_refused_call_that_another_model_takes_over_is_informational(tokens, recovered):
    trace = Trace().llm(900).llm(error=TOO_LONG).llm(tokens, model="gpt-4.1", text="Done.").root()
    assert finding(trace, "context_exhausted").informational == recovered
