import pytest

from fleetlens_analytics.runs.threads import threads
from fleetlens_core.clock import SECOND
from fleetlens_core.settings import Settings
from testkit import datasets
from testkit.traces import START, Trace
from tests.support.conversations import calls, prompt
from tests.support.shared import needs_data

SETTINGS = Settings()
FIRST, SECOND_AGENT = "aa" * 8, "bb" * 8


def threads_of(trace):
    (read,) = datasets.read([trace.request().SerializeToString()], SETTINGS)
    return threads(datasets.view(read, read.steps, SETTINGS))


def sizes(found):
    return [[call.input_tokens for call in thread.calls] for thread in found]


@pytest.mark.parametrize("parents_arrived", [True, False])
def test_interleaved_sub_agents_have_their_own_threads_without_content(parents_arrived):
    trace = calls(3000)
    for first, second in [(10_000, 8000), (20_000, 9000), (30_000, 10_000)]:
        trace.llm(first, parent=FIRST).llm(second, parent=SECOND_AGENT)
    trace.llm(5000)
    if parents_arrived:
        for span_id in (FIRST, SECOND_AGENT):
            trace.span("invoke_agent", {"gen_ai.operation.name": "invoke_agent"}, span_id=span_id)
        trace.root()
    found = threads_of(trace)
    assert sizes(found) == [[3000, 5000], [10_000, 20_000, 30_000], [8000, 9000, 10_000]]
    assert not any(thread.compactions for thread in found)


def test_conversations_under_one_span_are_told_apart_by_their_messages():
    trace = Trace()
    for turn in range(3):
        trace.llm(30_000 + turn * 1000, attributes=prompt(turn, system="Plan."))
        trace.llm(4000 + turn * 20_000, attributes=prompt(turn, system="Search.", task="Find it."))
    assert sizes(threads_of(trace)) == [[30_000, 31_000, 32_000], [4000, 24_000, 44_000]]


def test_messages_join_calls_whose_parents_are_all_missing():
    trace = Trace()
    for turn in range(3):
        trace.llm(1000 * (turn + 1), attributes=prompt(turn), parent=f"{turn + 1:016x}")
    assert sizes(threads_of(trace)) == [[1000, 2000, 3000]]


def test_parallel_calls_are_not_one_conversation():
    trace = calls(10_000, 50_000, 90_000, start=START, seconds=5)
    assert len(threads_of(trace)) == 3


def test_a_guardrail_between_turns_is_not_a_compaction():
    found = threads_of(calls(50_000, 300, 55_000, 320, 60_000).root())
    assert sizes(found) == [[50_000, 55_000, 60_000], [300, 320]]
    assert not found[0].compactions


def test_a_thread_continues_after_a_compaction_and_past_its_old_size():
    (thread,) = threads_of(calls(60_000, 100_000, 15_000, 60_000, 105_000, 16_000, 20_000).root())
    assert [call.input_tokens for call in thread.compactions] == [15_000, 16_000]


def test_a_compacted_flag_that_stays_set_counts_once():
    trace = calls(
        9000, 10_000, 11_000, trace=calls(10_000), attributes={"gen_ai.conversation.compacted": True}
    )
    assert len(threads_of(trace)[0].compactions) == 1


def test_a_tool_belongs_to_the_last_call_of_its_own_agent():
    trace = calls(1000).llm(5000, parent=FIRST).tool("search", {}, "found", start=START + 3 * SECOND)
    own, other = threads_of(trace)
    assert [tool.tool for tool in own.tools[own.calls[0].span_id]] == ["search"]
    assert not other.tools


@needs_data
def test_the_frameworks_threads_are_those_of_the_agents_that_made_the_calls():
    checked = 0
    for scenario in datasets.scenarios(SETTINGS):
        if scenario.name not in ("subagents", "compaction", "reflexion_stuck", "reflexion_converging"):
            continue
        by_agent = {}
        for call in scenario.truth["llm_log"]:
            by_agent.setdefault(call["agent"], []).append(call["input_tokens"])
        found = [s for t in scenario.traces for s in sizes(threads(datasets.view(t, t.steps, SETTINGS)))]
        if scenario.case == "pydantic_ai" and "reflexion" in scenario.name:
            assert found[0] in by_agent.values()  # its critic starts afresh each round
        else:
            assert sorted(found) == sorted(by_agent.values()), (scenario.case, scenario.name)
        checked += 1
    assert checked
