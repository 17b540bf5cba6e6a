"""Measures the CPU time of the scan. Run it on an otherwise idle machine.

python -m benchmarks.cohorts.timing analyze    # `fleetlens analyze` of 70,000 two-span runs over 18 hours
python -m benchmarks.cohorts.timing live       # ticks of a scan of more than 10,000 cohorts
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import combinations
from pathlib import Path

import polars as pl

from benchmarks.cohorts.fleets import METRIC, SIZES, Fleet
from fleetlens_analytics.cohorts.scan.cohort_index import MIN_COHORT_RUNS
from fleetlens_analytics.cohorts.scan.job import CohortScan
from fleetlens_analytics.cohorts.scan.scanner import Scanner
from fleetlens_core.clock import SECOND
from fleetlens_core.settings.analytics import CohortSettings

ATTRIBUTES = {
    "agent": "gen_ai.agent.name",
    "prompt_version": "gen_ai.prompt.version",
    "region": "cloud.region",
    "task_category": "task.category",
    "tenant": "tenant.id",
}


def _attributes(values):
    kinds = {str: "stringValue", int: "intValue", float: "doubleValue"}
    return [{"key": key, "value": {kinds[type(value)]: value}} for key, value in values.items()]


def _spans(run):
    times = {"startTimeUnixNano": str(run["started_at"]), "endTimeUnixNano": str(run["ended_at"])}
    shared = {"traceId": "f" + run["trace_id"][1:], **times}
    score = {"gen_ai.evaluation.name": "success", "gen_ai.evaluation.score.value": run[METRIC]}
    event = {"name": "gen_ai.evaluation.result", "timeUnixNano": str(run["ended_at"])}
    root = {attribute: run[f"dimension:{name}"] for name, attribute in ATTRIBUTES.items()}
    root |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": run["session_id"]}
    call = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": run["dimension:model"],
        "gen_ai.usage.input_tokens": int(run["tokens"]),
        "gen_ai.usage.output_tokens": 50,
    }
    yield shared | {
        "spanId": "2" * 16,
        "parentSpanId": "1" * 16,
        "name": "chat",
        "attributes": _attributes(call),
    }
    yield shared | {
        "spanId": "1" * 16,
        "name": "invoke_agent",
        "attributes": _attributes(root),
        "events": [event | {"attributes": _attributes(score)}],
        "status": {"code": 2 * int(run["failure_rate"])},
    }


def analyze(hours):
    runs = Fleet(1000, rate=1.0).incident("rollout", hours / 2, hours / 2)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "fleet.jsonl"
        with path.open("w") as file:
            for part in runs.iter_slices(250):
                spans = [span for run in part.iter_rows(named=True) for span in _spans(run)]
                service = {"attributes": _attributes({"service.name": "shop"})}
                request = {"resourceSpans": [{"resource": service, "scopeSpans": [{"spans": spans}]}]}
                print(json.dumps(request), file=file)
        began = time.perf_counter()
        command = [sys.executable, "-m", "fleetlens", "analyze", path, "--json"]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        seconds, usage = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{len(report['runs']):,} runs over {hours} hours: {seconds:.0f} s, {cpu:.0f} s of CPU")
    for finding in report["findings"]:
        if finding.get("metric"):
            print(f"  {finding['detected_at']} {finding['summary']}")


def live():
    fleet = Fleet(1000, rate=10, sizes=SIZES | {"agent": 20, "tenant": 600, "node": 30})
    runs, scan = fleet.runs(0, 3), Scanner(CohortSettings())
    names = [name for name in runs.columns if name.startswith("dimension:") and runs[name].n_unique() > 1]
    terms = [*combinations(names, 1), *combinations(names, 2)]
    cohorts = sum((runs.group_by(term).len()["len"] >= MIN_COHORT_RUNS).sum() for term in terms)
    past, rest = runs.head(len(runs) // 2), runs.tail(-(len(runs) // 2))
    scan.restore(past, past["ended_at"][-1])
    ticks = []
    tick = (pl.col("ended_at") // int(CohortScan.interval * SECOND)).alias("tick")
    for part in rest.with_columns(tick).partition_by("tick"):
        began = time.process_time()
        scan.observe(part, part["ended_at"][-1])
        ticks.append(time.process_time() - began)
    print(
        f"{cohorts:,} cohorts, 4 metrics, {len(ticks)} ticks of {CohortScan.interval:.0f} s: CPU a tick is"
        f" {statistics.median(ticks) * 1000:.0f} ms at the median, {statistics.mean(ticks) * 1000:.0f} ms on"
        f" average and {max(ticks) * 1000:.0f} ms at most"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["analyze", "live"])
    parser.add_argument("--hours", type=int, default=18)
    options = parser.parse_args()
    if options.part == "analyze":
        analyze(options.hours)
    else:
        live()


if __name__ == "__main__":
    main()
