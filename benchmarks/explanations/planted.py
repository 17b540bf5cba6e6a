"""Writes simulated incidents with a known cause, in the layout that `__main__.py` reads.

Each case is an agent of its own, with random tools, workflows, sizes and rates. To mislead the explanation,
every agent has errors, refusals and a hard task category that fail runs at all times, and every incident
comes with harmless changes: a new step, a new attribute, or an error that a retry fixes.
"""

import json
import random
from base64 import b64decode
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict

from fleetlens_core.clock import SECOND
from testkit.traces import START, Trace

KINDS = TOOL_ERROR, SKIPPED_STEP, REFUSALS, TENANT, NOTHING = (
    "tool error",
    "skipped step",
    "refusals",
    "one tenant's input",
    "nothing in the traces",
)

_TOOLS = [
    f"{verb}_{noun}"
    for verb in ("get", "check", "update", "find")
    for noun in ("order", "stock", "user", "plan")
]
_ERRORS = (
    ("ValueError", "invalid date '{n}/13/2026' in field start"),
    ("KeyError", "'sku_{n}' is not in the catalogue"),
    ("ValidationError", "amount must be an integer, got {n}.5"),
    ("PermissionError", "account {n:x} may not use this operation"),
)
_REFUSALS = (
    "I'm sorry, but I can't help with that request.",
    "I cannot assist with this. Please contact support.",
    "Sorry, I am not able to help with request {n}.",
    "That falls outside my remit, so I will leave it there.",
)


@dataclass
class _Agent:
    kind: str
    rng: random.Random

    def __post_init__(self) -> None:
        rng = self.rng
        self.target, self.flaky, self.optional, self.harmless, *others = rng.sample(_TOOLS, 10)
        self.workflows = {name: rng.sample(others, rng.randint(1, 2)) for name in ("easy", "usual", "hard")}
        for name in rng.sample(list(self.workflows), rng.randint(2, 3)):
            self.workflows[name].insert(rng.randint(0, 1), self.target)
        self.tenants = [f"tenant-{n}" for n in range(rng.randint(4, 7))]
        self.tenant = rng.choice(self.tenants)
        self.error, self.usual_error = rng.sample(_ERRORS, 2)
        self.failure = rng.uniform(0.03, 0.1)
        self.rollout = 1 if self.kind == TENANT else rng.choice((0.6, 1))
        self.has_release = self.rollout < 1 or rng.random() < (0.3 if self.kind == TENANT else 0.7)
        self.reach = 1 if self.kind == TENANT else rng.uniform(0.35, 0.6)
        self.harm = rng.uniform(0.75, 0.95)
        self.decoys = {name: rng.choice((0, 0.5, 1)) for name in ("step", "attribute", "retry")}

    def expected(self) -> dict[str, str] | None:
        return {
            TOOL_ERROR: {"kind": "error", "name": self.target, "value": self.error[0]},
            SKIPPED_STEP: {"kind": "missing_step", "name": self.target},
            REFUSALS: {"kind": "symptom", "name": "refusal"},
            TENANT: {"kind": "dimension", "name": "tenant", "value": self.tenant},
        }.get(self.kind)

    def run(self, at: int, session: str, tenant: str, *, after_onset: bool) -> Trace:
        rng, n = self.rng, self.rng.randrange(10, 10**6)
        changed = after_onset and rng.random() < self.rollout
        category = rng.choice(list(self.workflows))
        steps = (
            self.workflows[category]
            + [self.optional] * (rng.random() < 0.4)
            + [self.flaky] * (rng.random() < 0.5)
        )
        exposed = {
            TOOL_ERROR: self.target in steps,
            SKIPPED_STEP: self.target in steps,
            TENANT: tenant == self.tenant,
        }
        hit = self.kind if changed and exposed.get(self.kind, True) and rng.random() < self.reach else None
        decoys = {name for name, share in self.decoys.items() if changed and rng.random() < share}
        fails = rng.random() < self.failure * (2.5 if category == "hard" else 1) or bool(
            hit and rng.random() < self.harm
        )
        reply = f"Here is the answer for order {n}."
        if hit == REFUSALS or rng.random() < 0.02:
            steps, fails, reply = steps[: rng.randint(0, 1)], True, rng.choice(_REFUSALS).format(n=n)

        trace = Trace("assistant", at=at, rng=rng, resource={"cloud.region": rng.choice(("eu", "us"))})
        asked = [{"role": "user", "parts": [{"type": "text", "content": f"Please deal with order {n}."}]}]
        if "step" in decoys:
            trace.tool(self.harmless, {"id": n}, {"cached": n})
        for tool in steps:
            if tool == self.target and hit == SKIPPED_STEP:
                continue
            planted = tool == self.target and hit == TOOL_ERROR
            if planted or (tool == self.flaky and rng.random() < 0.08):
                name, message = self.error if planted else self.usual_error
                trace.tool(tool, {"id": n}, error=message.format(n=n), attributes={"error.type": name})
                if fails := fails or not planted:
                    reply = rng.choice((reply, "I was unable to complete the task."))
                    break
            elif tool == self.flaky and "retry" in decoys:
                trace.tool(tool, {"id": n}, error="connection reset by peer")
            trace.tool(tool, {"id": n}, rng.choice(({"id": n, "state": "open"}, "ok")))
        trace.llm(
            rng.randint(900, 1100), 30, text=reply, attributes={"gen_ai.input.messages": json.dumps(asked)}
        )
        attributes = {
            "gen_ai.conversation.id": session,
            "gen_ai.agent.version": "v2" if changed and self.has_release else "v1",
            "task.category": category,
            "tenant.id": tenant,
            "app.channel": rng.choice(("web", "mobile", "mail")),
            "app.layout": "new" if "attribute" in decoys else "old",
        }
        return trace.root(attributes, scores={"success": float(not fails)})

    def runs(self) -> Iterator[Trace]:
        rng = self.rng
        before, after = rng.randint(450, 550), rng.randint(350, 450) * (1 + (self.kind == TENANT))
        session = tenant = ""
        for number in range(before + after):
            if not session or rng.random() < 0.7:
                session, tenant = f"session-{number}", rng.choice(self.tenants)
            yield self.run(START + number * 6 * SECOND, session, tenant, after_onset=number >= before)


def write_case(folder: Path, kind: str, seed: str) -> None:
    agent = _Agent(kind, random.Random(seed))
    folder.mkdir(parents=True)
    (folder / "expected.json").write_text(json.dumps({"kind": kind, "cause": agent.expected()}))
    (folder / "traces.jsonl").write_text("".join(json.dumps(_as_json(each)) + "\n" for each in agent.runs()))


def _as_json(trace: Trace) -> dict[str, Any]:
    request = MessageToDict(trace.request(), use_integers_for_enums=True)
    for span in request["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        span.update({key: b64decode(span[key]).hex() for key in span if key.endswith("Id")})
    return request
