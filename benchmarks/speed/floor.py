"""The floor: a minimal pipeline, whose CPU cost Fleetlens is compared with.

It decodes to Arrow, picks nine attributes, inserts into the embedded engine, and merges once.
It has no network, no spool, no sync, no redaction and no analysis.
"""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetlens_collector.decoding import schema
from fleetlens_collector.spool.directory import SEGMENT_BYTES, SEGMENT_ITEMS
from fleetlens_core.clock import WallClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_PICKED = [
    f"gen_ai.{name}"
    for name in (
        *("operation.name", "provider.name", "request.model", "response.id", "agent.name"),
        *("usage.input_tokens", "usage.output_tokens", "tool.name", "conversation.id"),
    )
]
_PLAIN = ("trace_id", "span_id", "parent_span_id", "name", "start_time_unix_nano", "end_time_unix_nano")
_TABLE = f"""
    CREATE TABLE floor (
        trace_id String, span_id String, parent_span_id String, name String CODEC(ZSTD(1)),
        start_time_unix_nano UInt64 CODEC(ZSTD(1)), end_time_unix_nano UInt64 CODEC(ZSTD(1)),
        keys Array(LowCardinality(String)) CODEC(ZSTD(1)), texts Array(String) CODEC(ZSTD(1)),
        {", ".join(f"picked{n} String CODEC(ZSTD(1))" for n in range(len(_PICKED)))}
    ) ENGINE = MergeTree ORDER BY trace_id
"""


def measure(requests):
    spans = sum(request.spans for request in requests)
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Store(Settings(data_dir=Path(directory)), WallClock())) as store,
    ):
        store.command(_TABLE)
        store.insert_arrow("floor", _decode([requests[0].body]))
        store.command("TRUNCATE TABLE floor")
        store.command("SYSTEM STOP MERGES floor")
        began = time.process_time()
        for bodies in _batches(requests):
            store.insert_arrow("floor", _decode(bodies))
        store.command("SYSTEM START MERGES floor")
        store.command("OPTIMIZE TABLE floor FINAL")
        used = time.process_time() - began
        assert store.scalar("SELECT count() FROM floor") == spans
    return {"CPU µs a span": round(used / spans * 1e6, 1)}


def _batches(requests):
    """Yield batches of request bodies, as large as the spool's batches."""
    bodies, size, spans = [], 0, 0
    for request in requests:
        bodies.append(request.body)
        size, spans = size + len(request.body), spans + request.spans
        if size >= SEGMENT_BYTES or spans >= SEGMENT_ITEMS:
            yield bodies
            bodies, size, spans = [], 0, 0
    if bodies:
        yield bodies


def _decode(bodies):
    spans = schema.to_arrow(schema.TRACES, bodies)
    for name in ("resource_spans", "scope_spans", "spans"):
        spans = spans.field(name).values
    lists = spans.field("attributes")
    keys, values = lists.values.field("key"), lists.values.field("value")
    texts = pc.coalesce(values.field("string_value"), values.field("int_value").cast(pa.string()), "")
    columns = {name: spans.field(name) for name in _PLAIN}
    columns["keys"] = pa.ListArray.from_arrays(lists.offsets, keys)
    columns["texts"] = pa.ListArray.from_arrays(lists.offsets, texts)
    owners = lists.value_parent_indices().to_numpy()
    which = pc.index_in(keys, pa.array(_PICKED)).fill_null(-1).to_numpy()
    for n in range(len(_PICKED)):
        found, positions = np.flatnonzero(which == n), np.full(len(spans), -1)
        positions[owners[found]] = found
        columns[f"picked{n}"] = texts.take(pa.array(positions, mask=positions < 0)).fill_null("")
    return pa.table(columns)
