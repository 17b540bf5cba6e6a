"""What redaction leaves in the tables and in the spool."""

import json
import re
from pathlib import Path

import polars as pl
import pytest

from fleetlens_analytics.detectors.context.windows import stated_limit
from fleetlens_collector.decoding import decode_spans
from fleetlens_collector.loader import Loader
from fleetlens_collector.otlp.parse import parse_request
from fleetlens_collector.record import Record, Signal
from fleetlens_core.model.span_export import to_otlp
from fleetlens_core.model.step import Step
from fleetlens_core.queries.spans import read_spans
from fleetlens_core.settings import Settings
from fleetlens_core.store.migrations import tables
from testkit.backend import spans_of
from testkit.traces import START, Trace, any_value, key_values
from tests.support.otlp import load, record_of
from tests.support.shared import needs_data, scenarios

SECRET = "sk-" + "Zq7" * 12
NO_CONTENT = {"store_content": False}
REFUSAL_WORDS = "tokens|context|messages resulted|too long"
SAMPLES = sorted((Path(__file__).parents[2] / "samples/frameworks").glob("*/*/"))


def everything_in(store):
    dumps = (f"SELECT formatRow('JSONEachRow', *) FROM {table.name}" for table in tables())
    return "".join(line for (line,) in store.rows(" UNION ALL ".join(dumps)))


def trace_that_says(text):
    """Return a request with the text in every place that can hold content."""
    call = {"type": "tool_call", "id": "c1", "name": "search", "arguments": {"q": text}}
    reply = json.dumps([{"role": "assistant", "parts": [call]}])
    trace = Trace(resource={"process.command_args": ["agent", text]})
    trace.llm(attributes={"gen_ai.output.messages": reply, "our.own": text, "nested": {"a": [text]}})
    trace.tool("search", {"q": text}, text, error=f"could not find {text} anywhere").root()
    trace.spans[0].events.add(name=f"said {text}", attributes=key_values({"content": text}))
    trace.spans[0].links.add(trace_id=b"t" * 16, span_id=b"s" * 8, attributes=key_values({"why": text}))
    request = trace.request()
    request.resource_spans[0].scope_spans[0].scope.attributes.extend(key_values({"note": text}))
    return request


def test_a_secret_reaches_no_table_wherever_it_is_put(open_store):
    call = {"type": "tool_call", "id": SECRET, "name": SECRET, "arguments": {}}
    named = {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [call]}]), SECRET: 1}
    named |= dict.fromkeys(["gen_ai.conversation.id", "gen_ai.response.id", "tenant.id"], SECRET)
    trace = Trace(SECRET, service=SECRET).llm(model=SECRET, attributes=named).tool(SECRET)
    trace.root(scores={SECRET: 1.0}).spans[0].trace_state = f"a={SECRET}"
    settings, store = open_store()
    load(settings, store, trace_that_says(SECRET), trace.request())
    assert "Zq7" not in everything_in(store)
    asked, ran = store.select(
        Step, "FROM steps WHERE kind IN ('llm', 'tool') AND name LIKE '%REDACTED%' ORDER BY started_at"
    )
    assert asked.content.requests[0].tool == ran.tool

    load(Settings(redaction={"secrets": False}), store, trace_that_says(SECRET))
    assert "Zq7" in everything_in(store)


def test_a_redacted_value_keeps_its_type_where_it_can(open_store):
    settings, store = open_store(redaction={"card_numbers": True})
    sent_and_stored = {
        "list": ([1, SECRET, b"\xff"], [1, "[REDACTED]", b"\xff"]),
        "map": ({"password": "hush", "n": 2.0}, {"password": "[REDACTED]", "n": 2.0}),
        "card": (4111111111111111, "[REDACTED]"),
        "cards": ([4111111111111111], "[[REDACTED]]"),
        "http.request.header.authorization": (["anything"], "[REDACTED]"),
        "db.password": (1234, "[REDACTED]"),
        "has_password": (True, True),
        "gen_ai.server.time_to_first_token": (494, 494),
    }
    trace = Trace().span("s", {key: sent for key, (sent, _) in sent_and_stored.items()})
    load(settings, store, trace.request())
    (span,) = spans_of(to_otlp(read_spans(store, trace.id, limit=1)))
    assert [pair.value for pair in span.attributes] == [any_value(v) for _, v in sent_and_stored.values()]


def test_redaction_keeps_different_sessions_and_calls_different(open_store):
    settings, store = open_store(redaction={"emails": True})
    trace = Trace()
    for user in ("ann@example.org", "bob@example.org", "ann@example.org"):
        trace.tool("mail", {"to": user}, "sent", attributes={"gen_ai.conversation.id": user})
    load(settings, store, trace.request())
    ann, bob, ann_again = store.select(Step, "FROM steps ORDER BY started_at")
    assert ann.session_id == ann_again.session_id != bob.session_id
    assert ann.content.arguments == ann_again.content.arguments != bob.content.arguments
    assert "example.org" not in everything_in(store)


def test_without_content_no_text_reaches_the_spool_or_a_table(open_store):
    settings, store = open_store(redaction=NO_CONTENT)
    loader = Loader(settings, store)
    (record,) = loader.prepare([record_of(trace_that_says("aubergine"))])
    assert record.items == 3
    assert b"aubergine" not in record.payload + record.derived
    assert b"execute_tool search" in record.derived
    loader.load("prepared", [record])
    loader.load("spooled before the mode was switched on", [record_of(trace_that_says("aubergine"))])
    assert store.scalar("SELECT count() FROM hot_spans") == 6
    assert "aubergine" not in everything_in(store)


def test_without_content_usage_dimensions_and_named_attributes_stay(open_store):
    settings, store = open_store(
        redaction={**NO_CONTENT, "keep_attributes": ["app.queue", "team.*"]}, dimensions={"plan": "our.plan"}
    )
    kept = {"app.queue": "a", "team.name": "b", "our.plan": "c", "tenant.id": "d"}
    trace = Trace().llm(12, 3, text="hello", attributes={**kept, "app.queued": "x", "answer": 42})
    load(settings, store, trace.request())
    (span,) = read_spans(store, trace.id, limit=1)
    assert {key: value for key, value in span.attributes.items() if "gen_ai" not in key} == kept
    assert span.attributes["gen_ai.usage.input_tokens"] == 12


@pytest.mark.parametrize(
    "refusal",
    [
        "This model's maximum context length is 128000 tokens. However, you sent 'aubergine 4711'.",
        "400 prompt is too long: 210000 tokens > 128000 maximum (input: aubergine 4711)",
        "aubergine 4711: input token count (150000) exceeds the maximum number of tokens allowed (128000).",
    ],
)
def test_without_content_a_context_error_still_states_the_window(open_store, refusal):
    settings, store = open_store(redaction=NO_CONTENT)
    load(settings, store, Trace().llm(error=refusal).request())
    (step,) = store.select(Step, "FROM steps")
    assert stated_limit(step.error_message) == 128000
    assert not re.search("aubergine|4711", step.error_message)


@pytest.mark.jobs("tracker")
def test_without_content_a_loop_is_still_found_and_pagination_is_not_a_loop(open_fleet):
    fleet = open_fleet(redaction=NO_CONTENT)
    looping, paging = Trace(), Trace()
    for page in range(12):
        looping.llm().tool("lookup", {"order": "A-1"}, "no such order")
        paging.llm().tool("list", {"page": page}, f"orders from {page * 10}")
    fleet.send(looping.root(), paging.root())
    fleet.finish()
    assert [finding.trace_id for finding in fleet.findings("loop")] == [looping.id]
    assert "no such order" not in everything_in(fleet.store)


@pytest.mark.parametrize(
    ("recordings", "min_phrases"),
    [
        pytest.param(SAMPLES, 10, id="samples"),
        pytest.param(scenarios(), 1000, marks=[needs_data, pytest.mark.system], id="all"),
    ],
)
def test_without_content_no_text_from_any_recorded_framework_is_stored(open_store, recordings, min_phrases):
    settings, store = open_store(redaction=NO_CONTENT)
    records, phrases = [], set()
    for scenario in recordings:
        for file in sorted(scenario.glob("[0-9]*")):
            body, is_json = file.read_bytes(), file.suffix == ".json"
            parsed = parse_request(Signal.TRACES, body, json=is_json, limits=settings.limits)
            records.append(
                Record(signal=Signal.TRACES, payload=parsed.payload, items=parsed.items, received_at=START)
            )
    # Any three words of prose in any attribute, and any order number, which is what the tools are given.
    frames = decode_spans(records)
    prose = r"[A-Za-z]{3,} [A-Za-z]{3,} [A-Za-z]{3,}|\b[A-Z]-\d{4}\b"
    for frame in (frames.attributes, frames.event_attributes):
        phrases.update(frame["value"].unique().str.extract_all(prose).explode().drop_nulls().unique())
    assert len(phrases) > min_phrases
    loader = Loader(settings, store)
    (record,) = loader.prepare(records)
    loader.load("batch", [record])
    assert store.scalar("SELECT count() FROM hot_spans") == len(frames.spans)
    names = " ".join(frames.spans["name"].unique())
    for text in (record.derived.decode(errors="replace"), everything_in(store)):
        found = pl.Series([text]).str.extract_many(list(phrases)).explode().drop_nulls().unique()
        assert [each for each in found if each not in names and not re.search(REFUSAL_WORDS, each)] == []
