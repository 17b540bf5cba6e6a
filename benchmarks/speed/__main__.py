"""Prints one line of JSON for each measurement. Needs an idle machine with 16 GB of memory."""

import argparse
import json
import subprocess
import sys
from dataclasses import replace

from benchmarks.speed import floor, peer, served, storage
from benchmarks.speed.sender import Wire
from benchmarks.speed.workloads import Workload, requests

WORKLOADS = [Workload(content=False, runs=20_000), Workload(content=True, runs=4000)]
_LATENCY_SECONDS = 60
_MANY = 100_000
_MODULES = ("long_run", "history", "queries", "replicas", "leader", "takeover", "paced", "soak")


def report(workload, wire, receiver, figures):
    case = f"{workload.size}, {workload.open_runs:,} open, {workload.spans_per_request} a request, {wire}"
    print(json.dumps({"case": case, "receiver": receiver, **figures}, ensure_ascii=False), flush=True)
    return figures


def receivers(workload, wire, made):
    report(workload, wire, "collector role", served.collector_role(made, wire))
    report(workload, wire, "Collector", peer.measure(made, wire))


def main_case():
    """Measure the floor, the Collector and `serve` at full speed, then `serve` at half its top rate."""
    for workload in WORKLOADS:
        made, wire = list(requests(workload)), Wire()
        size = sum(len(each.body) for each in made) / sum(each.spans for each in made)
        receivers(workload, wire, made)
        report(workload, wire, "Collector, keeping 5%", peer.measure(made, wire, keep=5))
        report(workload, wire, "floor", {"bytes a span": round(size), **floor.measure(made)})
        figures = report(workload, wire, "serve", served.whole(made, wire, then=storage.after_sweep))
        report(workload, wire, "floor again, to show the machine's drift", floor.measure(made))
        rate = figures["spans a second"] // 2
        made = list(requests(replace(workload, runs=rate * _LATENCY_SECONDS // (workload.steps + 1))))
        report(workload, wire, f"serve, at {rate:,} a second", served.whole(made, wire, rate))


def wires():
    """Measure small requests, gRPC and gzip. Only receiving differs, so `serve` runs on plain HTTP only."""
    plain, packed = Wire(), Wire(grpc=True, gzip=True)
    for workload in WORKLOADS:
        for size, each in {
            512: (plain, Wire(gzip=True), Wire(grpc=True), packed),
            8: (plain, packed),
        }.items():
            varied = replace(workload, spans_per_request=size, runs=workload.runs // 4)
            made = list(requests(varied))
            for wire in each:
                receivers(varied, wire, made)
            report(varied, plain, "serve", served.whole(made, plain))


def many_open():
    """Measure memory with many open runs. Each run sends all its steps, but no root span."""
    workload = Workload(content=True, open_runs=_MANY, runs=_MANY, steps=4, roots=False)
    made, wire = list(requests(workload)), Wire()
    report(workload, wire, "serve", served.whole(made, wire, open_runs=_MANY))
    report(workload, wire, "Collector", peer.measure(made, wire, hold=True))


def idle():
    print(json.dumps({"case": "idle", **served.idle()}), flush=True)


def _module(name):
    return lambda: subprocess.run([sys.executable, "-m", f"benchmarks.speed.{name}"], check=True)


PARTS = {
    "main": main_case,
    "wires": wires,
    "open": many_open,
    "idle": idle,
    **{name: _module(name) for name in _MODULES},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all but soak")
    chosen = parser.parse_args().parts or [name for name in PARTS if name != "soak"]
    if unknown := set(chosen) - PARTS.keys():
        parser.error(f"there is no part named {', '.join(sorted(unknown))}")
    for name in chosen:
        PARTS[name]()
