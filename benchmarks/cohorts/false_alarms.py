"""Counts the scan's false findings on healthy fleets. Runs go straight to the scanner, without a store.

    python -m benchmarks.cohorts.false_alarms [--fleets 10] [--days 30] [--first-seed 1000] [--processes 1]

Each fleet has sessions, a daily cycle in traffic, quality and latency, failures that finish sooner,
a new mix of tasks, tenants and agents about every day, and a harmless rollout every two days.
It also has every symptom, a harmless untagged edit of a prompt about every day, and a judge that reads
a steered sample.
"""

import argparse
import multiprocessing
import time
from functools import partial

import numpy as np
import polars as pl

from benchmarks.cohorts import rivals
from benchmarks.cohorts.detection import HELD_OUT
from benchmarks.cohorts.fleets import METRIC, Fleet, Signals
from fleetlens_analytics.cohorts.scan.scanner import Scanner
from fleetlens_analytics.judges.pacing import ROUND
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.settings.analytics import CohortSettings
from testkit.steered_judge import SteeredJudge

RATES = (0.1, 0.03, 0.3, 0.05, 0.1, 0.02, 0.2, 0.05, 0.1, 1.08)  # runs a second, one rate for each seed
BATCH_HOURS = 6  # hours of runs in each call to the scanner
JUDGED = "score:resolved"


def rollouts(hours, draw):
    """Every 48 hours a version takes 10% of sessions, after 3 hours 40%, and after 9 all of them."""
    number, since = np.divmod(hours + 39, 48)
    return (number + (draw < np.select([since < 3, since < 9], [0.1, 0.4], 1) + (number == 0))).astype(int)


def healthy(fleet, days, signals=None):
    """Yield batches of runs. Each has all the remaining runs that ended by a certain time."""
    waiting = None
    for hour in range(0, days * 24, BATCH_HOURS):
        if hour and fleet.rng.random() < BATCH_HOURS / 24:
            fleet.shift_mix()
        runs = fleet.runs(hour, BATCH_HOURS, version=rollouts)
        runs = signals.add(runs) if signals else runs
        cut = runs["started_at"].max() - 120e9
        runs = runs if waiting is None else pl.concat([waiting, runs])
        waiting = runs.filter(pl.col("ended_at") > cut)
        yield runs.filter(pl.col("ended_at") <= cut)


def scan_fleet(seed, days):
    """Print one fleet's result, and return its numbers of findings and of runs."""
    fleet, began = Fleet(seed, rate=RATES[seed % len(RATES)]), time.process_time()
    scan, judge = Scanner(CohortSettings()), SteeredJudge(seed, JUDGED)
    found, first_day = {}, []
    for runs in healthy(fleet, days, Signals(fleet)):
        suspects = [each.cohort for each in found.values() if each.status is FindingStatus.ACTIVE]
        sampled = judge.sample(runs.with_columns(pl.col(METRIC).alias(JUDGED)), suspects)
        found |= {each.id: each for each in scan.observe(sampled, runs["ended_at"].max() + ROUND)}
        if len(first_day) < 24 // BATCH_HOURS:
            first_day.append(runs.drop("dimension:prompt_variant"))
    seconds, day = time.process_time() - began, pl.concat(first_day)
    print(
        f"seed {seed}: {fleet.made:,} runs, {len(judge.calls):,} judged, {len(found)} false alarms,"
        f" {seconds:.0f} s of CPU. In the first day the repeated z-test flags"
        f" {len(rivals.repeated_z_test(day))} cohorts and the per-agent threshold"
        f" {len(rivals.agent_threshold(day))} agents",
        *(f"{finding.metric}: {finding.summary}" for finding in found.values()),
        sep="\n  ",
        flush=True,
    )
    return len(found), fleet.made


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", type=int, default=10)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=HELD_OUT)
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.fleets)
    busiest_first = sorted(seeds, key=lambda seed: -RATES[seed % len(RATES)])
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        results = pool.map(partial(scan_fleet, days=options.days), busiest_first, chunksize=1)
    alarms, total = map(sum, zip(*results, strict=True))
    days = options.fleets * options.days
    print(f"{alarms} false alarms in {days} days and {total:,} runs; the stated rate allows {days / 30:.0f}")


if __name__ == "__main__":
    main()
