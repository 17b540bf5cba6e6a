"""Seeded fuzzing of Fleetlens's own parsers. Set FLEETLENS_FUZZ_CASES for a longer run."""

import io
import json
import math
import os
import random

import pytest

from fleetlens.replay.files.formats import UnknownFormatError, read_stream
from fleetlens.replay.files.requests import BrokenFileError
from fleetlens_collector.otlp.compression import decompress
from fleetlens_collector.otlp.errors import MalformedError, TooLargeError
from fleetlens_collector.otlp.parse import REQUESTS, parse_request
from fleetlens_collector.record import Record, Signal
from fleetlens_collector.spool import segment
from fleetlens_core.settings.intake import LimitSettings
from testkit.traces import Trace
from tests.support.encodings import COMPRESSORS, length_prefixed, mutate, otlp_json
from tests.support.requests import logs_request, rich_request, spans_in

CASES = int(os.environ.get("FLEETLENS_FUZZ_CASES", 300))
LIMITS = LimitSettings(request_bytes=2**20)
SEEDS = {Signal.TRACES: rich_request(), Signal.LOGS: logs_request(Trace(), "first", "second")}
ODD = [
    None,
    True,
    -1,
    2**64,
    10**400,
    1e300,
    math.nan,
    "",
    "-",
    "²",
    "sNaN",
    "\ud800",
    "0" * 32,
    [],
    [[]],
    {},
]


def check(signal, parsed):
    request = REQUESTS[signal].FromString(parsed.payload)
    if signal is Signal.TRACES:
        spans = spans_in(request)
        assert len(spans) == parsed.items
        for span in spans:
            assert (len(span.trace_id), any(span.trace_id)) == (16, True)
            assert (len(span.span_id), any(span.span_id)) == (8, True)
            assert (len(span.parent_span_id), any(span.parent_span_id)) in [(0, False), (8, True)]


def swap_values(rng, value):
    if rng.random() < 0.03:
        return rng.choice(ODD)
    if isinstance(value, dict):
        return {key: swap_values(rng, each) for key, each in value.items()}
    return [swap_values(rng, each) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize("signal", Signal)
@pytest.mark.parametrize("form", ["protobuf", "json bytes", "json values"])
def test_a_mutated_request_is_refused_or_made_valid(signal, form):
    rng, document, accepted = random.Random(1), otlp_json(SEEDS[signal]), 0
    for _ in range(CASES):
        if form == "json values":
            body = json.dumps(swap_values(rng, document)).encode()
        else:
            clean = SEEDS[signal].SerializeToString() if form == "protobuf" else json.dumps(document).encode()
            body = mutate(rng, clean)
        try:
            parsed = parse_request(signal, body, json=form != "protobuf", limits=LIMITS)
        except MalformedError:
            continue
        check(signal, parsed)
        accepted += 1
    assert 0 < accepted < CASES


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_mutated_compressed_data_is_refused_or_within_the_limit(encoding):
    rng, refused = random.Random(2), 0
    clean = COMPRESSORS[encoding](SEEDS[Signal.TRACES].SerializeToString())
    for _ in range(CASES):
        try:
            assert len(decompress(encoding, mutate(rng, clean), 2000)) <= 2000
        except (MalformedError, TooLargeError):
            refused += 1
    assert refused


def test_a_mutated_file_is_named_as_broken_or_read_as_valid():
    rng, requests = random.Random(3), 0
    protobuf = [seed.SerializeToString() for seed in SEEDS.values()]
    lines = [json.dumps(otlp_json(seed)).encode() for seed in SEEDS.values()]
    plain = [b"".join(protobuf), length_prefixed(*protobuf), b"\n".join(lines), b"[%b]" % b",".join(lines)]
    files = [*plain, length_prefixed(*map(COMPRESSORS["zstd"], lines + protobuf))]
    files += [COMPRESSORS[encoding](each) for encoding in ("gzip", "zstd") for each in plain[1:3]]
    for _ in range(2 * CASES):
        stream = io.BytesIO(mutate(rng, rng.choice(files)))
        try:
            for request in read_stream(stream, rng.choice([[], [".pb"], [".json"]]), LIMITS):
                if request.signal:
                    check(request.signal, request.parsed)
                    requests += 1
        except (BrokenFileError, UnknownFormatError):
            pass
    assert requests


def test_a_mutated_segment_gives_only_records_that_were_written():
    rng, encoder, recovered = random.Random(4), segment.Encoder(), 0
    records = [
        Record(signal=Signal.TRACES, payload=rng.randbytes(40), items=n, received_at=n) for n in range(8)
    ]
    clean = encoder.header + encoder.encode(records)
    for _ in range(CASES):
        found = segment.decode(mutate(rng, clean)).records
        assert set(found) <= set(records)
        recovered += len(found)
    assert recovered > 4 * CASES
