import json
import random
from collections import defaultdict

import pytest

from fleetlens_collector.decoding import decode_batch
from fleetlens_collector.histories import Histories
from fleetlens_collector.normalising import Normaliser, inputs
from fleetlens_collector.redaction import Redactor
from fleetlens_collector.redaction.scrubber import Scrubber
from fleetlens_collector.search_text import SearchText
from fleetlens_core.conventions import searchable
from fleetlens_core.settings import Settings
from testkit.traces import START, Trace
from tests.support.otlp import record_of

WORDS = [
    "please",
    "refund",
    "order",
    "1234",
    "the",
    "blue",
    "shoes",
    "yes",
    "thanks",
    "naïve",
    "日本",
    "ann@example.org",
]
# Some are secrets, and some only become one with the text that follows them.
TRAPS = ["sk-" + "Zq7" * 12, "password='", "password='open", 'secret: "', "ftp://ann:x", "x@y", "password="]
REDACTIONS = [{}, {"emails": True, "card_numbers": True}, {"patterns": [r'\},\{"role":"user']}]


def random_message(rng):
    text = " ".join(rng.choices(WORDS, k=rng.randrange(30)) + rng.sample(TRAPS, rng.random() < 0.1))
    call_id = f"call_{rng.randrange(4)}"
    call = {"type": "tool_call", "id": call_id, "name": rng.choice(WORDS), "arguments": {"q": text}}
    return rng.choice(
        [
            *({"role": role, "content": text} for role in ("user", "user", "assistant", "system")),
            {"role": "user", "parts": [{"type": "uri", "uri": text}]},
            {"role": "assistant", "parts": [call]},
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": call_id, "response": text}]},
            {"role": "tool", "content": {"type": "function", "name": text}},
        ]
    )


def random_calls(rng):
    """Return a request for each call of a few runs. Histories grow, branch, are edited and arrive late."""
    requests = []
    for _ in range(6):
        trace, history = Trace(), [random_message(rng) for _ in range(4)]
        separators = rng.choice([(",", ":"), (", ", ": ")])
        for _ in range(15):
            history += [random_message(rng) for _ in range(rng.randrange(4))]
            if rng.random() < 0.1:
                history[rng.randrange(len(history))] = random_message(rng)
            if rng.random() < 0.1:
                del history[-2:-1]
            sent = json.dumps(history, separators=separators, ensure_ascii=False)
            attributes = {"gen_ai.input.messages": sent[:-9] if rng.random() < 0.05 else sent}
            if rng.random() < 0.1:
                attributes["gen_ai.system_instructions"] = rng.choice(WORDS)
            if rng.random() < 0.3:
                attributes["gen_ai.tool.definitions"] = '[{"name": "read"}]'
            trace.llm(attributes=attributes)
            requests.append((len(trace.spans) + rng.uniform(0, 1.5), trace.request(trace.spans[-1:])))
    return [record_of(request) for _, request in sorted(requests, key=lambda each: each[0])]


def growing_calls(calls):
    trace, history = Trace(), []
    for at in range(calls):
        history += [{"role": role, "content": f"{at} " * 100} for role in ("assistant", "user")]
        trace.llm(attributes={"gen_ai.input.messages": json.dumps(history)})
    return [record_of(trace.request([span])) for span in trace.spans]


def rows_of(batches, settings):
    """Return the steps, the spans' values, and each trace's searched texts."""
    normaliser, redactor, search = Normaliser(settings), Redactor(settings), SearchText(settings)
    steps, values, searched = [], [], defaultdict(set)
    for batch in batches:
        frames, columns = decode_batch(batch)
        steps += normaliser.spans(frames).steps.to_pylist()
        spans, hashes = search.add_columns(redactor.spans(columns).table(), START)
        search.remember(hashes)
        for span in spans.to_pylist():
            values.append((span["span_values"], span["has_content"], span["is_cut"]))
            searched[span["trace_id"]].update(filter(None, span["search_text"].split("\n")))
    return steps, values, searched


@pytest.mark.parametrize("seed", range(6))
def test_rows_do_not_depend_on_which_calls_the_collector_saw_before(seed, monkeypatch):
    settings = Settings.model_validate({"redaction": REDACTIONS[seed % len(REDACTIONS)]})
    records = random_calls(random.Random(seed))
    warm = rows_of([records[:20], records[20:50], records[50:]], settings)

    monkeypatch.setattr(Histories, "take", lambda *_: None)
    monkeypatch.setattr(inputs.Cache, "get", lambda _cache, _key, compute, *arguments: compute(*arguments))
    assert warm == rows_of([records], settings)


def test_a_message_is_read_once_however_many_calls_repeat_it(monkeypatch):
    tallied, scanned, searched = [], [], []
    texts_in = searchable.texts_in
    monkeypatch.setattr(searchable, "texts_in", lambda *given: searched.append(given[0]) or texts_in(*given))
    add, candidates = inputs.Tally.add, Scrubber.candidates
    monkeypatch.setattr(inputs.Tally, "add", lambda *given: tallied.append(add(*given)))
    monkeypatch.setattr(
        Scrubber, "candidates", lambda *given: scanned.append(given[1].nbytes) or candidates(*given)
    )
    records = growing_calls(50)
    rows_of([records[:25], records[25:]], Settings())
    assert len(tallied) == len(searched) == 100
    assert sum(scanned) < 2 * len(records[-1].payload)


def test_the_texts_of_a_batch_that_was_not_stored_are_searched_in_the_next_call():
    search = SearchText(Settings())
    first, second = (decode_batch([each])[1].table() for each in growing_calls(2))
    search.add_columns(first, START)
    spans, _ = search.add_columns(second, START)
    assert spans["search_text"].to_pylist() == ["0 " * 100 + "\n" + "1 " * 100]


def test_the_oldest_conversations_are_forgotten():
    histories = Histories(max_bytes=10_000)
    first, second = (memoryview(json.dumps([{"content": "x" * 300}] * count).encode()) for count in (1, 2))
    for run in range(100):
        histories.keep(run, first, f"state {run}")
    assert histories.take(0, second) is None
    assert histories.take(99, second).state == "state 99"
