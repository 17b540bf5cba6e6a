"""CPU, memory and disk of one `fleetlens serve` with the embedded store. Give it an idle machine.

Requests are made beforehand and sent over OTLP/HTTP at a steady rate. CPU is the whole process's, from the
first request until every span is summarised and every finished run has its verdict.
"""

import argparse
import http.client
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.sizing.workloads import Workload, requests
from fleetlens_core.clock import WallClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from tests.support.server import Server, eventually
from tests.support.traces import Trace

WORKLOADS = [  # each with the spans a second that it is sent at
    (Workload(content=False, open_runs=1000, steps=20, waves=4), 3000),
    (Workload(content=False, open_runs=1000, steps=20, waves=2, spans_per_request=8), 2000),
    (Workload(content=True, open_runs=1000, steps=20, waves=2), 1500),
    (Workload(content=True, open_runs=100_000, steps=2, waves=0), 2000),
]
IDLE_SECONDS = 40
_SENDERS = 4
_STORED = "SELECT sum(data_compressed_bytes) FROM system.parts WHERE active AND table = {table:String}"


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def metrics(server):
    families = text_string_to_metric_families(server.api.get("/metrics").text)
    return {(s.name, s.labels.get("stage")): s.value for family in families for s in family.samples}


def send(server, bodies, per_second):
    """Gives each request's seconds until its acknowledgement, retries included."""
    began = time.monotonic()

    def sender(offset):
        waits = []
        with closing(http.client.HTTPConnection(server.http_url.removeprefix("http://"))) as connection:
            for n in range(offset, len(bodies), _SENDERS):
                time.sleep(max(0, began + n / per_second - time.monotonic()))
                sent = time.monotonic()
                for _ in range(60):
                    connection.request(
                        "POST", "/v1/traces", bodies[n], {"Content-Type": "application/x-protobuf"}
                    )
                    with connection.getresponse() as reply:
                        reply.read()
                    if reply.status != 503:
                        break
                    time.sleep(1)
                assert reply.status == 200, reply.status
                waits.append(time.monotonic() - sent)
        return waits

    with ThreadPoolExecutor(_SENDERS) as pool:
        return sorted(wait for waits in pool.map(sender, range(_SENDERS)) for wait in waits)


def pass_through(server):
    """Stages work in order, so once a last trace has its verdict, so has all that came before."""
    marker = Trace(at=time.time_ns()).llm().root(error="kept for certain")
    server.send(marker)
    path = f"/api/v1/runs/{marker.id}"
    eventually(lambda: server.api.get(path).json().get("kept"), seconds=900, every=1)


def read_back(data_dir):
    with closing(Store(Settings(data_dir=data_dir), WallClock())) as store:
        summarised = store.scalar("SELECT sum(spans) FROM runs WHERE agent != 'support'")
        sizes = {t: store.scalar(_STORED, {"table": t}) for t in ("hot_spans", "steps", "summaries")}
    return summarised, sizes


def measure(workload, rate):
    bodies = list(requests(workload))
    with tempfile.TemporaryDirectory() as directory:
        with Server(Path(directory), {"sampling": {"settle": "3s"}}) as server:
            process = psutil.Process(server.process.pid)
            pass_through(server)
            cpu, before, memory = cpu_seconds(process), metrics(server), process.memory_info().rss
            waits = send(server, bodies, rate / workload.spans_per_request)
            pass_through(server)
            cpu, after, held = cpu_seconds(process) - cpu, metrics(server), process.memory_info().rss
            status = Path(f"/proc/{process.pid}/status").read_text()
            server.stop()
        summarised, sizes = read_back(server.data_dir)
    assert summarised == workload.spans, f"{summarised} of {workload.spans} spans were read back"
    jobs = {
        s: v - before.get((n, s), 0) for (n, s), v in after.items() if n == "fleetlens_job_cpu_seconds_total"
    }
    return {
        "workload": f"{workload}, {rate:,} spans a second",
        "bytes a span, sent": round(sum(map(len, bodies)) / workload.spans),
        "CPU µs a span": round(cpu / workload.spans * 1e6),
        "of which in jobs' own threads": {
            job: round(used / workload.spans * 1e6) for job, used in jobs.items() if used > cpu / 100
        },
        "acknowledgement p99, ms": round(waits[int(len(waits) * 0.99)] * 1000),
        "memory MB: before, after, peak": [
            round(size / 1e6) for size in (memory, held, int(status.split("VmHWM:")[1].split()[0]) * 1024)
        ],
        "bytes a span, stored": {t: round(sizes[t] / workload.spans) for t in ("hot_spans", "steps")},
        "bytes a run, stored": round(sizes["summaries"] / workload.runs),
    }


def measure_idle():
    with tempfile.TemporaryDirectory() as directory, Server(Path(directory)) as server:
        process = psutil.Process(server.process.pid)
        time.sleep(5)
        cpu = cpu_seconds(process)
        time.sleep(IDLE_SECONDS)
        return {"workload": "idle", "share of a core": round((cpu_seconds(process) - cpu) / IDLE_SECONDS, 3)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", type=int, choices=range(len(WORKLOADS)), help="one workload, by its position"
    )
    only = parser.parse_args().only
    for workload, rate in WORKLOADS if only is None else [WORKLOADS[only]]:
        print(json.dumps(measure(workload, rate), indent=2, ensure_ascii=False), flush=True)
    if only is None:
        print(json.dumps(measure_idle()))
