"""Counts how often the tracker assembles each step of one long, healthy run.

The run sends a span every second, on a simulated clock, far past its agent's 99th percentile. A busy
tracker has no budget left for routine revisions. An idle one spends it on keeping this run's summary current.
"""

import json
import tempfile
from contextlib import closing
from pathlib import Path

from prometheus_client import REGISTRY

from benchmarks.speed.workloads import corpus
from fleetlens.replay.simulation import Simulation
from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import SECOND, SimulatedClock
from fleetlens_core.model.norm import NORMS, Norm, Quantiles
from fleetlens_core.queries.learned import learn
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import TRACKER
from fleetlens_core.store.migrations import migrate
from testkit.traces import START, Trace

_STEPS = 3000
_USUAL = Quantiles(p50=20, p90=100, p99=600)  # calls. A smaller norm would make the run a runaway.
_PAGE_CHARS = 400
_ASSEMBLED = "fleetlens_assembled_steps_total"


def times_assembled(**analytics):
    trace = Trace(service="support")
    for page in range(_STEPS // 2):
        text = corpus()[page * _PAGE_CHARS : (page + 1) * _PAGE_CHARS].decode()
        trace.llm(2000 + 20 * page).tool("read", {"page": page}, text)
    trace.root()
    with tempfile.TemporaryDirectory() as directory:
        settings, clock = Settings(data_dir=Path(directory), analytics=analytics), SimulatedClock(START)
        with closing(Store(settings, clock)) as store:
            migrate(store, settings)
            learn(store, NORMS, {trace.agent: Norm(runs=1000, llm_calls=_USUAL, tool_calls=_USUAL)})
            simulation = Simulation(settings, store)
            simulation.jobs[:] = [job for job in simulation.jobs if job.name == TRACKER]
            before = REGISTRY.get_sample_value(_ASSEMBLED)
            for span in trace.spans:
                body = trace.request([span]).SerializeToString()
                clock.move_to(span.end_time_unix_nano)
                simulation.load(
                    [Record(signal=Signal.TRACES, payload=body, items=1, received_at=clock.now())]
                )
                simulation.run_at(clock.now() + SECOND // 10)
            simulation.finish()
            stored = store.rows("SELECT state, spans, finding_kinds FROM runs")
            assert stored == [("complete", len(trace.spans), [])], stored
    return round((REGISTRY.get_sample_value(_ASSEMBLED) - before) / len(trace.spans), 2)


if __name__ == "__main__":
    figures = {"busy": times_assembled(routine_steps_per_second=1), "idle": times_assembled()}
    print(json.dumps({"case": f"one run of {_STEPS:,} steps", "times a step is assembled": figures}))
