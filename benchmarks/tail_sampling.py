"""Measures the share of failed runs that Fleetlens and the Collector's `tail_sampling` each keep whole.

    python -m benchmarks.tail_sampling [--seed N]

Every sampler gets the same spans at the same moments of real time, for about four minutes. Each runs
three times: with no restart, with a SIGTERM and with a SIGKILL. The sender retries until it is
acknowledged, so any missing span was lost or dropped by the sampler.
"""

import argparse
import random
import signal
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx

from fleetlens_core.clock import SECOND
from testkit.backend import Backend
from testkit.otelcol import Otelcol, free_ports
from testkit.server import Server
from testkit.traces import Trace

# In seconds. Only their size relative to each sampler's wait matters, so hours are shortened to a minute.
STARTS, SHORT, LONG, LATE, RESTART_AT = (0, 60), (2, 10), (40, 70), (35, 45), 45
STEP = 4
LONG_WAIT = 80  # longer than any run
FAILURES = ("short", "long", "late error", "no root")
RUNS = {**dict.fromkeys(FAILURES, 30), "healthy short": 150, "healthy long": 150}
RESTARTS = {"no restart": None, "SIGTERM": signal.SIGTERM, "SIGKILL": signal.SIGKILL}

ERRORS = {"name": "errors", "type": "status_code", "status_code": {"status_codes": ["ERROR"]}}
BASELINE = {"name": "baseline", "type": "probabilistic", "probabilistic": {"sampling_percentage": 5}}
HAS_ROOT = {"name": "root", "type": "ottl_condition", "ottl_condition": {"span": ["IsRootSpan()"]}}
NO_ROOT = {"name": "no-root", "type": "not", "not": {"not_sub_policy": HAS_ROOT}}
# Decisions to drop are not cached, because that would also drop an error that arrives later.
TUNED = {"policies": [ERRORS, NO_ROOT, BASELINE], "decision_cache": {"sampled_cache_size": 100_000}}
COLLECTORS = {
    "tail_sampling, defaults": {"policies": [ERRORS, BASELINE]},
    "tail_sampling, long wait": {**TUNED, "decision_wait": f"{LONG_WAIT}s"},
    "tail_sampling, early keep": {**TUNED, "decision_wait": f"{SHORT[1] + 2}s"},
}
# The default of 30 minutes is shortened to match the runs. Everything else is at its default.
FLEETLENS = {"idle_timeout": "45s"}


@dataclass
class Run:
    kind: str
    trace: Trace
    delays: dict  # seconds between a span's end and its export, by span id


def make_run(kind, rng, epoch):
    trace = Trace(at=epoch + int(rng.uniform(*STARTS) * SECOND), rng=rng)
    seconds = rng.uniform(*(LONG if kind in ("long", "no root", "healthy long") else SHORT))
    steps = max(2, round(seconds / STEP))
    for step in range(steps - 1):
        if step % 2:
            trace.tool("search", {"page": step}, rng.randbytes(20).hex(), seconds=seconds / steps)
        else:
            trace.llm(1000 + 100 * step, seconds=seconds / steps)
    error = "upstream failed" if kind in ("short", "long", "late error") else None
    trace.llm(3000, seconds=seconds / steps, error=error)
    # Late error: a worker's exporter has stalled. The root span, from another process, shows no error.
    delays = {trace.spans[-1].span_id: rng.uniform(*LATE)} if kind == "late error" else {}
    if kind != "no root":  # in a "no root" run, the process died without reporting an error
        trace.root(error=None if delays else error)
    return Run(kind, trace, delays)


def schedule(runs, epoch):
    """Return one request for each second, with the spans that are due by then."""
    due = defaultdict(list)
    for run in runs:
        for span in run.trace.spans:
            due[int((span.end_time_unix_nano - epoch) / SECOND + run.delays.get(span.span_id, 0)) + 1].append(
                span
            )
    return {second: Trace().request(due[second]).SerializeToString() for second in sorted(due)}


def start_collector(stack, directory, processor, backend):
    (port,) = free_ports(1)
    exporter = {
        "endpoint": backend.endpoint,
        "tls": {"insecure": True},
        "sending_queue": {"storage": "file_storage"},
    }
    pipeline = {"receivers": ["otlp"], "processors": ["tail_sampling"], "exporters": ["otlp_grpc"]}
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}},
        "processors": {"tail_sampling": processor},
        "exporters": {"otlp_grpc": exporter},
        "extensions": {"file_storage": {"directory": str(directory)}},
        "service": {"extensions": ["file_storage"], "pipelines": {"traces": pipeline}},
    }
    return stack.enter_context(Otelcol(directory, config)), f"http://127.0.0.1:{port}"


def start_fleetlens(stack, directory, backend):
    settings = {"sampling": FLEETLENS, "forwarding": {"destinations": [{"endpoint": backend.endpoint}]}}
    server = stack.enter_context(Server(directory, settings))
    return server, server.http_url


def feed(sampler, url, restart, requests, began):
    with httpx.Client(
        headers={"content-type": "application/x-protobuf"}, timeout=30, trust_env=False
    ) as client:
        for second, body in requests.items():
            time.sleep(max(0, began + second - time.time()))
            if restart and second >= RESTART_AT:
                sampler.stop(restart)
                sampler.start()
                restart = None
            acknowledge(client, f"{url}/v1/traces", body)


def acknowledge(client, url, body):
    for _ in range(60):
        try:
            if client.post(url, content=body).is_success:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.5)
    raise RuntimeError(f"{url} does not accept spans")


def report(runs, backends):
    columns = [*FAILURES, "all failed", "healthy kept whole", "healthy kept in part"]
    print(f"| Sampler | Restart | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 2)}")
    failed = [run for run in runs if run.kind in FAILURES]
    healthy = [run for run in runs if run.kind not in FAILURES]
    for (name, restart), backend in backends.items():
        received = {span.span_id for span in backend.spans}

        def share(group, test=all, received=received):
            return sum(test(span.span_id in received for span in run.trace.spans) for run in group) / len(
                group
            )

        shares = [share([run for run in runs if run.kind == kind]) for kind in FAILURES]
        shares += [share(failed), share(healthy), share(healthy, any) - share(healthy)]
        print(f"| {name} | {restart} | {' | '.join(f'{each:.0%}' for each in shares)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    rng = random.Random(parser.parse_args().seed)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backends, samplers = {}, []
        for name in (*COLLECTORS, "Fleetlens"):
            for label, restart in RESTARTS.items():
                backend = backends[name, label] = stack.enter_context(Backend("grpc"))
                directory = scratch / str(len(samplers))
                if name in COLLECTORS:
                    samplers.append((*start_collector(stack, directory, COLLECTORS[name], backend), restart))
                else:
                    samplers.append((*start_fleetlens(stack, directory, backend), restart))
        epoch = time.time_ns()
        runs = [make_run(kind, rng, epoch) for kind, count in RUNS.items() for _ in range(count)]
        requests = schedule(runs, epoch)
        with ThreadPoolExecutor(len(samplers)) as pool:
            list(pool.map(lambda each: feed(*each, requests, epoch / SECOND), samplers))
        time.sleep(LONG_WAIT + 10)
        print(f"{len(runs)} runs, {sum(len(run.trace.spans) for run in runs)} spans\n")
        report(runs, backends)


if __name__ == "__main__":
    main()
