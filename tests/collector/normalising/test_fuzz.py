import json
import random

from fleetlens_collector.decoding.logs import LogEvent
from fleetlens_collector.normalising import Normaliser
from fleetlens_collector.normalising.normaliser import UNREADABLE
from fleetlens_core.conventions.convention import JsonField
from fleetlens_core.conventions.events import CONTENT_EVENTS
from fleetlens_core.conventions.registry import CONVENTIONS, message_prefixes
from fleetlens_core.model.score import Source
from fleetlens_core.settings import Settings
from testkit.traces import START, Trace
from tests.support.steps import as_steps, assembled, steps_of, with_event

WORDS = """role content parts contents text type message messages kwargs data lc tool_calls function name id
    arguments args input inputs input_str output outputs choices generations candidates response result system
    user assistant tool tool_call tool_result tool_call_id toolUse toolResult function_call llm_output usage
    final_answer config value json 0 1 2 99999999999 ² gen_ai.event.content""".split()  # noqa: SIM905
SOURCES = [
    source for convention in CONVENTIONS for sources in convention.facts.values() for source in sources
]
KEYS = sorted({source.key if isinstance(source, JsonField) else source for source in SOURCES})
TEXT_KEYS = ["input.value", "output.value", "ai.response.toolCalls", "gen_ai.system_instructions"]
PREFIXES = message_prefixes(CONVENTIONS)
EVENTS = [*sorted(CONTENT_EVENTS), "exception", "gen_ai.evaluation.result"]


def value(rng, depth=0):
    roll = rng.random() if depth < 4 else 1
    if roll < 0.4:
        return {rng.choice(WORDS): value(rng, depth + 1) for _ in range(rng.randrange(4))}
    if roll < 0.55:
        return [value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return rng.choice([*rng.sample(WORDS, 8), "", None, True, -1, 2**70, 1e308, "[{", '"', '{"a":1}', "é\0"])


def text(rng):
    whole = json.dumps(value(rng))
    return rng.choice([whole] * 6 + [whole[: len(whole) // 2], rng.choice(WORDS), str(rng.randrange(50))])


def random_trace(rng, spans):
    trace = Trace(rng=rng)
    for _ in range(spans):
        attributes = {key: text(rng) for key in rng.sample(KEYS, 6) + rng.sample(TEXT_KEYS, 2)}
        attributes["gen_ai.operation.name"] = rng.choice(["chat", "chat", "execute_tool", "invoke_agent"])
        for _ in range(rng.choice([0, 0, 6])):
            path = ".".join(rng.sample(WORDS, rng.randint(1, 3)))
            attributes[f"{rng.choice(PREFIXES)}{rng.randrange(3)}.{path}"] = text(rng)
        parent = rng.choice(trace.spans).span_id.hex() if trace.spans else ""
        trace.span(
            "s", attributes, parent=parent, start=START + rng.randrange(3), error=rng.choice([None, "x"])
        )
        for _ in range(rng.choice([0, 0, 3])):
            with_event(trace, rng.choice(EVENTS), {rng.choice(WORDS): text(rng) for _ in range(3)})
    return trace


def unreadable():
    return next(iter(UNREADABLE.collect())).samples[0].value


def test_no_content_makes_a_parser_raise_or_the_order_of_spans_matter():
    rng = random.Random(4)
    before = unreadable()
    steps = steps_of(random_trace(rng, 600))
    assert (len(steps), unreadable()) == (600, before)
    assert sum(step.content is not None for step in steps) > 200
    shuffled = rng.sample(steps * 2, len(steps) * 2)
    assert assembled(shuffled) == assembled(steps)


def test_no_log_body_makes_a_parser_raise():
    rng = random.Random(5)
    before = unreadable()
    events = [
        LogEvent(
            name=rng.choice(EVENTS),
            trace_id="1" * 32,
            span_id=f"{rng.randrange(1000):016x}",
            time=rng.choice([0, START, 2**64 - 1]),
            body=text(rng),
            attributes={"gen_ai.input.messages": text(rng), "gen_ai.output.messages": text(rng)},
            received_at=START,
            source=Source.AGENT,
        )
        for _ in range(1500)
    ]
    assert len(as_steps(Normaliser(Settings()).logs(events).steps)) > 300
    assert unreadable() == before


def test_unreadable_content_does_not_affect_token_counts_or_other_spans():
    trace = Trace()
    for odd in ("[" * 100_000, '[{"a":' * 5000 + "1" + "}]" * 5000, '[{"content": 1e999}]', '["\\ud800"]'):
        trace.llm(10, 1, attributes={"gen_ai.input.messages": odd, "gen_ai.output.messages": odd})
    steps = steps_of(trace.llm(10, 1, text="Fine."))
    assert [step.input_tokens for step in steps] == [10] * 5
    assert steps[-1].content.output is not None
