"""Builders for OTLP traces in the GenAI conventions.

trace = Trace(agent="support")
trace.llm(1000, 20).tool("search", {"q": "returns"}, "30 days").llm(1200, 50).root()
fleet.send(trace)
"""

import json
import random

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue, KeyValueList
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from fleetlens_core.clock import SECOND

START = 1_767_225_600 * SECOND  # 2026-01-01T00:00:00Z

_RANDOM = random.Random(0)


def any_value(value):
    if isinstance(value, AnyValue):
        return value
    if isinstance(value, list | tuple):
        return AnyValue(array_value=ArrayValue(values=[any_value(each) for each in value]))
    if isinstance(value, dict):
        return AnyValue(kvlist_value=KeyValueList(values=key_values(value)))
    field = {bool: "bool", int: "int", float: "double", bytes: "bytes", str: "string"}[type(value)]
    return AnyValue(**{f"{field}_value": value})


def key_values(attributes):
    return [KeyValue(key=k, value=any_value(v)) for k, v in attributes.items() if v is not None]


def _text(value):
    return value if value is None or isinstance(value, str) else json.dumps(value)


class Trace:
    """Each span starts where the last ended, under the root unless given a `parent`."""

    def __init__(self, agent="support", *, service="shop", at=START, resource=None, rng=_RANDOM):
        self._rng = rng
        self.id = rng.randbytes(16).hex()
        self.root_id = rng.randbytes(8).hex()
        self.agent = agent
        self.resource = {"service.name": service, **(resource or {})}
        self.started = self.now = at
        self.spans = []

    @property
    def last_id(self):
        return self.spans[-1].span_id.hex()

    def span(self, name, attributes=None, *, seconds=1, error=None, parent=None, span_id=None, start=None):
        start = self.now if start is None else start
        end = start + int(seconds * SECOND)
        self.now = max(self.now, end)
        self.spans.append(
            Span(
                trace_id=bytes.fromhex(self.id),
                span_id=bytes.fromhex(span_id) if span_id else self._rng.randbytes(8),
                parent_span_id=bytes.fromhex(self.root_id if parent is None else parent),
                name=name,
                start_time_unix_nano=start,
                end_time_unix_nano=end,
                attributes=key_values(attributes or {}),
                status=Status(code=Status.STATUS_CODE_ERROR, message=error) if error else None,
            )
        )
        return self

    def llm(self, tokens_in=1000, tokens_out=20, *, model="gpt-4o", text=None, attributes=None, **span):
        reply = text and [{"role": "assistant", "parts": [{"type": "text", "content": text}]}]
        known = {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": model,
            "gen_ai.usage.input_tokens": None if span.get("error") else tokens_in,
            "gen_ai.usage.output_tokens": None if span.get("error") else tokens_out,
            "gen_ai.output.messages": _text(reply),
        }
        return self.span(f"chat {model}", {**known, **(attributes or {})}, **span)

    def tool(self, name, arguments=None, result=None, *, attributes=None, **span):
        known = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.arguments": _text(arguments),
            "gen_ai.tool.call.result": _text(result),
        }
        return self.span(f"execute_tool {name}", {**known, **(attributes or {})}, **span)

    def root(self, attributes=None, *, error=None, scores=None):
        known = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": self.agent}
        self.span(
            f"invoke_agent {self.agent}",
            {**known, **(attributes or {})},
            error=error,
            parent="",
            span_id=self.root_id,
            start=self.started,
            seconds=(self.now - self.started) / SECOND,
        )
        for name, value in (scores or {}).items():
            score = {"gen_ai.evaluation.name": name, "gen_ai.evaluation.score.value": value}
            self.spans[-1].events.add(
                name="gen_ai.evaluation.result", time_unix_nano=self.now, attributes=key_values(score)
            )
        return self

    def request(self, spans=None):
        """An export request with the given spans, or all so far."""
        request = ExportTraceServiceRequest()
        resource_spans = request.resource_spans.add()
        resource_spans.resource.attributes.extend(key_values(self.resource))
        resource_spans.scope_spans.add().spans.extend(self.spans if spans is None else spans)
        return request
