"""Counts the scan's false findings on healthy fleets. Runs go straight to the scanner, without a store.

    python -m benchmarks.cohorts.false_alarms [--fleets 10] [--days 30] [--first-seed 1000]

Each fleet has sessions, a daily cycle in traffic, quality and latency, failures that finish sooner,
a new mix of tasks, tenants and agents about every day, and a harmless rollout every two days.
"""

import argparse
import time

import numpy as np
import polars as pl

from benchmarks.cohorts import rivals
from benchmarks.cohorts.detection import HELD_OUT
from benchmarks.cohorts.fleets import Fleet
from fleetlens_analytics.cohorts.scan.scanner import Scanner
from fleetlens_core.settings.analytics import CohortSettings

RATES = (0.1, 0.03, 0.3, 0.05, 0.1, 0.02, 0.2, 0.05, 0.1, 1.08)  # runs a second, one rate for each seed
BATCH_HOURS = 6  # hours of runs in each call to the scanner


def rollouts(hours, draw):
    """Every 48 hours a version takes 10% of sessions, after 3 hours 40%, and after 9 all of them."""
    number, since = np.divmod(hours + 39, 48)
    return (number + (draw < np.select([since < 3, since < 9], [0.1, 0.4], 1) + (number == 0))).astype(int)


def healthy(fleet, days):
    """Yield batches of runs. Each has all the remaining runs that ended by a certain time."""
    waiting = None
    for hour in range(0, days * 24, BATCH_HOURS):
        if hour and fleet.rng.random() < BATCH_HOURS / 24:
            fleet.shift_mix()
        runs = fleet.runs(hour, BATCH_HOURS, version=rollouts)
        cut = runs["started_at"].max() - 120e9
        runs = runs if waiting is None else pl.concat([waiting, runs])
        waiting = runs.filter(pl.col("ended_at") > cut)
        yield runs.filter(pl.col("ended_at") <= cut)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", type=int, default=10)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=HELD_OUT)
    options = parser.parse_args()
    alarms = total = 0
    for seed in range(options.first_seed, options.first_seed + options.fleets):
        fleet = Fleet(seed, rate=RATES[seed % len(RATES)])
        scan, found, first_day, began = Scanner(CohortSettings()), {}, [], time.process_time()
        for runs in healthy(fleet, options.days):
            for finding in scan.observe(runs, runs["ended_at"].max()):
                found.setdefault(finding.id, finding)
            if len(first_day) < 24 // BATCH_HOURS:
                first_day.append(runs)
        seconds, day = time.process_time() - began, pl.concat(first_day)
        print(
            f"seed {fleet.seed}: {fleet.made:,} runs, {len(found)} false alarms, {seconds:.0f} s of CPU."
            " In the first"
            f" day the repeated z-test flags {len(rivals.repeated_z_test(day))} cohorts and the per-agent"
            f" threshold {len(rivals.agent_threshold(day))} agents",
            *(finding.summary for finding in found.values()),
            sep="\n  ",
            flush=True,
        )
        alarms, total = alarms + len(found), total + fleet.made
    days = options.fleets * options.days
    print(f"{alarms} false alarms in {days} days and {total:,} runs; the stated rate allows {days / 30:.0f}")


if __name__ == "__main__":
    main()
