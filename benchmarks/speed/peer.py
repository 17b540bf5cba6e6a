"""Measures the OpenTelemetry Collector: `tail_sampling` in memory, then a compressed file."""

import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from benchmarks.speed.sender import send
from benchmarks.speed.usage import Usage
from fleetlens.replay.files import read_paths
from fleetlens_core.settings.intake import LimitSettings
from testkit.backend import Request, spans_of
from testkit.otelcol import Otelcol, free_ports

_WAIT_SECONDS = 5
_QUIET_SECONDS = 3


def measure(requests, wire, *, keep=100, hold=False):
    """`keep` is the percentage of traces kept. With `hold`, the Collector decides nothing until it stops."""
    ports = free_ports(2)
    receiver = SimpleNamespace(grpc_url=f"127.0.0.1:{ports[0]}", http_url=f"127.0.0.1:{ports[1]}")
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "traces.zst")
        config = _config(receiver, output, keep, 3600 if hold else _WAIT_SECONDS)
        with Otelcol(Path(directory), config, optimised=True) as collector:
            usage = Usage(collector.process)
            spans = send(receiver, requests, wire).spans
            if not hold:
                _wait_until_written(output)
            figures = {"CPU µs a span": usage.micros_per(spans), "peak MB": usage.peak_megabytes()}
            collector.stop(seconds=600)
        payloads = read_paths([output], LimitSettings(), warn=print, progress=lambda *_: None)
        written = _by_trace(parsed.payload for _, parsed in payloads)
    if keep == 100:
        assert written.total() == spans, f"{spans} spans were acknowledged and {written.total()} written"
    else:
        sent = _by_trace(request.body for request in requests)
        assert all(sent[trace_id] == count for trace_id, count in written.items()), "a trace lost spans"
        assert 0.7 < len(written) / len(sent) * 100 / keep < 1.3, f"{len(written)} of {len(sent)} were kept"
    return figures


def _by_trace(bodies):
    return Counter(span.trace_id for body in bodies for span in spans_of(Request.FromString(body)))


def _wait_until_written(output):
    time.sleep(_WAIT_SECONDS)
    size = None
    while size != (size := output.stat().st_size):
        time.sleep(_QUIET_SECONDS)


def _config(receiver, output, keep, wait_seconds):
    protocols = {
        "grpc": {"endpoint": receiver.grpc_url, "max_recv_msg_size_mib": 64},
        "http": {"endpoint": receiver.http_url},
    }
    policy = {"name": "share", "type": "probabilistic", "probabilistic": {"sampling_percentage": keep}}
    sampling = {"decision_wait": f"{wait_seconds}s", "num_traces": 200_000, "policies": [policy]}
    pipeline = {"receivers": ["otlp"], "processors": ["tail_sampling", "batch"], "exporters": ["file"]}
    return {
        "receivers": {"otlp": {"protocols": protocols}},
        "processors": {
            "tail_sampling": sampling,
            "batch": {"send_batch_max_size": 512, "send_batch_size": 512},
        },
        "exporters": {"file": {"path": str(output), "format": "proto", "compression": "zstd"}},
        "service": {"pipelines": {"traces": pipeline}},
    }
