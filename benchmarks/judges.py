"""Measures how much sooner steering finds a bad release that only a judge can see. It uses no store.

    python -m benchmarks.judges [--trials 20] [--first-seed 1000] [--clean-hours 24] [--agents 4]
    python -m benchmarks.judges --healthy-days 10

A fleet does 1,000 runs an hour. After some healthy hours, a release takes 10% of its sessions and loses 30
points. A simulated judge gives the wrong answer for 5% of runs, and may read 100 runs an hour. The steering
and the scan are the product's own. Seeds under 1000 were used for tuning.

With `--healthy-days`, it counts false findings instead. Those fleets have harmless rollouts and a changing
mix of work, and every six hours a random cohort is made suspect, so that the judged mix keeps changing.
"""

import argparse

import numpy as np
import polars as pl

from benchmarks.cohorts.detection import HELD_OUT
from benchmarks.cohorts.false_alarms import healthy
from benchmarks.cohorts.fleets import METRIC, SIZES, START, Fleet
from fleetlens_analytics.cohorts.metrics import Scale, configured_metrics
from fleetlens_analytics.cohorts.scan.scanner import Scanner
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.model.kinds import Kind
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import CohortSettings
from testkit.steered_judge import SteeredJudge

RUNS_PER_HOUR, RELEASE_SHARE, LOSS = 1000, 0.1, 0.3
MAX_HOURS = 24
RELEASE = {"prompt_version": "prompt_version-2"}
# Every scanned metric takes a share of the false-alarm budget, even if it never moves.
SCANNED = [name for name, each in configured_metrics(Settings()).items() if each.scanned]
QUIET = [name for name in SCANNED if configured_metrics(Settings())[name].scale is Scale.RATE]


def bad_release(seed, clean_hours, agents):
    """Return the runs, with even traffic. The release changes nothing but the judge's score."""
    fleet = Fleet(seed, rate=RUNS_PER_HOUR / 3600 / 0.6, sizes=SIZES | {"agent": agents})
    runs = fleet.runs(
        0,
        clean_hours + MAX_HOURS,
        version=lambda at, draw: 1 + ((at >= clean_hours) & (draw < RELEASE_SHARE)),
    )
    # Drop whole sessions until the daily cycle in traffic is gone.
    hours = (runs.select(pl.min("started_at").over("session_id")).to_series().to_numpy() - START) / HOUR
    session = runs["session_id"].cast(pl.Int64).to_numpy()
    runs = runs.filter(
        fleet.rng.random(session.max() + 1)[session] < 0.6 / (1 + 0.4 * np.sin(hours * np.pi / 12))
    )
    released = (runs["dimension:prompt_version"] == RELEASE["prompt_version"]).to_numpy()
    spoiled = released & (fleet.rng.random(len(runs)) < LOSS / runs["healthy"].to_numpy()[released].mean())
    quiet = (pl.lit(0.0).alias(name) for name in QUIET if name not in runs)
    return runs.with_columns(pl.col(METRIC) * pl.Series(~spoiled), *quiet)


def minutes_to_find(runs, seed, clean_hours, *, steered):
    """Return the delay until a finding names the release, or infinity, and the most calls in any hour."""
    judge, scanner = SteeredJudge(seed, METRIC, steered=steered), Scanner(CohortSettings())
    onset, delay = START + clean_hours * HOUR, np.inf
    batches = runs.with_columns(batch=((pl.col("ended_at") - onset) // HOUR).clip(-1, MAX_HOURS - 1))
    for (hour,), batch in batches.group_by("batch", maintain_order=True):
        found = scanner.observe(judge.sample(batch.drop("batch")), onset + (hour + 1) * HOUR)
        named = [each for each in found if each.metric == METRIC and each.cohort == RELEASE]
        if named and named[0].kind is Kind.COHORT_REGRESSION:
            # A finding that first named another cohort counts only from the end of the hour of its renaming.
            renamed = "first_named" in named[0].evidence
            delay = (hour + 1) * 60 if renamed else (named[0].detected_at - onset) / MINUTE
            break
    calls = np.array(judge.calls)
    return delay, int(
        (np.searchsorted(calls, calls + HOUR, side="right") - np.searchsorted(calls, calls)).max()
    )


def detection(seeds, clean_hours, agents):
    delays, most_calls = [], 0
    for seed in seeds:
        runs = bad_release(seed, clean_hours, agents)
        both = [minutes_to_find(runs, seed, clean_hours, steered=steered) for steered in (True, False)]
        delays.append([delay for delay, _ in both])
        most_calls = max(most_calls, *(calls for _, calls in both))
        print(f"seed {seed}: steered {delays[-1][0]:.0f} min, uniform {delays[-1][1]:.0f} min", flush=True)
    medians = np.median(delays, axis=0)
    for name, own, median in zip(("Steered", "Uniform"), np.transpose(delays), medians, strict=True):
        print(
            f"{name}: median {median:.0f} min; found within 2 hours in {(own <= 120).sum()} of {len(own)},"
            f" and within {MAX_HOURS} hours in {np.isfinite(own).sum()}"
        )
    print(f"Steering is {medians[1] / medians[0]:.1f} times sooner. The most calls in any hour: {most_calls}")


def false_alarms(seeds, days):
    alarms = 0
    for seed in seeds:
        fleet, found = Fleet(seed, rate=RUNS_PER_HOUR / 3600), {}
        judge, scanner = SteeredJudge(seed, METRIC), Scanner(CohortSettings())
        for runs in healthy(fleet, days):
            name = str(fleet.rng.choice(list(SIZES)))
            suspect = {name: f"{name}-{fleet.rng.integers(SIZES[name])}"}
            judged = judge.sample(runs.drop("tokens", "latency_seconds", "failure_rate"), [suspect])
            found |= {each.id: each.summary for each in scanner.observe(judged, runs["ended_at"].max())}
        print(
            f"seed {seed}: {len(judge.calls):,} judged, {len(found)} false",
            *found.values(),
            sep="\n  ",
            flush=True,
        )
        alarms += len(found)
    total = len(seeds) * days
    print(f"{alarms} false alarms in {total} days; the stated rate allows {total / 30:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=HELD_OUT)
    parser.add_argument("--clean-hours", type=int, default=24)
    parser.add_argument("--agents", type=int, default=SIZES["agent"])
    parser.add_argument("--healthy-days", type=int)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.trials)
    if options.healthy_days:
        false_alarms(seeds, options.healthy_days)
    else:
        detection(seeds, options.clean_hours, options.agents)


if __name__ == "__main__":
    main()
