"""Checks the coverage report's smallest loss against the real scan.

python -m benchmarks.cohorts.power [--trials 30] [--first-seed 1000]

Each trial stores a healthy fleet of one agent and reads the smallest loss from the coverage report. A release
to 40% of sessions then loses that much, or two thirds of it, and the scan has the stated time to find it.
"""

import argparse
import statistics
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.cohorts.detection import HELD_OUT
from benchmarks.cohorts.fleets import METRIC, SIZES, START, Fleet
from fleetlens_analytics.cohorts.metrics import SYMPTOM_RATE
from fleetlens_analytics.cohorts.scan.power import AFFECTED_SHARE
from fleetlens_analytics.cohorts.scan.scanner import Scanner
from fleetlens_analytics.coverage.power import scan_power
from fleetlens_core.clock import END_OF_TIME, HOUR, SimulatedClock
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.run import Outcome, Run, State
from fleetlens_core.queries.summaries.coverage import Period
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Stream, write_batch
from fleetlens_core.store.migrations import migrate

HEALTHY_HOURS = 48
VERSION = "dimension:prompt_version"
# Every stored run has these, so they count towards the threshold. They are kept at 0, which is quick to scan.
OTHER_METRICS = (
    *("failure_rate", "loop_rate", "exhaustion_rate", "prefix_break_rate"),
    *("false_completion_rate", "reward_hacking_rate", "latency_seconds"),
)


class Case(NamedTuple):
    runs_a_day: int
    metric: str
    scored_share: float
    hours: int


CASES = [
    Case(2_000, METRIC, 0.1, 24),
    Case(2_000, METRIC, 1, 24),
    Case(7_200, METRIC, 1, 1),
    Case(500, SYMPTOM_RATE, 1, 24),
    Case(7_200, SYMPTOM_RATE, 1, 1),
]


def simulate(case, seed):
    """Return the healthy runs, and the runs after a release that does no harm yet."""
    fleet = Fleet(seed, rate=case.runs_a_day / 86_400, sizes=SIZES | {"agent": 1})
    before = fleet.runs(0, HEALTHY_HOURS)
    after = fleet.runs(HEALTHY_HOURS, case.hours, version=lambda _, draw: 1 + (draw < AFFECTED_SHARE))
    for runs in before, after:
        chance = pl.Series(fleet.rng.random(len(runs)))
        # A third of the failed runs show a symptom.
        value = pl.when(chance < case.scored_share).then(METRIC)
        value = value if case.metric == METRIC else (1 - pl.col(METRIC)) * (chance < 1 / 3)
        kept = pl.exclude(METRIC, "tokens", "healthy")
        yield runs.select(kept, value.alias(case.metric))


def stated_loss(store, settings, case, runs, agent):
    """Store the runs, and return the coverage report's figure for them."""
    offset = store.clock.now() - START  # trials share the store, so each has a time of its own
    summaries = []
    for row in runs.iter_rows(named=True):
        value, ended = row[case.metric], row["ended_at"] + offset
        summaries.append(
            Run(
                trace_id=row["trace_id"],
                is_run=True,
                has_root=True,
                state=State.COMPLETE,
                outcome=Outcome.OK,
                agent=agent,
                session_id=row["session_id"],
                started_at=row["started_at"] + offset,
                ended_at=ended,
                first_seen=ended,
                last_seen=ended,
                scores={"success": value} if case.metric == METRIC and value is not None else {},
                measures={} if case.metric == METRIC else {SYMPTOM_RATE: value},
            )
        )
    write_batch(store, Stream.RUNS, "summaries", summaries)
    power = scan_power(store, settings, Period(START + offset, END_OF_TIME), [agent])[agent][0]
    store.clock.move_to(store.clock.now() + 2 * HEALTHY_HOURS * HOUR)
    return power.in_an_hour if case.hours == 1 else power.in_a_day


def is_found(settings, case, before, after, loss, seed):
    """Make enough of the release's good runs bad to lose `loss` on average, and scan the runs."""
    bad = float(case.metric != METRIC)
    good_share = (before[case.metric] != bad).mean()
    spoiled = pl.Series(np.random.default_rng(seed).random(len(after)) < loss / good_share)
    spoiled &= after[VERSION].str.ends_with("2") & after[case.metric].is_not_null()
    runs = pl.concat([before, after.with_columns(after[case.metric].set(spoiled, bad))]).sort("ended_at")
    runs = runs.with_columns(pl.lit(0.0).alias(name) for name in OTHER_METRICS)
    onset = START + HEALTHY_HOURS * HOUR
    runs = runs.filter(pl.col("ended_at") < onset + case.hours * HOUR)
    scanner = Scanner(settings.cohorts)
    return any(
        finding.kind is Kind.COHORT_REGRESSION and finding.detected_at > onset
        for chunk in runs.iter_slices(2000)
        for finding in scanner.observe(chunk, chunk["ended_at"][-1])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=HELD_OUT)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        settings = Settings(data_dir=Path(directory))
        with closing(Store(settings, SimulatedClock(START), temporary=True)) as store:
            migrate(store, settings)
            for number, case in enumerate(CASES):
                losses, found = [], []
                for seed in range(options.first_seed, options.first_seed + options.trials):
                    before, after = simulate(case, seed)
                    if loss := stated_loss(store, settings, case, before, f"{number}-{seed}"):
                        losses.append(loss)
                        sizes = loss, loss * 2 / 3
                        found.append([is_found(settings, case, before, after, each, seed) for each in sizes])
                whole, part = np.sum(found, axis=0)
                print(
                    f"{case}: a figure in {len(losses)} of {options.trials} fleets, median"
                    f" {statistics.median(losses):.0%}; found in {whole}, and two thirds of it in {part}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
