"""Measures Fleetlens: all of `serve`, or the collector role alone."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.speed.harness import (
    CpuMeter,
    check_counts,
    metric,
    pass_through,
    serving,
    stopped_store,
    wait_until_written,
)
from benchmarks.speed.sender import send
from benchmarks.speed.usage import Usage
from benchmarks.speed.workloads import AGENTS
from fleetlens_core.clock import SECOND, WallClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from testkit.clickhouse import front
from testkit.server import Server, eventually
from testkit.traces import Trace

_IDLE_SECONDS = 60
_CARRIED = "fleetlens_carried_spans_total"


def whole(requests, wire, spans_per_second=None, *, open_runs=0, then=lambda server, sent: {}):
    """Measure all of `serve`.

    `open_runs` is how many runs never get a root span. Their spans then also go through a sweep, which may
    take a quarter of an hour to come. `then` may add figures from the stopped server.
    """
    with serving(sampling={"hot_window": "2m"} if open_runs else {}) as server:
        meter, began = CpuMeter(server), time.monotonic()
        sent = send(server, requests, wire, spans_per_second)
        seconds = pass_through(server) - began
        wait_until_written(server)
        figures = meter.figures(sent.spans)
        if open_runs:
            eventually(lambda: metric(server, _CARRIED)[""] >= sent.spans, seconds=1200, every=5)
            figures["peak MB, with the sweep"] = Usage(server.process).peak_megabytes()
        with stopped_store(server) as store:
            check_counts(store, sent.spans)
            assert store.scalar("SELECT count() FROM runs WHERE state = 'open'") == open_runs
            if spans_per_second:
                figures |= _delays(store, sent)
            elif not open_runs:
                figures["spans a second"] = round(sent.spans / seconds)
        return figures | then(server, sent)


def _delays(store, sent):
    """Measure the delays. A finding's `detected_at` is the end time of the span that triggered it.

    That time identifies the span, and so tells when it was sent.
    """
    found = store.rows(
        "SELECT trace_id, argMin(detected_at, inserted_at), min(inserted_at) FROM findings_log"
        " WHERE kind IN ('loop', 'context_risk') GROUP BY trace_id"
    )
    assert {trace_id for trace_id, *_ in found} == {trace_id for trace_id, _ in sent.planted}
    delays = [(written - sent.planted[trace_id, proved]) / SECOND for trace_id, proved, written in found]
    return {
        "requests": len(sent.waits),
        "acknowledgement ms, p50 and p99": np.percentile(sent.waits, (50, 99)).dot(1000).round().tolist(),
        "findings": len(delays),
        "span to finding s, p50 and p99": np.percentile(delays, (50, 99)).round(1).tolist(),
    }


def collector_role(requests, wire):
    """Measure the collector role. ClickHouse is a separate process, and its CPU is not counted."""
    with tempfile.TemporaryDirectory() as directory, front(Path(directory, "engine")) as url:
        settings = {"clickhouse": {"url": url}}
        with Server(Path(directory), settings, arguments=["--role", "collector"]) as server:

            def wait_for(spans):
                eventually(lambda: metric(server, "fleetlens_spans_total")["stored"] >= spans, seconds=900)

            server.send(Trace(AGENTS[0]).llm())
            wait_for(1)
            usage = Usage(server.process)
            spans = send(server, requests, wire).spans
            wait_for(spans + 1)
            figures = {"CPU µs a span": usage.micros_per(spans), "peak MB": usage.peak_megabytes()}
        with closing(Store(Settings.model_validate(settings), WallClock())) as store:
            assert store.scalar("SELECT count() FROM hot_spans") == spans + 1
        return figures


def idle():
    with serving() as server:
        usage = Usage(server.process)
        time.sleep(_IDLE_SECONDS)
        return {"% of a core": round(100 * usage.cpu_seconds() / _IDLE_SECONDS, 1), "MB": usage.megabytes()}
