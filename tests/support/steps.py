"""Runs the conventions, assembly and detectors without a store, for quick tests of what spans mean."""

from contextlib import contextmanager

from prometheus_client import REGISTRY

from fleetlens_analytics.detectors.registry import assess_run
from fleetlens_analytics.runs.assemble import assemble
from fleetlens_collector.decoding import decode_spans
from fleetlens_collector.normalising import Normaliser
from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import HOUR
from fleetlens_core.model.learned import Learned
from fleetlens_core.settings import Settings
from testkit import datasets
from testkit.datasets import as_steps
from testkit.traces import START, Trace, key_values


def normalised(trace, **settings):
    payload = trace.request().SerializeToString()
    record = Record(signal=Signal.TRACES, payload=payload, items=len(trace.spans), received_at=START + HOUR)
    return Normaliser(Settings.model_validate(settings)).spans(decode_spans([record]))


def steps_of(trace, **settings):
    return as_steps(normalised(trace, **settings).steps)


def step_of(attributes, /, name="span", **settings):
    return steps_of(Trace().span(name, attributes), **settings)[0]


def assembled(steps, scores=(), /, **settings):
    return assemble(steps[0].trace_id, steps, scores, [], Settings.model_validate(settings), Learned())


def view_of(trace, **settings):
    read = normalised(trace, **settings)
    return assembled(as_steps(read.steps), read.scores, **settings)


def views_of(traces):
    """Like `view_of` for each trace, but faster, because the traces are decoded together."""
    settings = Settings()
    read = datasets.read([trace.request().SerializeToString() for trace in traces], settings)
    return [datasets.view(trace, trace.steps, settings) for trace in read]


@contextmanager
def no_detector_errors():
    """`assess_run` only counts a detector's error, so fail the test if that count rises."""
    before = REGISTRY.get_sample_value("fleetlens_analysis_faults_total")
    yield
    assert REGISTRY.get_sample_value("fleetlens_analysis_faults_total") == before


def assessed(trace, kind, **settings):
    """Apply every detector to the open run. Return the run and its findings of one kind."""
    view = view_of(trace, **settings)
    with no_detector_errors():
        findings = assess_run(view, Settings.model_validate(settings), Learned())
    return view.run, [finding for finding in findings.values() if finding.kind == kind]


def with_event(trace, name, attributes):
    """Add an event to the latest span."""
    trace.spans[-1].events.add(name=name, time_unix_nano=trace.now, attributes=key_values(attributes))
    return trace
