"""The demo's history, sent through the pipeline without a socket."""

from contextlib import closing
from random import Random

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from fleetlens.demo import world
from fleetlens.demo.fleet import Fleet
from fleetlens.replay.simulation import Simulation
from fleetlens_collector.otlp.parse import parse_request
from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import MINUTE, SECOND, SimulatedClock
from fleetlens_core.queries.summaries.totals import all_run_keys
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

STEP = 5 * MINUTE
_LIVE = 30 * MINUTE
_MINUTES_TO_SETTLE = 3


def send_history(
    settings: Settings, store: Store, simulation: Simulation, seed: int, live_step: int = STEP
) -> dict[world.Cause, set[str]]:
    """Send the history, which begins at the clock's time. Runs that its end cuts off stay incomplete.

    The last half hour is sent in batches of `live_step`. With a short one, runs are seen while they are open.
    Return each planted cause with the trace ids of the runs that it harmed.
    """
    clock = store.clock
    assert isinstance(clock, SimulatedClock)
    since = clock.now()
    until = since + world.HISTORY
    exporter = InMemorySpanExporter()
    planted: dict[world.Cause, set[str]] = {cause: set() for cause in world.Cause}
    with closing(Fleet(exporter, since, until, Random(seed))) as agents:
        for instant in (
            *range(since + STEP, until - _LIVE, STEP),
            *range(until - _LIVE, until + 1, live_step),
        ):
            for cause, trace_id in agents.run_until(instant):
                planted[cause].add(trace_id)
            clock.move_to(instant)
            body = encode_spans(exporter.get_finished_spans()).SerializeToString()
            exporter.clear()
            parsed = parse_request(Signal.TRACES, body, json=False, limits=settings.limits)
            simulation.load(
                [
                    Record(
                        signal=Signal.TRACES, payload=parsed.payload, items=parsed.items, received_at=instant
                    )
                ]
            )
            simulation.run_at(instant + 2 * SECOND)
    for _ in range(_MINUTES_TO_SETTLE):
        simulation.run_at(clock.now() + MINUTE)
    # A session's later runs are planned when it begins, so a few lie beyond the end.
    arrived = {trace_id for trace_id, _ in all_run_keys(store)}
    return {cause: trace_ids & arrived for cause, trace_ids in planted.items()}
