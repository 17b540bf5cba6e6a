"""The demo's history, sent through the pipeline without a socket."""

from contextlib import closing
from random import Random

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from fleetlens.demo import world
from fleetlens.demo.fleet import Fleet
from fleetlens_core.clock import MINUTE

STEP = 5 * MINUTE


def play_demo(fleet, seed):
    """Send the history, which begins at the clock's time. Runs that its end cuts off stay incomplete.

    Return each planted `world.Cause` with the trace ids of the runs that it harmed.
    """
    since = fleet.clock.now()
    until = since + world.HISTORY
    exporter = InMemorySpanExporter()
    planted = {cause: set() for cause in world.Cause}
    with closing(Fleet(exporter, since, until, Random(seed))) as agents:
        for instant in range(since + STEP, until + 1, STEP):
            for cause, trace_id in agents.run_until(instant):
                planted[cause].add(trace_id)
            fleet.clock.move_to(instant)
            fleet.send(encode_spans(exporter.get_finished_spans()))
            exporter.clear()
    fleet.advance(180, every=60)
    # A session's later runs are planned when it begins, so a few lie beyond the end.
    arrived = {run.trace_id for run in fleet.runs()}
    return {cause: trace_ids & arrived for cause, trace_ids in planted.items()}
