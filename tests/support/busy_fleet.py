"""A fleet that has been in use for hours: it has rows in every table, and work that is not finished.

It is driven only through OTLP requests and the API, so that any release can play it.
"""

import json
import random
import time
from contextlib import contextmanager

from fleetlens_analytics.alerts.notifier import Notifier
from fleetlens_analytics.sampling.forwarding.job import Forwarder
from fleetlens_core.clock import MINUTE, SECOND
from testkit.api import api_client, every_item
from testkit.backend import Backend
from testkit.traces import Trace
from tests.support.fleet import Fleet
from tests.support.receiver import Receiver


@contextmanager
def destinations():
    """Gives a pager and a trace back end that record what they are sent, and settings that name them."""
    with Receiver() as pager, Backend("http") as backend:
        values = {
            "public_url": "https://fleetlens.example.com",
            "sampling": {"hot_window": "1h"},
            "alerts": {"destinations": [{"name": "pager", "type": "webhook", "url": pager.url}]},
            "forwarding": {"destinations": [{"endpoint": backend.endpoint, "protocol": "http"}]},
        }
        yield pager, backend, values


def pages(pager):
    """What the pager has accepted, as sorted pairs of a subject or kind, and an event."""
    sent = (each.json for each in pager.accepted)
    return sorted([each["data"]["subject"] or each["data"]["kind"], each["type"]] for each in sent)


class BusyFleet(Fleet):
    """Also delivers notifications and forwards kept traces."""

    def __init__(self, settings, store, pager):
        super().__init__(settings, store)
        self.pager, self.api = pager, api_client(self)
        self._rng = random.Random(1)

    def restart(self):
        super().restart()
        self._notifier = Notifier(self.settings, self.store)
        self._forwarder = Forwarder(self.settings, self.store)
        self._forwarder.tick()

    def advance(self, seconds, *, every=None):
        super().advance(seconds, every=every)
        while self._forwarder.tick():
            pass
        self._notifier.tick()
        while self._notifier.busy:
            time.sleep(0.005)
            self._notifier.tick()
        self._notifier.tick()

    def trace(self, agent="support", *, ago=30, **options):
        return Trace(agent, service=agent, at=self.clock.now() - ago * SECOND, rng=self._rng, **options)

    def loop(self, tool, runs=6):
        """Open runs that repeat one call, enough of them for a page."""
        traces = [self.trace(f"{tool}-agent") for _ in range(runs)]
        for trace in traces:
            for _ in range(12):
                trace.llm().tool(tool, {"q": "refund policy"}, "no results")
        return traces

    def post(self, path, **body):
        reply = self.api.post(f"/api/v1/{path}", json=body)
        assert reply.is_success, reply.text
        return reply.json()

    def incident(self, tool):
        return next(
            each["id"] for each in every_item(self.api, "/api/v1/incidents") if each["subject"] == tool
        )

    def play(self):
        """Afterwards `open_runs` lack their roots, the pager is down, and one page is waiting for it."""
        self._roll_out_a_bad_prompt()
        self._send_odd_runs()
        self._respond_to_incidents()
        self.pager.status = 503
        self.open_runs = self.loop("stock")
        self.send(*self.open_runs)
        self.advance(40, every=20)

    def _roll_out_a_bad_prompt(self):
        for wave in range(8):
            self.clock.move_to(self.clock.now() + 12 * MINUTE)
            traces = []
            for number in range(50):
                bad = wave >= 6 and number % 2 == 0
                labels = {
                    "gen_ai.prompt.version": "v2" if bad else "v1",
                    "gen_ai.conversation.id": f"session-{wave}-{number // 2}",
                    "tenant.id": f"tenant-{number % 3}",
                }
                passed = self._rng.random() < (0.05 if bad else 0.95)
                trace = self.trace(ago=300 - 5 * number).llm(1000 + number)
                traces.append(trace.root(labels, scores={"success": float(passed)}))
            self.send(*traces)
            self.advance(60)
        self.advance(120, every=60)

    def _send_odd_runs(self):
        response = {"gen_ai.response.id": "response-1"}
        graded = self.trace().llm(text="Grüße, 'friend' <b>", attributes=response).root()
        copy = self.trace().llm(attributes=response, parent="")
        erased = self.trace().llm().root({"tenant.id": "leaving"})
        failed = self.trace().llm().tool("shell", {}, error="Connection refused").root(error="Gave up")
        session = {"gen_ai.conversation.id": "long"}
        filling = [self.trace(ago=30 - 3 * n).llm(30_000 * n).root(session) for n in range(1, 5)]
        full = self.trace().llm(100_000).llm(125_000).llm(error="maximum context length is 128000 tokens")
        task = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Add two and two."}]}])
        leak = [
            self.trace("solver", ago=ago)
            .llm(attributes={"gen_ai.input.messages": task})
            .root({"dataset.split": split, "task.id": "sum"})
            for ago, split in ((30, "train"), (20, "test"))
        ]
        self.send(graded, copy, erased, failed, *filling, full.root(), *leak)
        self.graded = graded
        self.post("scores", trace_id=graded.id, name="helpful", value=0.25)
        self.post("scores", response_id="response-1", name="polite", value=1)
        self.post(f"traces/{graded.id}/pin")
        self.advance(80, every=40)
        self.erasure = self.post("erasures", tenant="leaving")["id"]

    def _respond_to_incidents(self):
        traces = [trace.root() for tool in ("search", "refund", "lookup") for trace in self.loop(tool)]
        self.send(*traces)
        self.advance(40, every=20)
        self.post(f"incidents/{self.incident('search')}/acknowledge", author="Ada", note="Looking.")
        self.post(f"incidents/{self.incident('refund')}/close", author="Ada", note="Fixed the tool.")
        self.post(f"incidents/{self.incident('lookup')}/silence", duration="4h", note="Known.")
        self.post("silences", agent="solver", duration="1d", author="Grace")
        regression = every_item(self.api, "/api/v1/findings", kind="cohort_regression")[0]
        self.post(f"findings/{regression['id']}/accept")
        self.advance(120, every=60)
