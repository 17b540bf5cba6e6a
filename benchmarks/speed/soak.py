"""Sends `serve` twice its top rate for twenty minutes: `python -m benchmarks.speed.soak`.

A refused request is sent again after a second, so the sender falls behind its schedule.
"""

import argparse
import itertools
import json
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from benchmarks.speed import harness, served
from benchmarks.speed.sender import Wire, send
from benchmarks.speed.usage import Usage
from benchmarks.speed.workloads import Workload, requests

_SPOOL = "256MiB"  # the default would only take longer to fill
_HOT_WINDOW = "2m"  # so that a sweep happens during the test
_SAMPLE_SECONDS = 5
_STRETCHES = 10


def measure(content, top_rate, minutes):
    with harness.serving(spool={"max_bytes": _SPOOL}, sampling={"hot_window": _HOT_WINDOW}) as server:
        usage, over = Usage(server.process), threading.Event()
        end = time.monotonic() + 60 * minutes
        offered = itertools.takewhile(lambda _: time.monotonic() < end, requests(Workload(content)))
        with ThreadPoolExecutor(1) as pool:
            watching = pool.submit(_watch, server, usage, over)
            try:
                sent = send(server, offered, Wire(), 2 * top_rate)
            finally:
                over.set()
        harness.pass_through(server)
        harness.wait_until_written(server)
        figures = {
            "spans a second offered": 2 * top_rate,
            "spans acknowledged": sent.spans,
            "requests refused": sent.refusals,
            "CPU µs a span": usage.micros_per(sent.spans),
            "peak MB": usage.peak_megabytes(),
            "spans deleted by the sweep": round(harness.metric(server, "fleetlens_spans_total")["expired"]),
            "failed ticks": sum(harness.metric(server, "fleetlens_job_failures_total").values()),
        }
        with harness.stopped_store(server) as store:
            harness.check_counts(store, sent.spans)
    assert sent.refusals, "The rate was too low to show back-pressure."
    return figures | {f"peak in each tenth of the test: {k}": _highs(v) for k, v in watching.result().items()}


def _watch(server, usage, over):
    samples = defaultdict(list)
    while not over.wait(_SAMPLE_SECONDS):
        lags = harness.metric(server, "fleetlens_lag_seconds")
        samples["MB"].append(usage.megabytes())
        samples["spool MB"].append(harness.metric(server, "fleetlens_spool_bytes")["waiting"] / 1e6)
        samples["tracker's lag s"].append(lags["tracker"])
        samples["sampler's lag s"].append(lags["sampler"])
        samples["parts of one table"].append(_most_parts(server))
    return samples


def _most_parts(server):
    """Return the most active parts in any table. Reads folder names, as `serve` has the store locked."""
    most = 0
    for table in (server.data_dir / "clickhouse" / "store").glob("*/*"):
        names = (part.name.split("_") for part in table.iterdir())
        ranges = [(n[0], int(n[1]), -int(n[2])) for n in names if len(n) >= 4 and n[1].isdigit()]
        reached, active = {}, 0
        for partition, first, minus_last in sorted(ranges):
            if first > reached.get(partition, 0):
                reached[partition], active = -minus_last, active + 1
        most = max(most, active)
    return most


def _highs(values):
    edges = [len(values) * n // _STRETCHES for n in range(_STRETCHES + 1)]
    return [round(max(values[start:end])) for start, end in itertools.pairwise(edges)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lean", action="store_true", help="spans without content")
    parser.add_argument("--minutes", type=int, choices=range(1, 61), metavar="1..60", default=20)
    parser.add_argument("--top-rate", type=int, help="spans a second; by default it is measured first")
    options = parser.parse_args()
    workload = Workload(not options.lean, runs=10_000 if options.lean else 2500)
    rate = options.top_rate or served.whole(list(requests(workload)), Wire())["spans a second"]
    print(json.dumps(measure(workload.content, rate, options.minutes), ensure_ascii=False))
