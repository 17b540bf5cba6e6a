"""Reading the content of a stored span."""

import json
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetlens_core.conventions import genai, vercel
from fleetlens_core.conventions.convention import CONTENT_FACTS
from fleetlens_core.conventions.registry import fact_attributes
from fleetlens_core.conventions.transcript import transcript
from fleetlens_core.model.span import StoredSpan
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.queries.spans import select_spans
from fleetlens_core.settings import Settings
from tests.support import shared
from tests.support.truth import requests

SAMPLES = sorted((Path(__file__).parents[2] / "samples/frameworks").glob("*/*/"))


def transcript_of(attributes, kind=StepKind.LLM, /, **values):
    span = StoredSpan(
        trace_id="",
        span_id="",
        span_keys=tuple(attributes),
        span_types=(0,) * len(attributes),
        span_values=tuple(attributes.values()),
    )
    return transcript(span, kind, Settings(**values))


def test_history_before_the_last_turn_is_set_apart_and_limited():
    turns = [{"role": role, "content": f"{role} {n}"} for n in range(200) for role in ("assistant", "user")]
    shown = transcript_of(
        {"my.prompt": json.dumps(turns), "output.value": "Done."}, attributes={"input": "my.prompt"}
    )
    assert [each.text for each in shown.new + shown.reply] == ["assistant 199", "user 199", "Done."]
    assert (shown.left_out, len(shown.earlier)) == (198, 200)


def test_truncated_input_is_shown_as_it_was_sent():
    cut = '[{"role": "user", "content": "Where is my or'
    assert transcript_of({"gen_ai.input.messages": cut}).arguments == cut


def test_a_span_that_declares_a_tool_call_is_read_as_one_after_its_step_has_expired():
    asked = json.dumps([{"role": "user", "content": "Hello"}])
    shown = transcript_of(
        {"openinference.span.kind": "TOOL", "input.value": asked, "output.value": "Sent."}, None
    )
    assert (shown.new, shown.result) == ([], "Sent.")


@pytest.mark.jobs
@pytest.mark.parametrize(
    "scenarios",
    [
        pytest.param(SAMPLES, id="samples"),
        pytest.param(shared.scenarios(), marks=[shared.needs_data, pytest.mark.system], id="all"),
    ],
)
def test_every_framework_shows_what_the_collector_digested(fleet, scenarios):
    chosen = [each for each in scenarios if each.name in ("healthy", "overflow", "interrupt")]
    fleet.simulation.load([fleet.record(path.read_bytes()) for each in chosen for path in requests(each)])
    steps = {step.span_id: step for step in fleet.store.select(Step, "FROM steps WHERE kind != 'log'")}
    checked = defaultdict(int)
    for span in select_spans(fleet.store, "1", {}):
        step = steps[span.span_id]
        shown, content, who = (
            transcript(span, step.kind, fleet.settings),
            step.content,
            (step.dialect, span.name),
        )
        if content and step.kind is StepKind.LLM:
            tools = [request.tool for message in shown.reply for request in message.requests]
            assert all(request.tool in tools for request in content.requests), who
            assert len(shown.earlier + shown.new) >= len(content.messages), who
            results = [each for message in shown.earlier + shown.new for each in message.returns]
            assert len(results) >= len(content.returns), who
            assert not content.output or tools or any(message.text for message in shown.reply), who
        elif content and step.kind is StepKind.TOOL:
            assert not content.arguments or shown.arguments is not None, who
            assert not content.result or shown.result is not None, who
        checked[step.dialect] += bool(content and shown)
    assert all(checked[name] >= 3 for name in ("genai", "openinference", "vercel", "langfuse")), checked


FIELDS = st.sampled_from(
    ["role", "type", "content", "parts", "messages", "tool_calls", "function", "kwargs", "id"]
)
ANY_JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "user", "tool", "assistant", "tool_call", "[{", "text"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=4),
    max_leaves=8,
)
CONTENT_KEYS = st.sampled_from(
    [
        *(fact_attributes((genai.CONVENTION, vercel.CONVENTION), fact)[0] for fact in CONTENT_FACTS),
        "gen_ai.prompt.0.content",
        "gen_ai.prompt.0.1",
    ]
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.dictionaries(CONTENT_KEYS, ANY_JSON.map(json.dumps), max_size=4), st.sampled_from([None, *StepKind])
)
def test_content_in_any_shape_gives_messages_that_can_be_shown(attributes, kind):
    shown = transcript_of(attributes, kind)
    for message in (*shown.earlier, *shown.new, *shown.reply):
        texts = [message.text, *(each.tool for each in (*message.requests, *message.returns))]
        assert all(isinstance(text, str) for text in texts)
