"""Calls and tools that several processes or instrumentations record, and those that only look alike."""

import random

import pytest
from msgspec.structs import replace

from fleetlens_core.clock import SECOND
from fleetlens_core.model.step import Content, ErrorClass
from tests.support.built_steps import NONE, OTHER, llm, refused, root, step, text, tool
from tests.support.steps import assembled

GATEWAY = {"instrumentation": "gateway", "resource_labels": {"service": "gateway"}}
SERVER = {"instrumentation": "server", "resource_labels": {"service": "server"}}
MCP = {"instrumentation": "mcp", "dialect": "mcp"}
MCP_SERVER = {**MCP, "resource_labels": {"service": "wiki"}, "parent_remote": True}


def says(number):
    return {"content": Content(output=text(number))}


def given(number):
    return {"content": Content(arguments=text(number))}


def served(parent, start=1, *, skew=0, tokens=(100, 10), copies=2, ids=("g", "v")):
    """A gateway's request, its records of the call, and the model server's."""
    request = f"request{start}"
    gateway = {"model": "qwen", "response_id": ids[0] and f"{ids[0]}{start}", **GATEWAY}
    server = {"model": "/models/q3", "response_id": ids[1] and f"{ids[1]}{start}", **SERVER}
    return [
        step(request, "other", start + 0.1, start + 2.9, parent=parent, **GATEWAY),
        *(
            llm(f"g{start}{n}", start + 0.2, start + 2.8, tokens, parent=request, **gateway)
            for n in range(copies)
        ),
        llm(f"v{start}", start + 0.3 + skew, start + 2.7 + skew, tokens, parent=request, **server),
    ]


# The spans under the root, and the true successful calls and input tokens.
CALLS = {
    "a stream in two instrumentations": (
        [llm("a", 1, 4, NONE, **says(1)), llm("b", 2, 3, NONE, **says(1), **OTHER)],
        (1, None),
    ),
    "the same without content": ([llm("a", 1, 4, NONE), llm("b", 1.01, 3.99, NONE, **OTHER)], (1, None)),
    "the same with usage on one side": ([llm("a", 1, 4, NONE), llm("b", 1.01, 3.99, **OTHER)], (1, 100)),
    "parallel streams, each recorded twice": (
        [llm(f"{by}{n}", 1, 4, NONE, instrumentation=by, **says(n % 20)) for by in "xy" for n in range(40)],
        (40, None),
    ),
    "parallel streams with different replies": (
        [llm("a", 1, 4, NONE, **says(1)), llm("b", 1, 4, NONE, **says(2), **OTHER)],
        (2, None),
    ),
    "a short stream during a long one": ([llm("a", 1, 9, NONE), llm("b", 2, 3, NONE, **OTHER)], (2, None)),
    "a stream and its retry elsewhere": (
        [llm("a", 1, 2, NONE, **says(1)), llm("b", 2, 3, NONE, **says(1), **OTHER)],
        (2, None),
    ),
    "a stream beside one that a framework also recorded": (
        [llm("a", 1, 4, NONE), llm("b", 1, 4, NONE, parent="a", **OTHER), llm("c", 1, 4, NONE, **OTHER)],
        (2, None),
    ),
    "a client, a gateway and a server": ([llm("a", 1, 4, response_id="c"), *served("a")], (1, 100)),
    "the same with no ids": ([llm("a", 1, 4), *served("a", ids=("", ""))], (1, 100)),
    "the same with a clock ahead": ([llm("a", 1, 4), *served("a", skew=20)], (1, 100)),
    "the same with a clock behind": ([llm("a", 1, 4), *served("a", skew=-20)], (1, 100)),
    "the same for a stream": ([llm("a", 1, 4, NONE), *served("a")], (1, 100)),
    "the same with no usage at all": ([llm("a", 1, 4, NONE), *served("a", tokens=NONE)], (1, None)),
    "a gateway that counts for itself": ([llm("a", 1, 4), *served("a", tokens=(96, 11))], (1, 100)),
    "equal calls from a client with no spans": ([*served("root"), *served("root", 5, skew=-30)], (2, 200)),
    "a gateway's own guardrail": (
        [llm("a", 1, 4), *served("a"), llm("x", 1.1, 1.2, (30, 1), parent="request1", **GATEWAY)],
        (2, 130),
    ),
    "a gateway's retry": (
        [llm("a", 1, 4), *served("a"), refused("x", 1, 1.1, parent="a", **GATEWAY)],
        (1, 100),
    ),
    "equal parallel calls in two workers": (
        [
            step("p", "other", 1, 4, **GATEWAY),
            llm("a", 1, 4, parent="p", response_id="1", **GATEWAY),
            step("q", "other", 1, 4, **SERVER),
            llm("b", 1, 4, parent="q", response_id="2", **SERVER),
        ],
        (2, 200),
    ),
    "a request hedged inside a call": (
        [llm("a", 1, 4), *(llm(n, 1, 3, parent="a", response_id=n, **OTHER) for n in "bc")],
        (2, 200),
    ),
}

TOOLS = {
    **{
        f"MCP under {name}": ([tool("a", 1, 4, name), tool("b", 2, 3, "get_doc", parent="a", **MCP)], [name])
        for name in ("wiki_get_doc", "mcp__wiki__get_doc", "wiki.get_doc", "wiki-get-doc", "get_doc_mcp_wiki")
    },
    "a server whose clock is behind": (
        [
            tool("a", 1, 1.004, "wiki_find"),
            tool("b", 1.001, 1.003, parent="a", **MCP),
            tool("c", 0.996, 0.997, parent="b", **MCP_SERVER),
        ],
        ["wiki_find"],
    ),
    "a client and a server side by side": (
        [
            tool("a", 1, 2, "wiki_find"),
            tool("b", 1.001, 1.999, parent="a", **MCP),
            tool("c", 0.997, 1.9, parent="a", **MCP_SERVER),
        ],
        ["wiki_find"],
    ),
    "a client that lost its parent": ([tool("a", 1, 4, "wiki_find"), tool("b", 2, 3, **MCP)], ["wiki_find"]),
    "equal parallel calls": ([tool(n, 1, 4, **given(1), **MCP) for n in "ab"], ["find"] * 2),
    "the same, each recorded twice": (
        [*(tool(n, 1, 4) for n in "ab"), *(tool(n, 2, 3, **MCP) for n in "cd")],
        ["find"] * 2,
    ),
    "a retry inside a tool": (
        [
            tool("a", 1, 6),
            tool("b", 2, 3, parent="a", error=ErrorClass.SERVER, **MCP),
            tool("c", 4, 5, parent="a", **MCP),
        ],
        ["find"] * 2,
    ),
    "a tool that calls another": (
        [tool("a", 1, 4, "cached_find"), tool("b", 2, 3, parent="a")],
        ["cached_find", "find"],
    ),
    "a tool that calls an MCP tool": (
        [tool("a", 1, 4, "deep_find", **given(1)), tool("b", 2, 3, parent="a", **given(2), **MCP)],
        ["deep_find", "find"],
    ),
    "a tool that calls itself": (
        [tool("a", 1, 4, **given(1)), tool("b", 2, 3, parent="a", **given(2))],
        ["find"] * 2,
    ),
    "a name that only ends alike": (
        [tool("a", 1, 4, "refind"), tool("b", 2, 3, parent="a", **MCP)],
        ["refind", "find"],
    ),
    "two servers with one tool": (
        [
            tool("a", 1, 4, **MCP_SERVER),
            tool("b", 1, 4, **MCP_SERVER | {"resource_labels": {"service": "web"}}),
        ],
        ["find"] * 2,
    ),
}


def in_any_order(spans):
    view = assembled([root(), *spans])
    assert assembled(random.Random(1).sample([root(), *spans], len(spans) + 1)) == view
    return view


@pytest.mark.parametrize("case", CALLS)
def test_a_model_call_counts_once_and_separate_calls_stay_apart(case):
    spans, expected = CALLS[case]
    run = in_any_order(spans).run
    assert (run.llm_calls, run.input_tokens) == expected


@pytest.mark.parametrize("case", TOOLS)
def test_a_tool_call_counts_once_and_separate_calls_stay_apart(case):
    spans, expected = TOOLS[case]
    assert [each.tool for each in in_any_order(spans).tools] == expected


def test_a_call_without_a_model_takes_its_nearest_ancestors():
    turn = step("turn", "chain", 1, 9, model="gpt-4o", provider="openai")
    stream = step("stream", "other", 1, 9, parent="turn")
    view = assembled([root(model="far"), turn, stream, llm("a", 2, 3, parent="stream", model="")])
    assert (view.calls[0].model, view.calls[0].provider) == ("gpt-4o", "openai")
    assert view.run.cost_usd == pytest.approx(0.00035)


LOOP = llm("loop", 1, 20, (126_000, 900), finish_reason="stop", response_id="r")
ROUNDS = [llm(f"r{n}", 1 + 5 * n, 5 + 5 * n, NONE, parent="loop", name="step", model="") for n in range(3)]
IN_ROUNDS = [tool(f"t{n}", 4 + 5 * n, 5 + 5 * n, parent=f"r{n}") for n in range(2)]
IN_LOOP = [replace(each, parent_span_id="loop") for each in IN_ROUNDS]


def figures(spans):
    run = in_any_order(spans).run
    return run.known_llm_calls, run.input_tokens, run.peak_context_tokens


def test_a_loop_with_a_span_for_each_round_counts_the_rounds_and_has_no_peak():
    assert figures([LOOP, *ROUNDS, *IN_ROUNDS]) == figures([LOOP, *ROUNDS]) == (3, 126_000, None)
    view = assembled([root(), replace(LOOP, **says(7)), *ROUNDS, *IN_ROUNDS])
    assert (view.calls[-1].content.output, view.calls[-1].model) == (text(7), "gpt-4o")
    assert view.run.cost_usd == pytest.approx(0.324)


def test_usage_on_both_a_loop_and_its_rounds_counts_once():
    counted = [replace(each, input_tokens=42_000, output_tokens=290) for each in ROUNDS]
    assert figures([LOOP, *counted, *IN_ROUNDS]) == (3, 126_000, 42_000)
    assert figures([LOOP, *counted[:2], ROUNDS[2], *IN_ROUNDS]) == (3, 126_000, 42_000)


def test_a_loop_in_one_span_has_a_total_but_no_peak_and_no_number_of_calls():
    assert figures([LOOP, *IN_LOOP]) == figures([LOOP, IN_LOOP[0]]) == (None, 126_000, None)
    run = assembled([root(), LOOP, *IN_LOOP, llm("title", 21, 22)]).run
    assert (run.known_llm_calls, run.input_tokens) == (2, 126_100)
    assert run.bounds["llm_calls"] == run.bounds["peak_context_tokens"] == "at_least"


def test_a_loop_that_fails_after_its_last_round_fails_the_run():
    run = assembled([root(), replace(LOOP, error=ErrorClass.TIMEOUT), *ROUNDS, *IN_ROUNDS]).run
    assert (run.llm_calls, run.input_tokens, run.failure) == (3, 126_000, "timeout")


def test_a_call_that_ends_with_the_tools_that_it_asked_for_is_one_call():
    call = replace(LOOP, ended_at=IN_LOOP[0].ended_at + SECOND // 10)
    assert figures([call, IN_LOOP[0]]) == (1, 126_000, 126_000)
    handed_over = step("helper", "agent", 5, 20, parent="loop")
    assert figures([LOOP, IN_LOOP[0], handed_over]) == (1, 126_000, 126_000)


def test_a_span_that_sums_the_calls_beside_it_is_their_total():
    rounds = [llm(f"round{n}", 10 * n, 10 * n + 5, NONE) for n in (1, 2, 3)]
    run = assembled([root(), llm("sum", 1, 40, (18_000, 300), name="usage"), *rounds]).run
    assert (run.llm_calls, run.input_tokens, run.peak_context_tokens) == (3, 18_000, None)
