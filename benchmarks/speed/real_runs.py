"""Builds OTLP requests from public runs, paced as a live fleet would send them.

There are fewer public runs than open ones, so each is used many times. Every copy gets its own ids, and its
own white space at the end of each text. A cache of texts then helps only within a run, as in a real fleet.
"""

import gzip
import json
import random
import struct
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import NamedTuple

from benchmarks.speed.workloads import Request, wire_field
from fleetlens_collector.otlp.parse import parse_request
from fleetlens_collector.record import Signal
from fleetlens_core.clock import SECOND
from fleetlens_core.settings.intake import LimitSettings
from testkit import backend, datasets

SETS = ("context_miniswe", "tau2_retail")
_REQUEST_EVERY = SECOND // 10  # as from a gateway Collector that batches the fleet's spans
_SPANS_PER_BULK_REQUEST = 512

# These mark where a copy's white space goes. In a JSON string, each character of it takes two bytes.
_SALT, _SALT_IN_JSON = "<plain-salt>", "<salt-in-a-JSON-string->"
_SALTED = ("gen_ai.tool.call.id", "gen_ai.tool.call.arguments", "gen_ai.tool.call.result")
_MESSAGES = ("gen_ai.input.messages", "gen_ai.output.messages")


class _Template(NamedTuple):
    resource: bytes
    spans: list[bytes]
    """In order of end, without ids or times. The root is last, and is the parent of the others."""


class _Copy(NamedTuple):
    template: _Template
    begins: int
    gap: int
    trace_id: bytes
    id_prefix: bytes
    salt: str


class Span(NamedTuple):
    ends: int
    """In nanoseconds from the moment when the fleet is first watched."""
    run: _Copy
    index: int


@dataclass(frozen=True)
class Fleet:
    open_runs: int = 3000
    seconds_per_span: int = 3

    def spans(self, seconds, seed=0):
        """Return every span that ends before `seconds`, in order of end.

        At time 0 the fleet is in its steady state, with runs of every age. A new run replaces each that ends.
        """
        rng, templates, gap = random.Random(seed), _templates(), self.seconds_per_span * SECOND
        spans = []
        # A run that is open at a given moment is more likely to be a long one.
        for first in rng.choices(templates, [len(each.spans) for each in templates], k=self.open_runs):
            template, begins = first, -rng.randrange(len(first.spans) * gap)
            while begins < seconds * SECOND:
                spans += _copy(template, begins, gap, rng)
                template, begins = rng.choice(templates), begins + len(template.spans) * gap
        return sorted((span for span in spans if span.ends < seconds * SECOND), key=lambda span: span.ends)

    def finished_spans(self, seed=1):
        """Return the spans of one copy of each run, all of which end before time 0."""
        rng, gap = random.Random(seed), self.seconds_per_span * SECOND
        return [span for each in _templates() for span in _copy(each, -(len(each.spans) + 1) * gap, gap, rng)]


def in_bulk(spans, real_time):
    """Yield large requests. `real_time` converts a time such as `Span.ends` to a timestamp."""
    for at in range(0, len(spans), _SPANS_PER_BULK_REQUEST):
        yield _request(spans[at : at + _SPANS_PER_BULK_REQUEST], real_time)


def paced(spans, real_time):
    """Yield a request for each tenth of a second."""
    for _, group in groupby(spans, key=lambda span: span.ends // _REQUEST_EVERY):
        yield _request(list(group), real_time)


def _copy(template, begins, gap, rng):
    salt = "".join(rng.choices("\t\n\r", k=len(_SALT)))
    run = _Copy(template, begins, gap, rng.randbytes(16), rng.randbytes(6), salt)
    return [Span(begins + (index + 1) * gap, run, index) for index in range(len(template.spans))]


def _request(spans, real_time):
    by_resource = defaultdict(list)
    for span in spans:
        by_resource[span.run.template.resource].append(_encode(span, real_time))
    parts = (resource + wire_field(2, b"".join(own)) for resource, own in by_resource.items())
    return Request(b"".join(wire_field(1, part) for part in parts), len(spans))


def _encode(span, real_time):
    run, root = span.run, len(span.run.template.spans) - 1
    ids = wire_field(1, run.trace_id) + wire_field(2, run.id_prefix + span.index.to_bytes(2))
    if span.index != root:
        ids += wire_field(4, run.id_prefix + root.to_bytes(2))
    starts = run.begins if span.index == root else span.ends - run.gap + SECOND // 100
    times = struct.pack("<BQBQ", 0x39, real_time(starts), 0x41, real_time(span.ends))
    rest = run.template.spans[span.index].replace(_SALT.encode(), run.salt.encode())
    rest = rest.replace(_SALT_IN_JSON.encode(), json.dumps(run.salt)[1:-1].encode())
    return wire_field(2, ids + times + rest)


@cache
def _templates():
    found = []
    for name in SETS:
        with gzip.open(datasets.folder("runs", name) / "traces.jsonl.gz") as lines:
            for line in lines:
                payload = parse_request(Signal.TRACES, line, json=True, limits=LimitSettings()).payload
                found.append(_template(backend.Request.FromString(payload)))
    return found


def _template(request):
    spans = backend.spans_of(request)
    spans.sort(key=lambda span: (not span.parent_span_id, span.end_time_unix_nano))
    for span in spans:
        for name in ("trace_id", "span_id", "parent_span_id", "start_time_unix_nano", "end_time_unix_nano"):
            span.ClearField(name)
        for event in span.events:
            event.ClearField("time_unix_nano")
        for attribute in span.attributes:
            if attribute.key in _SALTED:
                attribute.value.string_value += _SALT
            elif attribute.key in _MESSAGES:
                attribute.value.string_value = _salted_messages(attribute.value.string_value)
    resource = wire_field(1, request.resource_spans[0].resource.SerializeToString())
    return _Template(resource, [span.SerializeToString() for span in spans])


def _salted_messages(text):
    messages = json.loads(text)
    for part in (part for message in messages for part in message["parts"]):
        for key in ("id", "content", "response"):
            if isinstance(part.get(key), str):
                part[key] += _SALT_IN_JSON
    return json.dumps(messages, ensure_ascii=False, separators=(",", ":"))
