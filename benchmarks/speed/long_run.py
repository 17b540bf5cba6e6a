"""Counts how often the tracker assembles each step of one long, healthy run.

The run sends a span every second, on a simulated clock, far past its agent's 99th percentile. A busy tracker
also gets a short, finished run every second, and has a budget for routine revisions that those runs use up.
An idle one spends the default budget on keeping the long run's summary current.
Without content, the run calls its tools in no fixed order, because a fixed one would count as a loop.
"""

import json
import random
import tempfile
from contextlib import closing
from pathlib import Path

from prometheus_client import REGISTRY

from benchmarks.speed.past_runs import record
from benchmarks.speed.workloads import corpus
from fleetlens.replay.simulation import Simulation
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
_TOOLS = ("read", "edit", "test", "search", "list")
_BUSY = {"routine_steps_per_second": 10}
_ASSEMBLED = "fleetlens_assembled_steps_total"


def times_assembled(trace, *, busy):
    other_steps = 0
    with tempfile.TemporaryDirectory() as directory:
        settings = Settings(data_dir=Path(directory), analytics=_BUSY if busy else {})
        with closing(Store(settings, clock := SimulatedClock(START))) as store:
            migrate(store, settings)
            learn(store, NORMS, {trace.agent: Norm(runs=1000, llm_calls=_USUAL, tool_calls=_USUAL)})
            simulation = Simulation(settings, store)
            simulation.jobs[:] = [job for job in simulation.jobs if job.name == TRACKER]
            before = REGISTRY.get_sample_value(_ASSEMBLED)
            for span in trace.spans:
                clock.move_to(span.end_time_unix_nano)
                others = [Trace("other", at=clock.now() - SECOND).llm().root()] if busy else []
                other_steps += sum(len(each.spans) for each in others)
                simulation.load(
                    [
                        record(trace, [span], clock.now()),
                        *(record(each, each.spans, clock.now()) for each in others),
                    ]
                )
                simulation.run_at(clock.now() + SECOND // 10)
            simulation.finish()
            stored = store.rows("SELECT state, spans, finding_kinds FROM runs WHERE agent != 'other'")
            assert stored == [("complete", len(trace.spans), [])], stored
    # Each of the other runs is assembled at least once. Any more counts against the long run.
    return round((REGISTRY.get_sample_value(_ASSEMBLED) - before - other_steps) / len(trace.spans), 2)


def _long_run():
    trace = Trace(service="support")
    for page in range(_STEPS // 2):
        text = corpus()[page * _PAGE_CHARS : (page + 1) * _PAGE_CHARS].decode()
        trace.llm(2000 + 20 * page).tool("read", {"page": page}, text)
    return trace.root()


def _long_run_without_content():
    trace, rng = Trace(service="support"), random.Random(0)
    for turn in range(_STEPS // 2):
        trace.llm(2000 + 20 * turn).tool(rng.choice(_TOOLS))
    return trace.root()


if __name__ == "__main__":
    figures = {
        "busy": times_assembled(_long_run(), busy=True),
        "busy, without content": times_assembled(_long_run_without_content(), busy=True),
        "idle": times_assembled(_long_run(), busy=False),
    }
    print(json.dumps({"case": f"one run of {_STEPS:,} steps", "times a step is assembled": figures}))
