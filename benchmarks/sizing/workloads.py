"""Requests from many runs that are open at once."""

import itertools
import json
import random
import string
import time
from dataclasses import dataclass

from tests.support.traces import Trace

_WORDS = 5000
_CORPUS_WORDS = 2_000_000
_RESULT_CHARS = 1200
_MEAN_PROMPT_CHARS = 11_000  # half the spans are tools, so a span averages about 7 kB


@dataclass(frozen=True)
class Workload:
    content: bool
    open_runs: int
    steps: int
    """In each run, besides its root."""
    waves: int = 1
    """How many times the open runs finish and are replaced. With 0 they stay open."""
    spans_per_request: int = 512

    @property
    def runs(self):
        return self.open_runs * max(self.waves, 1)

    @property
    def spans(self):
        return self.runs * (self.steps + bool(self.waves))

    def __str__(self):
        size = "content" if self.content else "lean"
        runs = f"{self.open_runs:,} at once" if self.waves else f"{self.open_runs:,} left open"
        return f"{size}, {runs}, {self.steps} steps each, {self.spans_per_request} a request"


class Prose:
    """Words with Zipf's frequencies, cut at random, so that no two runs share a text."""

    def __init__(self, rng):
        words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(_WORDS)]
        weights = [1 / rank for rank in range(1, _WORDS + 1)]
        self._corpus, self._rng = " ".join(rng.choices(words, weights, k=_CORPUS_WORDS)), rng

    def __call__(self, chars):
        start = self._rng.randrange(len(self._corpus) - chars)
        return self._corpus[start : start + chars]


def _spans(workload, rng, prose):
    """One run's spans, each made when it is asked for."""
    trace = Trace(f"agent-{rng.randrange(8)}", at=time.time_ns() - 600 * 10**9, rng=rng)
    calls = workload.steps // 2
    task = prose(max(200, _MEAN_PROMPT_CHARS - (calls - 1) * (_RESULT_CHARS + 250) // 2)) if prose else ""
    history = [{"role": "user", "parts": [{"type": "text", "content": task}]}]
    common = {"gen_ai.conversation.id": rng.randbytes(8).hex(), "tenant.id": f"tenant-{rng.randrange(20)}"}
    for call in range(calls):
        call_id, arguments = f"call_{rng.randbytes(8).hex()}", {"document": rng.randrange(10**6)}
        reply = {"role": "assistant", "parts": [{"type": "tool_call", "id": call_id, "name": "read"}]}
        reply["parts"][0]["arguments"] = arguments
        result = prose(_RESULT_CHARS) if prose else None
        known = {
            "gen_ai.response.id": rng.randbytes(12).hex(),
            "gen_ai.response.finish_reasons": ["tool_calls"],
        }
        if prose:
            known |= {
                "gen_ai.input.messages": json.dumps(history),
                "gen_ai.output.messages": json.dumps([reply]),
            }
            answer = {"type": "tool_call_response", "id": call_id, "response": result}
            history += [reply, {"role": "tool", "parts": [answer]}]
        yield trace.llm(2000 + 400 * call + rng.randrange(200), attributes=common | known).spans.pop()
        tool = common | {"gen_ai.tool.call.id": call_id}
        yield trace.tool("read", arguments if prose else None, result, attributes=tool).spans.pop()
    if workload.waves:
        yield trace.root(common, scores={"quality": float(rng.random() < 0.98)}).spans.pop()


def requests(workload, seed=0):
    """Every open run takes a step before any takes its next."""
    rng = random.Random(seed)
    prose = Prose(rng) if workload.content else None
    envelope = Trace(resource={"service.version": "1.0", "cloud.region": "eu-central"})
    for _ in range(max(workload.waves, 1)):
        runs = [_spans(workload, rng, prose) for _ in range(workload.open_runs)]
        spans = (next(run) for _ in range(workload.steps + bool(workload.waves)) for run in runs)
        while batch := list(itertools.islice(spans, workload.spans_per_request)):
            yield envelope.request(batch).SerializeToString()
