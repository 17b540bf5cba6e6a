import copy
import random

import pytest
from genai_prices import Usage, calc_price

from fleetlens_core.clock import to_datetime
from fleetlens_core.model.digest import Digest
from fleetlens_core.model.step import Content, ErrorClass, ToolRequest, ToolReturn
from testkit.traces import START
from tests.support.built_steps import NONE, OTHER, llm, refused, root, step
from tests.support.steps import assembled

# The spans under the root, and the true successful calls, failed calls and input tokens.
COUNTS = {
    "nested records": ([llm("a", 1, 4), llm("b", 2, 3, parent="a")], (1, 0, 100)),
    "an outer record that lost its counts": (
        [llm("a", 1, 4, NONE, finish_reason="stop"), llm("b", 2, 3, parent="a", **OTHER)],
        (1, 0, 100),
    ),
    "nested records that disagree about the cache": (
        [llm("a", 1, 4, (40, 10)), llm("b", 2, 3, parent="a", **OTHER)],
        (1, 0, 100),
    ),
    "a retry inside the outer record": (
        [llm("a", 1, 6), refused("b", 2, 3, parent="a", **OTHER), llm("c", 4, 5, parent="a", **OTHER)],
        (1, 1, 100),
    ),
    "nested records of a failure": ([refused("a", 1, 4), refused("b", 2, 3, parent="a")], (0, 1, None)),
    "a summary inside a call": ([llm("a", 1, 4), llm("b", 2, 3, (900, 50), parent="a")], (2, 0, 1000)),
    "an equal call of a sub-agent inside a call": (
        [llm("a", 1, 4), step("s", "agent", 2, 3, parent="a"), llm("b", 2, 3, parent="s")],
        (2, 0, 200),
    ),
    "streamed steps without usage, each inside the last": (
        [llm("a", 1, 4, NONE, response_id="1"), llm("b", 3, 6, NONE, parent="a", response_id="2")],
        (2, 0, None),
    ),
    "parents that repeat totals": (
        [
            llm("v", 1, 9, (300, 30)),
            llm("w", 1, 9, (300, 30), parent="v"),
            llm("a", 2, 3, parent="w"),
            llm("b", 4, 5, (200, 20), parent="w"),
        ],
        (2, 0, 300),
    ),
    "siblings with one response id": (
        [llm("a", 1, 4, response_id="r"), llm("b", 2, 3, NONE, response_id="r")],
        (1, 0, 100),
    ),
    "siblings with no id": ([llm("a", 1, 4), llm("b", 2, 3, **OTHER)], (1, 0, 100)),
    "equal parallel calls": ([llm("a", 1, 4), llm("b", 2, 3)], (2, 0, 200)),
    "equal parallel calls, each recorded twice": (
        [llm("a", 1, 4), llm("b", 1, 4), llm("c", 2, 3, **OTHER), llm("d", 2, 3, **OTHER)],
        (2, 0, 200),
    ),
    "a mock's one id": ([llm(f"c{n}", 2 * n, 2 * n + 1, response_id="r") for n in range(2)], (2, 0, 200)),
    "a mock's one id, each call recorded twice": (
        [llm(f"{by}{n}", n, n + 1, response_id="r", instrumentation=by) for n in range(3) for by in "xy"],
        (3, 0, 300),
    ),
    "a preparation span": ([llm("p", 1, 2, NONE, name="prepare"), llm("a", 2, 3)], (1, 0, 100)),
    "a preparation span named like the call": ([llm("p", 1, 1.001, NONE), llm("a", 2, 3)], (1, 0, 100)),
    "a lazy stream whose span ends before the client's begins": (
        [llm("a", 1, 1.001), llm("b", 1.002, 3, **OTHER), llm("c", 3.1, 3.101), llm("d", 3.2, 5, **OTHER)],
        (2, 0, 200),
    ),
    "a lazy stream that is refused": (
        [refused("a", 1, 1.001), refused("b", 1.002, 2, **OTHER)],
        (0, 1, None),
    ),
    "a fallback to another client that fails in another way": (
        [refused("a", 1, 2), refused("b", 2, 3, ErrorClass.SERVER, **OTHER)],
        (0, 2, None),
    ),
    "equal calls through two clients, a while apart": (
        [llm("a", 1, 2), llm("b", 9, 10, **OTHER)],
        (2, 0, 200),
    ),
    "a stream closed by a record of its own, beside a plain call": (
        [llm("a", 1, 2, NONE), llm("b", 3, 3, name="streamed"), llm("c", 4, 5)],
        (2, 0, 200),
    ),
    "a stream closed by a record without counts": (
        [llm("a", 1, 2, NONE), llm("b", 3, 3, NONE, name="streamed")],
        (1, 0, None),
    ),
    "a stream closed by a record, and traced by its client too": (
        [
            llm("a", 1, 2, NONE),
            llm("b", 1.5, 3, parent="a", response_id="r", **OTHER),
            llm("c", 3.1, 3.1, name="streamed", response_id="r"),
        ],
        (1, 0, 100),
    ),
    "a call without counts": ([llm("p", 1, 2, NONE), llm("a", 2, 3)], (2, 0, 100)),
}


@pytest.mark.parametrize("case", COUNTS)
def test_each_call_counts_once_in_any_order(case):
    spans, expected = COUNTS[case]
    spans = [root(), *spans]
    untouched = copy.deepcopy(spans)
    view = assembled(spans)
    assert (view.run.llm_calls, view.run.failed_llm_calls, view.run.input_tokens) == expected
    assert assembled(random.Random(case).sample(spans * 2, 2 * len(spans))) == view
    assert spans == untouched


@pytest.mark.parametrize(
    "spans",
    [
        [llm("a", 1, 1.5, NONE), llm("b", 3, 3, name="streamed")],
        [llm("a", 1, 1.5), llm("b", 2, 3, **OTHER)],
    ],
)
def test_a_stream_in_two_spans_lasts_from_the_first_to_the_last(spans):
    (call,) = assembled([root(), *spans]).calls
    assert (call.started_at, call.ended_at) == (spans[0].started_at, spans[1].ended_at)


@pytest.mark.parametrize("task", ["", ".research", ".Find v1.2 of the report.\nBe brief."])
def test_an_agent_is_not_named_after_its_task(task):
    crew = step("root", "agent", 0, 9, parent="", name=f"Sr. Analyst{task}._execute_core")
    assert assembled([crew]).run.agent == "Sr. Analyst"


LIMIT, BROKEN = {"error": ErrorClass.STEP_LIMIT}, {"error": ErrorClass.OTHER}
OUTCOMES = {
    "a retry that worked": ([root(), refused("a", 1, 2), llm("b", 3, 4)], ("ok", "")),
    "a final failed call under an OK root": (
        [root(), llm("a", 1, 2), refused("b", 3, 4)],
        ("failed", "rate_limit"),
    ),
    "a failed tool": ([root(), llm("a", 1, 2), step("t", "tool", 2, 3, **BROKEN)], ("ok", "")),
    "an interrupt": ([root(error=ErrorClass.CONTROL_FLOW), llm("a", 1, 2)], ("ok", "")),
    "a step limit under an OK root": (
        [root(), step("s", "agent", 1, 5, **LIMIT), llm("a", 1, 2, parent="s")],
        ("failed", "step_limit"),
    ),
    "a sub-agent's limit that the run got past": (
        [root(), step("s", "agent", 1, 5, **LIMIT), llm("a", 6, 7)],
        ("ok", ""),
    ),
    "a failed root": ([root(**BROKEN), llm("a", 1, 2)], ("failed", "other")),
    "no root": ([llm("a", 1, 2)], ("unknown", "")),
    "no root and a final failed call": ([refused("a", 1, 2)], ("failed", "rate_limit")),
}


@pytest.mark.parametrize("case", OUTCOMES)
def test_a_run_fails_only_if_it_did_not_recover_from_an_error(case):
    spans, expected = OUTCOMES[case]
    run = assembled(spans).run
    assert (run.outcome, run.failure) == expected


def test_a_trace_without_genai_spans_is_not_a_run_but_has_an_outcome():
    run = assembled([step("root", "other", 0, 1, parent="", trace_state="ot=th:c", **BROKEN)]).run
    assert (run.is_run, run.outcome, run.trace_state, run.gaps) == (False, "failed", "ot=th:c", [])


def test_what_is_not_known_is_none():
    run = assembled([llm("a", 1, 2, NONE, parent="")]).run
    assert run.llm_calls == 1
    assert {run.tool_calls, run.input_tokens, run.peak_context_tokens, run.cost_usd} == {None}
    assert run.measures == {}


def test_a_hosted_agents_totals_count_but_are_not_its_context():
    run = assembled([root(input_tokens=5000, output_tokens=40)]).run
    assert (run.input_tokens, run.peak_context_tokens, run.known_llm_calls) == (5000, None, None)


def test_spans_win_over_resources_and_the_root_over_children():
    child = llm("a", 1, 2, agent="helper", session_id="inner", labels={"region": "child", "tenant": "child"})
    resource = {"service": "shop", "region": "resource", "tenant": "resource", "task_id": "7"}
    top = root(agent="lead", session_id="outer", labels={"region": "root"}, resource_labels=resource)
    run = assembled([child, top]).run
    assert run.dimensions == {
        "agent": "lead",
        "model": "gpt-4o",
        "region": "root",
        "service": "shop",
        "tenant": "child",
    }
    assert (run.labels, run.session_id) == ({"task_id": "7"}, "outer")
    assert assembled([llm("a", 1, 2, resource_labels=resource)]).run.agent == "shop"


def test_calls_take_their_agent_and_scope_from_above():
    spans = [root(agent="lead"), step("s", "agent", 1, 5, name="writer.run"), llm("a", 2, 3, parent="s")]
    view = assembled([*spans, llm("b", 6, 7), llm("c", 8, 9, parent="lost")])
    assert [call.agent for call in view.calls] == ["writer", "lead", ""]
    assert view.scopes == {"a": "s", "b": "root", "c": "lost"}


def test_tools_are_recovered_from_messages_unless_they_have_spans():
    arguments, result = Digest(fingerprint=1, chars=1), Digest(fingerprint=2, chars=1)
    asks = llm(
        "a", 1, 2, content=Content(requests=(ToolRequest(call_id="x", tool="find", arguments=arguments),))
    )
    hears = llm("b", 4, 5, content=Content(returns=(ToolReturn(call_id="x", result=result),)))
    traced = step("t", "tool", 2, 3, tool="find", tool_call_id="x")
    again = step("u", "tool", 2, 3, parent="t", tool="find")
    for spans, span_id in (([asks, hears], "a"), ([asks, traced, again, hears], "t")):
        (tool,) = assembled(spans).tools
        assert (tool.span_id, tool.content) == (span_id, Content(arguments=arguments, result=result))


def test_the_settings_price_a_model_and_an_unknown_one_has_no_cost():
    own = llm("a", 1, 2, (3_000_000, 1_000_000), model="mine", cache_read_tokens=1_000_000)
    assert assembled([own, llm("b", 3, 4)]).run.cost_usd is None
    prices = {"mine": {"input_price": 1, "output_price": 4, "cache_read_price": 0}}
    assert assembled([own], models=prices).run.cost_usd == pytest.approx(6)


@pytest.mark.parametrize(
    ("model", "provider", "listed", "tokens"),
    [
        ("openai/gpt-4o", "strands-agents", ("gpt-4o", "openai"), 5000),
        ("gemini-2.5-pro", "gcp.gemini", ("gemini-2.5-pro", "google"), 200_000),
        ("gemini-2.5-pro", "gcp.gemini", ("gemini-2.5-pro", "google"), 200_001),
        (
            "us.anthropic.claude-sonnet-4-20250514-v1:0",
            "",
            ("us.anthropic.claude-sonnet-4-20250514-v1:0", "aws"),
            5000,
        ),
    ],
)
def test_costs_agree_with_the_price_library(model, provider, listed, tokens):
    usage = Usage(input_tokens=tokens, cache_read_tokens=1000, output_tokens=70)
    price = calc_price(usage, listed[0], provider_id=listed[1], genai_request_timestamp=to_datetime(START))
    call = llm("a", 1, 2, (tokens, 70), model=model, provider=provider, cache_read_tokens=1000)
    assert assembled([call]).run.cost_usd == pytest.approx(float(price.total_price))


def test_a_very_deep_trace_is_assembled():
    chain = [llm(f"s{n}", n, 99_999, (n + 1, 1), parent=f"s{n - 1}") for n in range(10_000)]
    assert assembled(chain).run.llm_calls == 10_000
