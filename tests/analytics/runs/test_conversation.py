import json
from collections import Counter
from pathlib import Path

import pytest

from fleetlens_analytics.runs import conversation as conversation_module
from fleetlens_analytics.runs.conversation import Role, read_conversation
from testkit.traces import Trace
from tests.support.conversations import prompt
from tests.support.truth import requests, truth

pytestmark = pytest.mark.jobs("tracker")
SAMPLES = sorted(path.parent for path in Path(__file__).parents[2].glob("samples/frameworks/*/*/truth.json"))


def said(fleet, trace):
    fleet.send(trace)
    return [turn[:2] for turn in read_conversation(fleet.store, fleet.run(trace), fleet.settings).turns]


def history(*texts):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"gen_ai.input.messages": json.dumps(messages)}


def test_a_repeated_history_is_given_once_but_a_real_repeat_is_kept(fleet):
    trace = Trace().llm(text="Sure?", attributes=history("Yes"))
    trace.llm(text="Sure?", attributes=history("Yes", "Sure?", "Yes")).root()
    assert said(fleet, trace) == [("user", "Yes"), ("assistant", "Sure?")] * 2


def test_tool_spans_and_errors_take_their_place_without_any_input_messages(fleet):
    trace = (
        Trace().tool("search", "hats", "none").tool("search", "hats", error="timed out").llm(text="Sorry.")
    )
    assert said(fleet, trace.root(history("Find hats"))) == [
        ("user", "Find hats"),
        ("tool_call", "hats"),
        ("tool_result", "none"),
        ("tool_call", "hats"),
        ("error", "timed out"),
        ("assistant", "Sorry."),
    ]


def test_a_very_large_run_is_read_at_both_ends(fleet, monkeypatch):
    monkeypatch.setattr(conversation_module, "_MAX_SPANS", 8)
    trace = Trace().llm(text="Starting.", attributes=prompt(0))
    for number in range(20):
        trace.llm(text=f"Step {number}")
    fleet.send(trace.root())
    conversation = read_conversation(fleet.store, fleet.run(trace), fleet.settings)
    assert (conversation.turns[1].text, conversation.turns[-1].text) == ("Where is my order?", "Step 19")
    assert conversation.spans_left_out == 14


def test_each_recorded_framework_gives_each_tool_call_and_result_once(fleet):
    fleet.send(*(path.read_bytes() for scenario in SAMPLES for path in requests(scenario)))
    for true in map(truth, SAMPLES):
        if len(true["trace_ids"]) == 1:
            turns = read_conversation(fleet.store, fleet.run(true["trace_ids"][0]), fleet.settings).turns
            roles = Counter(turn.role for turn in turns)
            assert roles[Role.TOOL_CALL] == roles[Role.TOOL_RESULT] == true["tool_calls"], true["case"]
            assert roles[Role.USER] == 1, true["case"]
            assert turns[-1].role is (Role.ASSISTANT if true["scenario"] == "healthy" else Role.ERROR)
