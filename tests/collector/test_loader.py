import json
import random

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from prometheus_client import REGISTRY

from fleetlens_collector.loader import Loader
from fleetlens_collector.record import Record, Signal
from fleetlens_core.model.score import Score
from fleetlens_core.model.span_export import to_otlp
from fleetlens_core.model.step import Step
from fleetlens_core.queries.spans import read_spans
from fleetlens_core.store.errors import RefusedError, StoreError
from testkit.traces import Trace, key_values
from tests.support.otlp import load, record_of


def counts(store):
    return [store.scalar(f"SELECT count() FROM {table}") for table in ("steps", "scores", "hot_spans")]


@pytest.mark.parametrize("store_content", [True, False])
def test_a_batch_that_is_loaded_again_after_a_failure_adds_no_rows(open_store, store_content):
    settings, store = open_store(redaction={"store_content": store_content})
    loader = Loader(settings, store)
    records = [record_of(Trace().llm().root(scores={"quality": 1.0}).request()) for _ in range(2)]
    if loader.strips_content:
        records = [each for record in records for each in loader.prepare([record])]
    before = REGISTRY.get_sample_value("fleetlens_spans_total", {"stage": "stored"})

    store.command("RENAME TABLE hot_spans TO away")
    with pytest.raises(StoreError):
        loader.load("batch", records)
    assert store.scalar("SELECT count() FROM batches") == 0
    store.command("RENAME TABLE away TO hot_spans")
    loader.load("batch", records)
    assert REGISTRY.get_sample_value("fleetlens_spans_total", {"stage": "stored"}) == before + 4

    store.clock.move_to(store.clock.now() + 10**9)
    Loader(settings, store).load("batch", records)
    assert counts(store) == [4, 2, 4]


@pytest.mark.parametrize("store_content", [True, False])
def test_a_batch_of_only_logs_is_stored_and_published(open_store, store_content):
    settings, store = open_store(redaction={"store_content": store_content})
    logs = ExportLogsServiceRequest()
    score = {"gen_ai.evaluation.name": "quality", "gen_ai.evaluation.score.value": 0.25}
    logs.resource_logs.add().scope_logs.add().log_records.add(
        event_name="gen_ai.evaluation.result", trace_id=b"t" * 16, attributes=key_values(score)
    )
    loader = Loader(settings, store)
    records = [record_of(logs, Signal.LOGS)]
    loader.load("batch", loader.prepare(records) if loader.strips_content else records)
    (stored,) = store.select(Score, "FROM scores")
    assert (stored.name, stored.value, stored.batch_id) == ("quality", 0.25, "batch")
    assert store.rows("SELECT batch_id, rows FROM batches") == [("batch", 1)]


def test_huge_names_and_values_are_cut_with_a_marker_and_usage_is_intact(open_store):
    settings, store = open_store(limits={"value_bytes": 2000})
    huge = "x" * 300_000
    trace = Trace().llm(1234, 56, attributes={"text": huge, "list": [huge], huge: 1, "fits": "y" * 2000})
    trace.spans[0].name = huge
    trace.spans[0].events.add(name=huge, attributes=key_values({"raw": huge.encode()}))
    load(settings, store, trace.request())

    (span,) = read_spans(store, trace.id, limit=5)
    assert span.name == span.events[0].name == "x" * 1024 + "…[cut from 300000 bytes]"
    assert span.attributes["text"] == "x" * 2000 + "…[cut from 300000 bytes]"
    assert span.attributes["fits"] == "y" * 2000
    assert span.attributes["gen_ai.usage.input_tokens"] == 1234
    assert to_otlp([span]).ByteSize() < 13_000
    (step,) = store.select(Step, "FROM steps")
    assert (step.input_tokens, step.output_tokens) == (1234, 56)
    assert len(step.name) < 5000


def test_a_growing_history_takes_the_room_of_a_few_copies_not_of_all(open_store):
    settings, store = open_store()
    trace, history, rng = Trace(), [], random.Random(0)
    for _ in range(60):
        history.append({"role": "user", "parts": [{"type": "text", "content": rng.randbytes(300).hex()}]})
        trace.llm(attributes={"gen_ai.input.messages": json.dumps(history)})
    load(settings, store, trace.request())
    on_disk = store.scalar(
        "SELECT sum(bytes_on_disk) FROM system.parts"
        " WHERE database = currentDatabase() AND table = 'hot_spans'"
    )
    # The request has thirty copies on average. One is stored with the spans, and one for search. Random
    # text also fills the search index, which then takes about as much again.
    assert on_disk < 4 * len(json.dumps(history)) < trace.request().ByteSize() / 7


def test_rows_spooled_by_a_newer_release_are_refused_by_name(open_store):
    record = Record(signal=Signal.TRACES, payload=b"", items=1, received_at=0, derived=b"\x02...")
    with pytest.raises(RefusedError, match="format 2, from a newer Fleetlens"):
        Loader(*open_store()).load("batch", [record])
