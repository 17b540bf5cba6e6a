"""Builds varied runs of a synthetic fleet, as OTLP."""

import random

from fleetlens_collector.record import Record, Signal
from testkit.traces import Trace

MODEL_RUNS = 2000
AGENTS = [f"agent-{n}" for n in range(12)]
SERVICES = [f"service-{n}" for n in range(3)]
_MODELS = ("gpt-4o", "gpt-4o-mini", "claude-sonnet-4-5")
_TOOLS = ("search", "read", "lookup_order", "run_tests")


def made_up_run(model_number, ids, at, size=1.0):
    """Build a run of about 8 spans.

    4% of runs fail, 1% loop, 80% are scored, and 10% have a parent span that is never exported.
    `model_number` decides everything but the ids, which come from the random generator `ids`.
    `size` scales the token counts.
    """
    rng = random.Random(model_number)
    [agent] = rng.choices(AGENTS, [1 / rank for rank in range(1, len(AGENTS) + 1)])
    node = rng.randrange(40)
    resource = {
        "service.version": "2.7.0",
        "deployment.environment.name": "production",
        "cloud.region": f"region-{node % 4}",
        "k8s.node.name": f"node-{node}",
    }
    trace = Trace(agent, service=SERVICES[AGENTS.index(agent) % 3], at=at, resource=resource, rng=ids)
    common = {
        "gen_ai.conversation.id": ids.randbytes(8).hex(),
        "gen_ai.prompt.version": f"v{rng.randrange(3)}",
        "tenant.id": f"tenant-{int(200 * rng.random() ** 3)}",
        "task.category": f"category-{rng.randrange(6)}",
    }
    model, tokens, loops = rng.choice(_MODELS), rng.randint(1000, 8000), rng.random() < 0.01

    def chat(text=None):
        known = {"gen_ai.provider.name": "cloud", "gen_ai.response.id": ids.randbytes(12).hex()}
        seconds = rng.lognormvariate(0, 0.4)
        trace.llm(
            int(tokens * size),
            int(rng.randint(20, 300) * size),
            model=model,
            text=text,
            attributes=common | known,
            seconds=seconds,
        )

    for _ in range(12 if loops else rng.randint(1, 5)):
        chat()
        document = 0 if loops else rng.randrange(10**6)
        tool = _TOOLS[0] if loops else rng.choice(_TOOLS)
        trace.tool(tool, {"document": document}, f"Document {document} is on file.", attributes=common)
        tokens += rng.randint(100, 900)
    chat(f"The answer is {rng.randrange(10**6)}.")
    scores = {"success": float(rng.random() < 0.97)} if rng.random() < 0.8 else None
    trace.root(common, error="gave up" if rng.random() < 0.04 else None, scores=scores)
    if rng.random() < 0.1:
        trace.spans[-1].parent_span_id, trace.spans[-1].flags = ids.randbytes(8), 0x300
    return trace


def record(trace, spans, now):
    payload = trace.request(spans).SerializeToString()
    return Record(signal=Signal.TRACES, payload=payload, items=len(spans), received_at=now)
