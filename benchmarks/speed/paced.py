"""Measures `serve` on a live fleet of real runs, and how often it assembles each step.

    python -m benchmarks.speed.paced [--open-runs 3000] [--seconds 240]

First, untimed, it gets one finished copy of every public run, from which it learns the agents' norms, and the
past of the runs that are open. Then each open run sends a span every three seconds. CPU is counted until the
last of those spans is in a summary.
"""

import argparse
import json
import time

from benchmarks.speed import floor
from benchmarks.speed.harness import (
    CpuMeter,
    check_counts,
    metric,
    pass_through,
    serving,
    stopped_store,
    wait_until_written,
)
from benchmarks.speed.real_runs import Fleet, in_bulk, paced
from benchmarks.speed.sender import Wire, send
from fleetlens_core.model.norm import NORMS

_ASSEMBLED = "fleetlens_assembled_steps_total"


def measure(open_runs, seconds):
    fleet = Fleet(open_runs)
    spans = fleet.spans(seconds)
    live = [span for span in spans if span.ends >= 0]
    with serving() as server:
        warmed_at = time.time_ns()
        earlier = fleet.finished_spans() + spans[: -len(live)]
        sent_earlier = send(server, in_bulk(earlier, lambda at: warmed_at + at), Wire())
        pass_through(server)
        wait_until_written(server)

        assembled, meter, began = metric(server, _ASSEMBLED)[""], CpuMeter(server), time.time_ns()

        def real_time(at):
            return at + (began if at >= 0 else warmed_at)

        sent = send(server, paced(live, real_time), Wire(), len(live) / seconds)
        pass_through(server)
        wait_until_written(server)
        figures = meter.figures(sent.spans)
        assembled = metric(server, _ASSEMBLED)[""] - assembled
        with stopped_store(server) as store:
            check_counts(store, sent_earlier.spans + sent.spans)
            norms = store.scalar("SELECT uniqExact(key) FROM learned WHERE topic = {n:String}", {"n": NORMS})
            assert norms, "no norm was learned"
    return {
        "open runs": open_runs,
        "spans a second": round(sent.spans / seconds),
        "bytes a span": round(sent.bytes / sent.spans),
        "refusals": sent.refusals,
        **figures,
        "times a step is assembled": round(assembled / sent.spans, 2),
        "floor, CPU µs a span": floor.measure(list(paced(live, real_time)))["CPU µs a span"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--open-runs", type=int, default=Fleet.open_runs)
    parser.add_argument("--seconds", type=int, default=240, help="for which the paced spans are sent")
    print(json.dumps(measure(**vars(parser.parse_args())), ensure_ascii=False))
