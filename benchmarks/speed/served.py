"""Fleetlens as the receiver: all of `serve`, or the collector role alone."""

import random
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.speed.sender import send
from benchmarks.speed.usage import Usage
from benchmarks.speed.workloads import AGENTS
from fleetlens_core.clock import SECOND, WallClock
from fleetlens_core.migrations import migrate
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from tests.support.clickhouse import front
from tests.support.server import Server, eventually
from tests.support.traces import Trace

SETTLE_SECONDS = 5
_IDLE_SECONDS = 60
_MARKER = "marker"


@contextmanager
def serving(**settings):
    """A `serve` that has been through one trace, so that it has loaded all its code."""
    settings["sampling"] = {"settle": f"{SETTLE_SECONDS}s", **settings.get("sampling", {})}
    with tempfile.TemporaryDirectory() as directory:
        server = Server(Path(directory), settings)
        _log_findings(Settings(data_dir=server.data_dir))
        with server:
            pass_through(server)
            yield server


def _log_findings(settings):
    """The table of findings keeps only the latest version of each, and the first is the one to time."""
    with closing(Store(settings, WallClock())) as store:
        migrate(store, settings)
        store.command(
            "CREATE MATERIALIZED VIEW findings_log ENGINE = Log"
            " AS SELECT trace_id, toString(kind) AS kind, detected_at, inserted_at FROM findings"
        )


def pass_through(server):
    """Stages work in order, so once a last trace has its verdict, so has all that came before.

    Gives the moment at which it was stored and summarised.
    """
    marker = Trace(_MARKER, service=_MARKER, at=time.time_ns(), rng=random.Random())
    marker.llm().root(error="kept for certain")
    eventually(lambda: _accepts(server, marker), seconds=300, every=1)
    path = f"/api/v1/runs/{marker.id}"
    eventually(lambda: server.api.get(path).json().get("state") == "complete", seconds=1800, every=0.5)
    summarised = time.monotonic() - SETTLE_SECONDS
    eventually(lambda: server.api.get(path).json().get("kept"), seconds=1800, every=0.5)
    return summarised


def _accepts(server, trace):
    url, body = f"{server.http_url}/v1/traces", trace.request().SerializeToString()
    return server.api.post(url, content=body, headers={"Content-Type": "application/x-protobuf"}).is_success


def metric(server, name):
    """By stage or state."""
    families = text_string_to_metric_families(server.api.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return {next(iter(sample.labels.values()), ""): sample.value for sample in samples}


def stopped_store(server):
    assert server.stop() == 0, server.log
    return closing(Store(Settings(data_dir=server.data_dir), WallClock()))


def wait_until_written(server):
    eventually(lambda: not metric(server, "fleetlens_unwritten_traces")[""], seconds=900, every=1)


def check_counts(store, spans):
    """Every acknowledged span is counted once in its run, and is stored unless its trace was dropped."""
    ours = f"trace_id NOT IN (SELECT trace_id FROM runs WHERE service = '{_MARKER}')"
    dropped = f"FROM verdicts FINAL WHERE final AND NOT kept AND {ours}"
    tables = " UNION ALL ".join(f"SELECT trace_id, span_id FROM {table}" for table in ("hot_spans", "spans"))
    stored = store.scalar(
        f"SELECT uniqExact(sipHash128(trace_id, span_id)) FROM ({tables})"
        f" WHERE {ours} AND trace_id NOT IN (SELECT trace_id {dropped})"
    )
    stored += store.scalar(f"SELECT sum(spans) {dropped}")
    counted = store.scalar(f"SELECT sum(spans) FROM runs WHERE {ours}")
    assert stored == counted == spans, f"{spans} spans were acknowledged, {stored} stored, {counted} counted"


def whole(requests, wire, spans_per_second=None, *, open_runs=0, then=lambda server, sent: {}):
    """`open_runs` is how many never get their root. `then` may add figures from the stopped server."""
    with serving() as server:
        jobs = metric(server, "fleetlens_job_cpu_seconds_total")
        usage, began = Usage(server.process), time.monotonic()
        sent = send(server, requests, wire, spans_per_second)
        seconds = pass_through(server) - began
        wait_until_written(server)
        figures = {"CPU µs a span": usage.micros_per(sent.spans), "peak MB": usage.peak_megabytes()}
        figures["of which in jobs' own threads"] = {
            job: round((used - jobs.get(job, 0)) / sent.spans * 1e6, 1)
            for job, used in metric(server, "fleetlens_job_cpu_seconds_total").items()
            if used - jobs.get(job, 0) > usage.cpu_seconds() / 100
        }
        with stopped_store(server) as store:
            check_counts(store, sent.spans)
            assert store.scalar("SELECT count() FROM runs WHERE state = 'open'") == open_runs
            if spans_per_second:
                figures |= _delays(store, sent)
            else:
                figures["spans a second"] = round(sent.spans / seconds)
        return figures | then(server, sent)


def _delays(store, sent):
    """A finding is dated by the end of its proving span, which tells when that span was sent."""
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
    """ClickHouse is another process, and its CPU is not counted."""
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
