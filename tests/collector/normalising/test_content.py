import json

import msgspec
import pytest

from fleetlens_collector.decoding.logs import LogEvent
from fleetlens_collector.normalising import Normaliser
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.score import Source
from fleetlens_core.settings import Settings
from testkit.traces import START, Trace
from tests.support.steps import as_steps, assembled, step_of, steps_of, with_event

SYSTEM, TASK, RESULT, TEXT = "Be brief.", "Where is order 7?", "It has shipped", "Let me check the next."
FIRST, NEXT = {"order": 7}, {"order": 8}


def openai_call(call_id, arguments):
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": "find", "arguments": json.dumps(arguments)},
    }


def genai(role, *parts):
    return {"role": role, "parts": list(parts)}


# One exchange in each shape: the request, then the response.
SHAPES = {
    "genai": (
        [
            genai("system", {"type": "text", "content": SYSTEM}),
            genai("user", {"type": "text", "content": TASK}),
            genai("assistant", {"type": "tool_call", "id": "a", "name": "find", "arguments": FIRST}),
            genai("tool", {"type": "tool_call_response", "id": "a", "response": RESULT}),
        ],
        [
            genai(
                "assistant",
                {"type": "reasoning", "content": "Hmm."},
                {"type": "text", "content": TEXT},
                {"type": "tool_call", "id": "b", "name": "find", "arguments": NEXT},
            )
        ],
    ),
    "chat completions": (
        {
            "messages": [
                {"role": "developer", "content": SYSTEM},
                {"role": "user", "content": TASK},
                {"role": "assistant", "content": None, "tool_calls": [openai_call("a", FIRST)]},
                {"role": "tool", "tool_call_id": "a", "content": RESULT},
            ]
        },
        {
            "choices": [
                {"message": {"role": "assistant", "content": TEXT, "tool_calls": [openai_call("b", NEXT)]}}
            ]
        },
    ),
    "responses": (
        {
            "instructions": SYSTEM,
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": TASK}]},
                {
                    "type": "function_call",
                    "id": "fc",
                    "call_id": "a",
                    "name": "find",
                    "arguments": '{"order":7}',
                },
                {"type": "function_call_output", "call_id": "a", "output": RESULT},
            ],
        },
        {
            "tools": [],
            "output": [
                {"type": "reasoning", "summary": []},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": TEXT}]},
                {
                    "type": "function_call",
                    "id": "fc",
                    "call_id": "b",
                    "name": "find",
                    "arguments": '{"order":8}',
                },
            ],
        },
    ),
    "anthropic": (
        {
            "system": [{"type": "text", "text": SYSTEM}],
            "messages": [
                {"role": "user", "content": TASK},
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "a", "name": "find", "input": FIRST}],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": RESULT}]},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "text", "text": TEXT},
                {"type": "tool_use", "id": "b", "name": "find", "input": NEXT},
            ],
        },
    ),
    "bedrock": (
        {
            "system": [{"text": SYSTEM}],
            "messages": [
                {"role": "user", "content": [{"text": TASK}]},
                {
                    "role": "assistant",
                    "content": [{"toolUse": {"toolUseId": "a", "name": "find", "input": FIRST}}],
                },
                {
                    "role": "user",
                    "content": [{"toolResult": {"toolUseId": "a", "content": [{"text": RESULT}]}}],
                },
            ],
        },
        {
            "output": {
                "message": {
                    "role": "assistant",
                    "content": [
                        {"text": TEXT},
                        {"toolUse": {"toolUseId": "b", "name": "find", "input": NEXT}},
                    ],
                }
            }
        },
    ),
    "gemini": (
        {
            "config": {"system_instruction": SYSTEM},
            "contents": [
                genai("user", {"text": TASK}),
                genai("model", {"function_call": {"id": "a", "name": "find", "args": FIRST}}),
                genai("user", {"function_response": {"id": "a", "name": "find", "response": RESULT}}),
            ],
        },
        {
            "candidates": [
                {
                    "content": genai(
                        "model", {"text": TEXT}, {"functionCall": {"id": "b", "name": "find", "args": NEXT}}
                    )
                }
            ]
        },
    ),
}
INDEXED = {
    "llm.request.type": "chat",
    "gen_ai.prompt.0.role": "system",
    "gen_ai.prompt.0.content": SYSTEM,
    "gen_ai.prompt.10.role": "tool",
    "gen_ai.prompt.10.tool_call_id": "a",
    "gen_ai.prompt.10.content": RESULT,
    "gen_ai.prompt.1.role": "user",
    "gen_ai.prompt.1.content": TASK,
    "gen_ai.prompt.2.role": "assistant",
    "gen_ai.prompt.2.tool_calls.0.id": "a",
    "gen_ai.prompt.2.tool_calls.0.name": "find",
    "gen_ai.prompt.2.tool_calls.0.arguments": json.dumps(FIRST),
    "gen_ai.prompt.version": "3",
    "gen_ai.completion.0.content": TEXT,
    "gen_ai.completion.0.tool_calls.0.id": "b",
    "gen_ai.completion.0.tool_calls.0.name": "find",
    "gen_ai.completion.0.tool_calls.0.arguments": json.dumps(NEXT),
}
VERCEL = {
    "ai.operationId": "ai.streamText.doStream",
    "ai.prompt.messages": json.dumps(
        [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": [{"type": "text", "text": TASK}]},
            {"role": "assistant", "content": [{"type": "tool-call", "toolCallId": "a", "toolName": "find"}]},
            {
                "role": "tool",
                "content": [
                    {"type": "tool-result", "toolCallId": "a", "output": {"type": "text", "value": RESULT}}
                ],
            },
        ]
    ),
    "ai.response.text": TEXT,
    "ai.response.toolCalls": json.dumps([{"toolCallId": "b", "toolName": "find", "input": json.dumps(NEXT)}]),
}
EVENTS = [
    ("gen_ai.system.message", {"content": SYSTEM}),
    ("gen_ai.user.message", {"content": TASK}),
    ("gen_ai.assistant.message", {"tool_calls": [openai_call("a", FIRST)]}),
    ("gen_ai.tool.message", {"id": "a", "content": RESULT}),
    ("gen_ai.choice", {"index": 0, "message": {"content": TEXT, "tool_calls": [openai_call("b", NEXT)]}}),
]


@pytest.fixture(scope="module")
def assert_exchange():
    """The digests must be those that plain spans with the same texts get."""
    trace = Trace().llm(text=SYSTEM).llm(text=TASK).llm(text=TEXT).tool("find", NEXT, RESULT)
    system, task, text, tool = (step.content for step in steps_of(trace))
    # Announcing a step gives up only if no tool call follows, and in the exchange one does.
    assert text.output.marks == (Mark.GIVES_UP,)
    reply = msgspec.structs.replace(text.output, marks=())

    def check(content):
        assert content.system == system.output.fingerprint
        assert content.task.fingerprint == task.output.fingerprint
        assert (content.output, content.prompt) == (reply, None)
        assert [(r.call_id, r.tool, r.arguments.fingerprint) for r in content.requests] == [
            ("b", "find", tool.arguments.fingerprint)
        ]
        assert [(r.call_id, r.result.fingerprint) for r in content.returns] == [
            ("a", tool.result.fingerprint)
        ]
        assert len(set(content.messages)) == 4
        assert content.filled["user"] == len(TASK)

    return check


@pytest.mark.parametrize("shape", SHAPES)
def test_every_providers_messages_are_read_the_same(shape, assert_exchange):
    sent, received = map(json.dumps, SHAPES[shape])
    content = step_of(
        {"openinference.span.kind": "LLM", "input.value": sent, "output.value": received}
    ).content
    assert_exchange(content)
    assert content.filled["tool:find"] >= len(RESULT)


@pytest.mark.parametrize("attributes", [INDEXED, VERCEL])
def test_indexed_and_split_attributes_are_read_the_same(attributes, assert_exchange):
    assert_exchange(step_of(attributes).content)


def test_span_events_are_read_the_same(assert_exchange):
    trace = Trace().llm()
    for name, body in EVENTS:
        with_event(trace, name, {"gen_ai.event.content": json.dumps(body)})
    sent, received = SHAPES["genai"]
    details = {"gen_ai.input.messages": sent, "gen_ai.output.messages": received}
    with_event(trace.llm(), "gen_ai.client.inference.operation.details", details)
    for step in steps_of(trace):
        assert_exchange(step.content)


@pytest.mark.parametrize("split", [1, 3, 5])
def test_log_events_are_read_the_same_however_they_are_batched_and_resent(split, assert_exchange):
    trace = Trace().llm()
    logged = [
        LogEvent(
            name=name,
            trace_id=trace.id,
            span_id=trace.last_id,
            time=START + at,
            body=json.dumps(body),
            attributes={},
            received_at=START,
            source=Source.AGENT,
        )
        for at, (name, body) in enumerate(EVENTS)
    ]
    normaliser = Normaliser(Settings())
    batches = logged[split:], logged[:split], logged[:split]
    logs = [step for batch in batches for step in as_steps(normaliser.logs(batch).steps)]
    view = assembled([*logs, *steps_of(trace)])
    assert view.run.spans == 1
    assert_exchange(view.calls[0].content)


def test_envelopes_are_removed_from_arguments_and_results():
    message = {"type": "tool", "content": RESULT, "tool_call_id": "x", "id": "y"}
    wrapped = [
        (NEXT, RESULT),
        ({"args": [], "kwargs": NEXT}, json.dumps(RESULT)),
        (
            {"input_str": "", "inputs": NEXT, "metadata": {"step": 4}, "kwargs": {}},
            {"type": "tool", "data": message},
        ),
        (
            {"type": "tool_call", "id": "x", "args": NEXT},
            {"output": {"lc": 1, "kwargs": message}, "kwargs": {}},
        ),
        (NEXT, {"content": [{"type": "text", "text": RESULT}], "isError": False}),
        (
            [genai("tool", {"type": "tool_call", "id": "x", "name": "find", "arguments": NEXT})],
            [genai("tool", {"type": "tool_call_response", "id": "x", "response": [{"text": RESULT}]})],
        ),
    ]
    trace = Trace()
    for arguments, result in wrapped:
        trace.tool("find", arguments, result)
    assert (
        len({(s.content.arguments.fingerprint, s.content.result.fingerprint) for s in steps_of(trace)}) == 1
    )


def test_a_result_that_only_resembles_an_envelope_keeps_all_its_fields():
    trace = Trace().tool("a", {}, {"content": "x", "page": 1}).tool("a", {}, {"content": "x", "page": 2})
    trace.tool("a", {}, {"type": "function", "data": "x", "line": 1})
    trace.tool("a", {}, {"type": "function", "data": "x", "line": 2})
    assert len({step.content.result.fingerprint for step in steps_of(trace)}) == 4


def test_a_placeholder_for_withheld_content_gets_no_digest():
    trace = Trace().tool("a", "__REDACTED__", "__REDACTED__").tool("a").llm(text="[REDACTED]")
    assert [step.content for step in steps_of(trace)] == [None, None, None]


def test_a_growing_history_keeps_its_prefix():
    sent, _ = SHAPES["genai"]
    trace = Trace().llm(attributes={"gen_ai.input.messages": json.dumps(sent[:2])})
    short, long = steps_of(trace.llm(attributes={"gen_ai.input.messages": json.dumps(sent, indent=1)}))
    assert long.content.messages[:2] == short.content.messages
    assert short.content.prompt == short.content.task


def test_structured_output_that_does_not_parse_is_malformed():
    wants_json = {"gen_ai.output.type": "json"}
    trace = Trace().llm(text='{"a": 1}', attributes=wants_json).llm(text='{"a": ', attributes=wants_json)
    assert [step.malformed for step in steps_of(trace.llm(text='{"a": '))] == [False, True, None]
