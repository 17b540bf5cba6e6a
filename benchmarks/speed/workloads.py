"""Builds OTLP requests from many runs that are open at once.

Spans are written straight to protobuf's wire format, so that a sender can make them faster than a
receiver accepts them.
"""

import itertools
import random
import string
import struct
import time
from dataclasses import dataclass, field
from functools import cache, lru_cache

from fleetlens_core.clock import MINUTE, SECOND
from testkit.traces import key_values

AGENTS = [f"agent-{n}" for n in range(8)]
_RESULT_CHARS = 1200
_MEAN_PROMPT_CHARS = 12_000  # half the spans are tools, so a span averages about 7 kB
_WINDOW = 128_000  # of gpt-4o
_PLANTED, _FAILING, _TOOL_ERRORS = 0.01, 0.01, 0.01


@dataclass(frozen=True)
class Workload:
    content: bool
    open_runs: int = 1000
    steps: int = 20
    """Spans in each run, not counting the root."""
    runs: int | None = None
    """The total number of runs. A new run replaces each run that ends. None means no limit."""
    roots: bool = True
    spans_per_request: int = 512

    @property
    def size(self):
        return "content" if self.content else "lean"


@dataclass
class Request:
    body: bytes
    spans: int
    planted: list[tuple[str, int]] = field(default_factory=list)
    """The trace id and end time of each span in a planted run: a run built to trigger a finding."""


def requests(workload, seed=0):
    """Yield requests. The open runs take turns to send one span each, and start at different times."""
    rng = random.Random(seed)
    resource = {"service.name": "shop", "service.version": "1.0", "cloud.region": "eu-central"}
    resource = wire_field(
        1, b"".join(wire_field(1, each.SerializeToString()) for each in key_values(resource))
    )
    spans = _interleaved(workload, rng)
    while batch := list(itertools.islice(spans, workload.spans_per_request)):
        scope = wire_field(2, b"".join(span for span, _ in batch))
        yield Request(wire_field(1, resource + scope), len(batch), [mark for _, mark in batch if mark])


def _interleaved(workload, rng):
    begun, running = 0, []
    at_a_time = -(-workload.open_runs // workload.steps) if workload.roots else workload.open_runs
    while True:
        for _ in range(min(at_a_time, workload.open_runs - len(running))):
            if begun != workload.runs:
                begun += 1
                running.append(_Run(workload, rng).spans())
        if not running:
            return
        going = []
        for run in running:
            span, mark, last = next(run)
            yield span, mark
            if not last:
                going.append(run)
        running = going


class _Run:
    """Alternates model and tool calls. A planted run loops if it has content, or else fills its context."""

    def __init__(self, workload, rng):
        self._workload, self._rng = workload, rng
        self._trace_id, self._root_id = rng.randbytes(16), rng.randbytes(8)
        self._started = self._now = time.time_ns() - 3 * MINUTE
        self._planted = workload.steps >= 10 and rng.random() < _PLANTED
        self._common = _text("gen_ai.conversation.id", rng.randbytes(8).hex().encode()) + _fixed(
            ("tenant.id", f"tenant-{rng.randrange(20)}")
        )

    def spans(self):
        workload, rng = self._workload, self._rng
        calls, left = workload.steps // 2, workload.steps + workload.roots
        task = self._prose(max(200, _MEAN_PROMPT_CHARS - (calls - 1) * (_RESULT_CHARS + 250) // 2))
        history = b'[{"role":"user","parts":[{"type":"text","content":"%b"}]}' % task
        fills = self._planted and not workload.content
        for call in range(calls):
            if not (call and self._planted):
                arguments, result = b'{"document":%d}' % rng.randrange(10**6), self._prose(_RESULT_CHARS)
            call_id = b"call_" + rng.randbytes(12).hex().encode()
            tokens = 2000 + call * (_WINDOW // calls if fills else 400) + rng.randrange(200)
            reply = b'{"role":"assistant","parts":[{"type":"tool_call","id":"%b","name":"read",' % call_id
            reply += b'"arguments":%b}]}' % arguments
            left -= 2
            yield *self._call(tokens, history + b"]", b"[%b]" % reply), False
            yield *self._tool(call_id, arguments, result), not left
            if workload.content:
                history += b',%b,{"role":"tool","parts":[{"type":"tool_call_response",' % reply
                history += b'"id":"%b","response":"%b"}]}' % (call_id, result)
        yield *self._root(), True

    def _prose(self, chars):
        if not self._workload.content:
            return b""
        start = self._rng.randrange(len(corpus()) - chars)
        return corpus()[start : start + chars]

    def _call(self, tokens, history, reply):
        attributes = _fixed(
            ("gen_ai.operation.name", "chat"),
            ("gen_ai.provider.name", "openai"),
            ("gen_ai.request.model", "gpt-4o"),
            ("gen_ai.response.model", "gpt-4o-2024-08-06"),
            ("gen_ai.response.finish_reasons", ("tool_calls",)),
            ("gen_ai.usage.output_tokens", self._rng.randrange(20, 60)),
        )
        attributes += _attribute("gen_ai.usage.input_tokens", b"\x18" + _varint(tokens))
        attributes += _text("gen_ai.response.id", b"chatcmpl-" + self._rng.randbytes(12).hex().encode())
        if self._workload.content:
            attributes += _text("gen_ai.input.messages", history) + _text("gen_ai.output.messages", reply)
        return self._step(b"chat gpt-4o", attributes)

    def _tool(self, call_id, arguments, result):
        attributes = _fixed(
            ("gen_ai.operation.name", "execute_tool"),
            ("gen_ai.tool.name", "read"),
            ("gen_ai.tool.type", "function"),
        ) + _text("gen_ai.tool.call.id", call_id)
        if self._workload.content:
            attributes += _text("gen_ai.tool.call.arguments", arguments)
            attributes += _text("gen_ai.tool.call.result", result)
        if not self._planted and self._rng.random() < _TOOL_ERRORS:
            attributes += wire_field(15, wire_field(2, b"The document is locked.") + b"\x18\x02")
        return self._step(b"execute_tool read", attributes)

    def _step(self, name, rest):
        start, self._now = self._now, self._now + self._rng.randrange(SECOND, 4 * SECOND)
        return self._span(
            wire_field(2, self._rng.randbytes(8)) + wire_field(4, self._root_id), name, start, rest
        )

    def _root(self):
        agent = self._rng.choice(AGENTS)
        rest = _fixed(("gen_ai.operation.name", "invoke_agent"), ("gen_ai.agent.name", agent))
        score = _score(float(self._rng.random() >= _FAILING))
        rest += wire_field(11, struct.pack("<BQ", 0x09, self._now) + score)
        return self._span(
            wire_field(2, self._root_id), b"invoke_agent " + agent.encode(), self._started, rest
        )

    def _span(self, ids, name, start, rest):
        times = struct.pack("<BQBQ", 0x39, start, 0x41, self._now)
        span = b"".join((wire_field(1, self._trace_id), ids, wire_field(5, name), times, self._common, rest))
        return wire_field(2, span), (self._trace_id.hex(), self._now) if self._planted else None


@cache
def corpus():
    """Return text with Zipf word frequencies. A fifth of the words are numbers, names, paths or end in ".".

    Runs take random slices of it, so that no two runs share a text.
    """
    rng = random.Random(0)
    shapes = [*["{0}"] * 20, "{0}.", "{1},", "{2}", "{0}_{0}()", "src/{0}.py:{2}"]
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(5000)]
    words = [rng.choice(shapes).format(word, word.title(), rng.randrange(1000)) for word in words]
    return " ".join(rng.choices(words, [1 / rank for rank in range(1, 5001)], k=2_000_000)).encode()


@lru_cache(maxsize=2**16)
def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def wire_field(number, payload):
    return b"%c%b%b" % (number << 3 | 2, _varint(len(payload)), payload)


def _attribute(key, value):
    return wire_field(9, wire_field(1, key.encode()) + wire_field(2, value))


def _text(key, text):
    return _attribute(key, wire_field(1, text))


@cache
def _fixed(*pairs):
    return b"".join(wire_field(9, each.SerializeToString()) for each in key_values(dict(pairs)))


@cache
def _score(value):
    pairs = key_values({"gen_ai.evaluation.name": "quality", "gen_ai.evaluation.score.value": value})
    return wire_field(2, b"gen_ai.evaluation.result") + b"".join(
        wire_field(3, p.SerializeToString()) for p in pairs
    )
