"""An agent whose second prompt goes wrong in a way that the test chooses, and the incident about it."""

import itertools
import json
import random

import msgspec

from fleetlens_core.clock import SECOND
from fleetlens_core.model.incident import Incident, Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries import incidents
from testkit.traces import Trace

INCIDENT_ID = "1" * 32
ERROR = "invalid date '{n}/13/2026' in <b>start</b>"


class Shop:
    """One run in ten fails for no visible reason. A fault hits every second run, and fails it."""

    def __init__(self, fleet):
        self.fleet = fleet
        self.hit = []
        """The traces that had a fault."""
        self._numbers = itertools.count()
        self._rng = random.Random(1)

    def serve(self, version, runs=100, fault=None, **options):
        at = self.fleet.clock.now()
        traces = [self._run(at + n * 6 * SECOND, version, fault, **options) for n in range(runs)]
        self.fleet.advance(runs * 6 + 10)
        self.fleet.send(*traces)
        self.fleet.advance(60, every=30)

    def break_with(self, fault, **options):
        """Serve `v1`, then a faulty `v2`, and store the incident that the cohort scan would lead to."""
        self.serve("v1")
        onset = self.fleet.clock.now()
        self.serve("v2", fault=fault, **options)
        now = self.fleet.clock.now()
        self.incident = Incident(
            id=INCIDENT_ID,
            kind=Kind.COHORT_REGRESSION,
            cause="",
            sequence=1,
            title="Prompt v2 cut success",
            severity=Severity.WARNING,
            agent="support",
            cohort={"prompt_version": "v2"},
            metric="score:success",
            standing=True,
            started_at=onset,
            opened_at=now - SECOND,
            last_seen=now,
        )
        return self.change_incident()

    def change_incident(self, **fields):
        self.incident = msgspec.structs.replace(self.incident, version=self.incident.version + 1, **fields)
        incidents.insert(self.fleet.store, [self.incident])
        return self.incident

    def _run(self, at, version, fault, *, new_step=False, scored=True, always=False):
        n = next(self._numbers)
        fault = fault if always or n % 2 else None
        trace = Trace(at=at, rng=self._rng)
        if fault:
            self.hit.append(trace)
        if new_step:
            trace.tool("warm_cache", {"id": n}, {"cached": n})
        if fault == "abort":
            trace.tool("check_stock", {"id": n}, error="the catalogue is locked")
        elif fault != "skip":
            trace.tool("check_stock", {"id": n}, {"left": n})
        if fault == "error":
            trace.tool("book", {"id": n}, error=ERROR.format(n=n), attributes={"error.type": "ValueError"})
        elif fault == "exception":
            trace.tool("book", {"id": n}, {"booking": n})
            event = trace.spans[-1].events.add(name="exception", time_unix_nano=trace.now)
            event.attributes.add(key="exception.type").value.string_value = "KeyError"
        elif fault != "abort":
            trace.tool("book", {"id": n}, "[removed]" if fault == "blank" else {"booking": n})
        asked = [{"role": "user", "parts": [{"type": "text", "content": f"Please book order {n}."}]}]
        reply = "I'm sorry, but I can't help with that." if fault == "refusal" else f"Order {n} is in hand."
        trace.llm(text=reply, attributes={"gen_ai.input.messages": json.dumps(asked)})
        attributes = {
            "cloud.region": "eu" if always or n % 3 else "us",
            "app.build": version,
            "gen_ai.prompt.version": version,
            "gen_ai.conversation.id": f"session-{n}",
            "user.id": f"user-{n % 20}",
            "tenant.id": "acme" if fault == "tenant" else self._rng.choice(("bolt", "core")),
            "app.locale": "tr-TR" if fault == "attribute" else "en-GB",
        }
        return trace.root(
            attributes, scores={"success": float(not fault and n % 10 != 0)} if scored else None
        )
