"""Measures whether the scan names the right cohort, and how soon.

python -m benchmarks.cohorts.detection [--trials 20] [--clean-hours 9] [--first-seed 1000]
"""

import argparse
import math
import statistics

import polars as pl

from benchmarks.cohorts import rivals
from benchmarks.cohorts.fleets import METRIC, SCENARIOS, START, Fleet, cause
from fleetlens_analytics.cohorts.scan.scanner import Scanner
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.settings.analytics import CohortSettings

HELD_OUT = 1000  # seeds below this were used for tuning
BAD_HOURS = 4


def scan(runs):
    """Return the first version of each finding, and the last version of each."""
    scanner, first, last = Scanner(CohortSettings()), {}, {}
    for chunk in runs.iter_slices(2000):
        for finding in scanner.observe(chunk, chunk["ended_at"][-1]):
            first.setdefault(finding.id, finding)
            last[finding.id] = finding
    return list(first.values()), list(last.values())


def trial(scenario, seed, clean_hours):
    runs = Fleet(seed).incident(scenario, clean_hours, BAD_HOURS)
    onset, truth = START + clean_hours * HOUR, cause(scenario)
    first, last = scan(runs)
    on_metric = [finding for finding in last if finding.metric == METRIC]
    named = next((finding for finding in first if finding.metric == METRIC), None)

    def delay(at):
        return math.inf if at is None else (at - onset) / MINUTE

    inside = pl.all_horizontal(pl.col(f"dimension:{name}") == value for name, value in truth.items())
    means = dict(runs.filter(pl.col("started_at") > onset).group_by(inside).agg(pl.mean(METRIC)).iter_rows())
    z_test, by_agent = rivals.repeated_z_test(runs), rivals.agent_threshold(runs)
    return {
        "first": named is not None and named.cohort == truth,
        "final": bool(on_metric) and on_metric[0].cohort == truth,
        "looks_better": means[True] > means[False],
        "findings": len(on_metric),
        "other": len(last) - len(on_metric),
        "delay": delay(named and named.detected_at),
        "oracle": delay(rivals.oracle(runs, truth, SCENARIOS[scenario])),
        "z": delay(min((at for c, at in z_test.items() if dict(c) == truth and at > onset), default=None)),
        "z_early": sum(at <= onset for at in z_test.values()),
        "agent": delay(min((at for at in by_agent.values() if at > onset), default=None)),
        "agent_early": sum(at <= onset for at in by_agent.values()),
        "named": [finding.cohort for finding in (*first, *last)],
    }


def report(scenario, trials):
    def total(key):
        return sum(each[key] for each in trials)

    def median(key):
        return statistics.median(each[key] for each in trials)

    def found(key):
        return f"alarms in {sum(each[key] < math.inf for each in trials)}, median {median(key):.0f} min"

    print(
        f"{scenario}: exact at first in {total('first')} of {len(trials)}, in the end {total('final')};"
        f" at most {max(each['findings'] for each in trials)} findings on the metric,"
        f" {total('other')} on others; its plain mean beats the rest in {total('looks_better')}\n"
        f"  median delay {median('delay'):.1f} min, oracle {median('oracle'):.1f} min,"
        f" ratio {median('delay') / median('oracle'):.2f}\n"
        f"  repeated z-test on the right cohort: {found('z')};"
        f" {median('z_early'):.0f} cohorts flagged while healthy\n"
        f"  per-agent threshold: {found('agent')}; {median('agent_early'):.0f} agents flagged while healthy",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--clean-hours", type=int, default=9)
    parser.add_argument("--first-seed", type=int, default=HELD_OUT)
    options = parser.parse_args()
    for scenario in SCENARIOS:
        trials = []
        for seed in range(options.first_seed, options.first_seed + options.trials):
            trials.append(result := trial(scenario, seed, options.clean_hours))
            if not (result["first"] and result["final"]) or result["findings"] + result["other"] > 1:
                print(f"  seed {seed} named {result['named']}", flush=True)
        report(scenario, trials)


if __name__ == "__main__":
    main()
