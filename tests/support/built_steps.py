"""Builds steps directly, for tests of assembly. Times are in seconds."""

from fleetlens_core.clock import SECOND
from fleetlens_core.model.digest import Digest
from fleetlens_core.model.step import ErrorClass, Step, StepKind
from testkit.traces import START

NONE = None, None
OTHER = {"instrumentation": "other"}


def step(span_id, kind, start, end, parent="root", **fields):
    times = {"started_at": START + int(start * SECOND), "ended_at": START + int(end * SECOND)}
    return Step(trace_id="t", span_id=span_id, parent_span_id=parent, kind=StepKind(kind), **times, **fields)


def llm(span_id, start, end, tokens=(100, 10), **fields):
    fields = {"name": "chat", "model": "gpt-4o", **fields}
    return step(span_id, "llm", start, end, input_tokens=tokens[0], output_tokens=tokens[1], **fields)


def refused(span_id, start, end, error=ErrorClass.RATE_LIMIT, **fields):
    return llm(span_id, start, end, NONE, error=error, **fields)


def root(**fields):
    return step("root", "agent", 0, 100, parent="", **fields)


def tool(span_id, start, end, name="find", **fields):
    return step(span_id, "tool", start, end, tool=name, **fields)


def text(fingerprint):
    return Digest(fingerprint=fingerprint, chars=20)
