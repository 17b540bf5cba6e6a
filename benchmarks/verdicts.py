"""Measures what it costs when every open run asks for its verdict every five seconds.

    python -m benchmarks.verdicts [--runs 10000] [--seconds 20]

One `fleetlens serve` process, with all its roles, holds the open runs. They all belong to one incident. A
second process asks as the guard does, on a new connection each time and with a token that is limited to the
runs' service. It keeps to its schedule however slow the answers are, and checks each answer. Last, the real
guard is timed in a loop that does nothing but make spans, while the server is up, hanging and killed.
"""

import argparse
import asyncio
import json
import logging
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


async def ask(port, trace_ids, should_stop, due):
    """Return the seconds from when the request was due to its answer, or None if it failed."""
    body = json.dumps({"trace_ids": trace_ids})
    request = (
        "POST /api/v1/verdicts HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer agent\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}"
    )
    try:
        async with asyncio.timeout(_INTERVAL):  # as the guard's
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            try:
                writer.write(request.encode())
                head, _, answer = (await reader.read()).partition(b"\r\n\r\n")
            finally:
                writer.close()
    except OSError:
        return None
    if not head.startswith(b"HTTP/1.1 200"):
        return None
    verdicts = [(each["trace_id"], each["stop"]) for each in json.loads(answer)["items"]]
    assert verdicts == [(each, should_stop) for each in trace_ids]
    return time.monotonic() - due


def load(server, trace_ids, per_process, rounds, should_stop=False):
    batches = [trace_ids[start : start + per_process] for start in range(0, len(trace_ids), per_process)]
    port = urlsplit(server.url).port

    async def ask_in_turn():
        asking = []
        for number, batch in enumerate(batches * rounds):
            due = began + number * _INTERVAL / len(batches)
            await asyncio.sleep(due - time.monotonic())
            asking.append(asyncio.create_task(ask(port, batch, should_stop, due)))
        await asyncio.sleep(began + rounds * _INTERVAL - time.monotonic())
        return await asyncio.gather(*asking)

    usage, began = Usage(server.process), time.monotonic()
    waits = uvloop.run(ask_in_turn())
    answered = [each for each in waits if each is not None]
    return {
        "requests a second": len(batches) / _INTERVAL,
        "failed": len(waits) - len(answered),
        "ms, p50 and p99": (1000 * np.percentile(answered or [np.nan], (50, 99))).round(1).tolist(),
        **cost(usage, began),
    }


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
    with tempfile.TemporaryDirectory() as directory, Server(directory, _SETTINGS, env=_TOKENS) as server:
        server.api.headers["Authorization"] = "Bearer admin"
        trace_ids, incident = open_runs(server, options.runs)
        time.sleep(_INTERVAL)  # the other jobs finish with the new runs
        usage, began = Usage(server.process), time.monotonic()
        time.sleep(rounds * _INTERVAL)
        report(f"{options.runs} open runs, and nobody asks", cost(usage, began))
        for per_process in _RUNS_PER_PROCESS:
            report(f"{per_process} in each process", load(server, trace_ids, per_process, rounds))

        stopped = server.api.post(f"{incident}/stop")
        assert stopped.json()["stopped"] == options.runs
        report("seconds to stop them all", round(stopped.elapsed.total_seconds(), 2))
        report("1 in each process, all told to stop", load(server, trace_ids, 1, 1, should_stop=True))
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
