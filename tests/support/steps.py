"""The dialects and assembly without a store, for tests of what spans are taken to mean."""

from fleetlens_analytics.runs.assemble import assemble
from fleetlens_collector.decoding import decode_spans
from fleetlens_collector.normalising import Normaliser
from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import HOUR
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings
from testkit.datasets import as_steps
from testkit.traces import START, Trace, key_values


def normalised(trace, **settings):
    payload = trace.request().SerializeToString()
    record = Record(signal=Signal.TRACES, payload=payload, items=len(trace.spans), received_at=START + HOUR)
    return Normaliser(Settings.model_validate(settings)).spans(decode_spans([record]))


def steps_of(trace, **settings):
    return as_steps(normalised(trace, **settings).steps)


def step_of(attributes, name="span", **settings):
    return steps_of(Trace().span(name, attributes), **settings)[0]


def assembled(steps, scores=(), /, **settings):
    return assemble(steps[0].trace_id, steps, scores, [], Settings.model_validate(settings), Learned())


def view_of(trace, **settings):
    read = normalised(trace, **settings)
    return assembled(as_steps(read.steps), read.scores, **settings)


def with_event(trace, name, attributes):
    """Adds an event to the latest span."""
    trace.spans[-1].events.add(name=name, time_unix_nano=trace.now, attributes=key_values(attributes))
    return trace
