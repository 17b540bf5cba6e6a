"""Measures how long alerts stop when an analytics replica is killed, with the default settings.

    python -m benchmarks.speed.takeover [--replicas 3] [--rounds 3]

Each round kills the leader, and then another replica. Right after each kill it sends a looping run in the
dead replica's slots, and times the webhook. That time includes the five seconds for which any first alert
waits, so the same is also timed with no kill. The replicas are otherwise idle.
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.speed.harness import metric
from fleetlens_core.clock import SECOND
from fleetlens_core.model.slots import Slots
from testkit.clickhouse import front
from testkit.server import Server, eventually
from testkit.traces import Trace

_CALLS = 12  # enough to confirm a loop
_SETTLE_SECONDS = 11  # replicas that have just started wait for each other, which is not what is measured


@contextmanager
def webhook():
    """Give a URL, and a list that gets the agent and the arrival time of each alert that opens."""
    pages = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if body["type"] == "incident.opened":
                pages.append((body["data"]["agent"], time.monotonic()))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", pages
        server.shutdown()


def loop_in(slots, agent):
    """Return an open run. Its service has the agent's name, because it has no root span to give that."""
    at = time.time_ns() - 2 * _CALLS * SECOND
    traces = (Trace(agent, service=agent, at=at, rng=random.Random()) for _ in itertools.count())
    trace = next(each for each in traces if slots.owns(each.id))
    for _ in range(_CALLS):
        trace.llm().tool(agent, {"q": "refund policy"}, "no results")
    return trace


def measure(directory, count, rounds):
    seconds = {"no_kill": [], "leader": [], "other": []}
    with ExitStack() as stack:
        url, pages = stack.enter_context(webhook())
        settings = {
            "clickhouse": {"url": stack.enter_context(front(directory / "front"))},
            # So that the many loops of this benchmark are not sent as one summary.
            "alerts": {"destinations": [{"type": "webhook", "url": url, "flood_after": 1000}]},
        }

        def start(name, role, **more):
            return stack.enter_context(
                Server(directory / name, {**settings, **more}, arguments=["--role", role])
            )

        replicas = [
            start(f"{n}", "analytics", analytics={"replica": n, "replicas": count}) for n in range(count)
        ]
        collector = start("collector", "collector")
        shares = [Slots.share(n, count) for n in range(count)]

        for number in range(rounds):
            for case, times in seconds.items():
                eventually(
                    lambda: (
                        [metric(each, "fleetlens_slots")[""] for each in replicas] == list(map(len, shares))
                    )
                )
                # The random part puts the kill anywhere between two renewals.
                time.sleep(_SETTLE_SECONDS + random.uniform(0, 2))
                leads = [bool(metric(each, "fleetlens_leader")[""]) for each in replicas]
                victim, agent = leads.index(case == "leader"), f"{case}-{number}"
                trace, began = loop_in(shares[victim], agent), time.monotonic()
                if case != "no_kill":
                    replicas[victim].kill()
                collector.send(trace)
                times.append(eventually(lambda agent=agent: dict(pages).get(agent), seconds=300) - began)
                if case != "no_kill":
                    replicas[victim].start()
        assert set(Counter(agent for agent, _ in pages).values()) == {1}, "an alert was sent twice"
    return {
        f"{case}_seconds": {"median": round(statistics.median(times), 1), "max": round(max(times), 1)}
        for case, times in seconds.items()
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--replicas", type=int, default=3, choices=range(2, 9))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print(
            json.dumps({**vars(arguments), **measure(Path(directory), arguments.replicas, arguments.rounds)})
        )


if __name__ == "__main__":
    main()
