"""Starts `serve`, waits until it has finished its work, and checks its counts."""

import random
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.speed.usage import Usage
from fleetlens_core.clock import WallClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate
from testkit.server import Server, eventually
from testkit.traces import Trace

SETTLE_SECONDS = 5
_MARKER = "marker"
_JOB_CPU = "fleetlens_job_cpu_seconds_total"


@contextmanager
def serving(**settings):
    """Start `serve` and send it one trace, so that all its code is loaded before measuring."""
    settings["sampling"] = {"settle": f"{SETTLE_SECONDS}s", **settings.get("sampling", {})}
    with tempfile.TemporaryDirectory() as directory:
        server = Server(Path(directory), settings)
        _log_findings(Settings(data_dir=server.data_dir))
        with server:
            pass_through(server)
            yield server


def _log_findings(settings):
    """Log every version of each finding. We time the first version, but `findings` keeps only the latest."""
    with closing(Store(settings, WallClock())) as store:
        migrate(store, settings)
        store.command(
            "CREATE MATERIALIZED VIEW findings_log ENGINE = Log"
            " AS SELECT trace_id, toString(kind) AS kind, detected_at, inserted_at FROM findings"
        )


def pass_through(server):
    """Send a marker trace and wait for its verdict. Return the time when it was stored and summarised.

    Traces close in order, so by then every trace that ended earlier has a verdict too.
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
    """Return a metric's values, keyed by its first label, such as the stage or state."""
    families = text_string_to_metric_families(server.api.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return {next(iter(sample.labels.values()), ""): sample.value for sample in samples}


class CpuMeter:
    """Counts a server's CPU time from now on, in all and for each job's thread."""

    def __init__(self, server):
        self._server, self._usage = server, Usage(server.process)
        self._jobs = metric(server, _JOB_CPU)

    def figures(self, spans):
        jobs = {job: now - self._jobs.get(job, 0) for job, now in metric(self._server, _JOB_CPU).items()}
        least = self._usage.cpu_seconds() / 100
        return {
            "CPU µs a span": self._usage.micros_per(spans),
            "peak MB": self._usage.peak_megabytes(),
            "CPU µs a span, by job thread": {
                job: round(used / spans * 1e6, 1) for job, used in jobs.items() if used > least
            },
        }


def stopped_store(server):
    assert server.stop() == 0, server.log
    return closing(Store(Settings(data_dir=server.data_dir), WallClock()))


def wait_until_written(server):
    eventually(lambda: not metric(server, "fleetlens_unwritten_traces")[""], seconds=900, every=1)


def check_counts(store, spans):
    """Check that each acknowledged span is counted once, and is stored unless its trace was dropped."""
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
