"""Measures what it costs when every open run asks for its verdict every five seconds.

    python -m benchmarks.verdicts [--runs 10000] [--seconds 20]

One `fleetlens serve` process, with all its roles, holds the open runs. They all belong to one incident. A
second process asks as the guard does, with a connection for each agent process and a token that is limited to
the runs' service. It keeps to its schedule however slow the answers are, and checks each answer. Last, the
real guard is timed in a loop that does nothing but make spans, while the server is up, hanging and killed.
"""

import argparse
import asyncio
import json
import logging
import resource
import signal
import tempfile
import time
from urllib.parse import urlsplit

import numpy as np
import uvloop
from opentelemetry.sdk.trace import TracerProvider

from benchmarks.speed.usage import Usage
from fleetlens_guard import Guard
from testkit.server import Server, eventually
from testkit.traces import Trace

_INTERVAL = 5
_RUNS_PER_PROCESS = (1000, 10, 1)
_TOKENS = {"AGENT": "agent", "ADMIN": "admin"}
_SETTINGS = {
    "access": {
        "tokens": [
            {"env": "AGENT", "scopes": ["verdict"], "where": {"service": ["shop"]}},
            {"env": "ADMIN", "scopes": ["admin"]},
        ]
    },
    "ceilings": {"*": {"llm_calls": 1}},
    "stopping": {"*": {"ceilings": False}},
    "sampling": {"idle_timeout": "1h"},
}


def open_runs(server, count):
    """Return the runs' trace ids and the path of their incident."""
    traces = [Trace(at=time.time_ns()).llm(seconds=0.01).llm(1100, seconds=0.01) for _ in range(count)]
    for start in range(0, count, 500):
        server.send(traces[0].request([span for each in traces[start : start + 500] for span in each.spans]))

    def incident():
        found = server.api.get("/api/v1/incidents").json()["items"]
        return next((each["id"] for each in found if each["impact"]["findings"] == count), None)

    return [each.id for each in traces], f"/api/v1/incidents/{eventually(incident, seconds=300, every=1)}"


def request_for(trace_ids):
    body = json.dumps({"trace_ids": trace_ids})
    return (
        "POST /api/v1/verdicts HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer agent\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


class Process(asyncio.Protocol):
    """Stands for one agent process: one connection, and at most one request under way."""

    def __init__(self, trace_ids):
        self.trace_ids, self.request = trace_ids, request_for(trace_ids)
        self.due, self.received, self.answers = None, b"", []

    def connection_made(self, transport):
        self.transport = transport

    def ask(self, due):
        if self.due is None:
            self.due = due
            self.transport.write(self.request)

    def data_received(self, data):
        self.received += data
        if self.received.endswith((b"]}", b"}}")):  # the end of the verdicts, or of an error
            self.answers.append((self.received, time.monotonic() - self.due))
            self.due, self.received = None, b""


async def load(server, trace_ids, per_process, rounds, should_stop=False):
    """A request has failed if it was not answered within five seconds of when it was due."""
    loop, port = asyncio.get_running_loop(), urlsplit(server.url).port
    processes = [Process(trace_ids[at : at + per_process]) for at in range(0, len(trace_ids), per_process)]
    for process in processes:
        await loop.create_connection(lambda process=process: process, "127.0.0.1", port)
    await asyncio.sleep(1)
    usage, began = Usage(server.process), time.monotonic()
    for number, process in enumerate(processes * rounds):
        due = began + number * _INTERVAL / len(processes)
        while (early := due - time.monotonic()) > 0:
            await asyncio.sleep(max(early, 0.001))
        process.ask(due)
    end = began + rounds * _INTERVAL
    while time.monotonic() < end + _INTERVAL * any(each.due for each in processes):
        await asyncio.sleep(0.05)
    used, waits = cost(usage, began), []
    for process in processes:
        process.transport.close()
        for answer, wait in process.answers:
            if answer.startswith(b"HTTP/1.1 200") and wait < _INTERVAL:
                items = json.loads(answer.partition(b"\r\n\r\n")[2])["items"]
                verdicts = [(each["trace_id"], each["stop"]) for each in items]
                assert verdicts == [(each, should_stop) for each in process.trace_ids]
                waits.append(wait)
    figures = {
        "requests a second": len(processes) / _INTERVAL,
        "failed": len(processes) * rounds - len(waits),
        "ms, p50 and p99": (1000 * np.percentile(waits or [np.nan], (50, 99))).round(1).tolist(),
    }
    return figures | used


def cost(usage, began):
    return {
        "% of a core": round(100 * usage.cpu_seconds() / (time.monotonic() - began)),
        "MB": usage.megabytes(),
    }


def microseconds_a_round(url, seconds=3):
    """A round is one check and one span. Without a URL there is no guard."""
    provider = TracerProvider()
    guard = url and Guard(url, "agent", tracer_provider=provider)
    tracer, rounds, began = provider.get_tracer("agent"), 0, time.monotonic()
    with tracer.start_as_current_span("run"):
        while time.monotonic() < began + seconds:
            if guard:
                guard.check()
            tracer.start_span("step").end()
            rounds += 1
    provider.shutdown()
    return round(seconds / rounds * 1e6, 1)


def report(what, figures):
    print(f"{what}: {json.dumps(figures)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=20, help="the length of each measurement")
    options = parser.parse_args()
    rounds = max(1, options.seconds // _INTERVAL)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with tempfile.TemporaryDirectory() as directory, Server(directory, _SETTINGS, env=_TOKENS) as server:
        server.api.headers["Authorization"] = "Bearer admin"
        trace_ids, incident = open_runs(server, options.runs)
        time.sleep(_INTERVAL)  # the other jobs finish with the new runs
        usage, began = Usage(server.process), time.monotonic()
        time.sleep(rounds * _INTERVAL)
        report(f"{options.runs} open runs, and nobody asks", cost(usage, began))
        for per_process in _RUNS_PER_PROCESS:
            report(f"{per_process} in each process", uvloop.run(load(server, trace_ids, per_process, rounds)))

        stopped = server.api.post(f"{incident}/stop")
        assert stopped.json()["stopped"] == options.runs
        report("seconds to stop them all", round(stopped.elapsed.total_seconds(), 2))
        assert server.api.get(f"/api/v1/runs/{trace_ids[0]}/verdict").json()["stop"]
        report(
            "1 in each process, all told to stop", uvloop.run(load(server, trace_ids, 1, 1, should_stop=True))
        )
        time.sleep(_INTERVAL)
        counted = server.api.get(incident)
        assert counted.json()["stops"]["not_known"] == min(options.runs, 10_000)
        report("seconds to count who obeyed", round(counted.elapsed.total_seconds(), 2))

        logging.getLogger("fleetlens_guard").setLevel(logging.ERROR)
        figures = {"no guard": microseconds_a_round(None), "up": microseconds_a_round(server.url)}
        for state, sent in (("hanging", signal.SIGSTOP), ("killed", signal.SIGKILL)):
            server.process.send_signal(sent)
            figures[state] = microseconds_a_round(server.url)
        report("the agent's µs for a span and a check", figures)


if __name__ == "__main__":
    main()
