"""How many resolved runs a budget's 90th percentile covers: `python -m benchmarks.budgets`.

The data set context_miniswe is split in two at random. The budget is fitted on one half, by task category as
in the API, and is then tested on the resolved runs of the other half.
"""

import random
import statistics
import sys
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from fleetlens_analytics.baselines.budgets import FEWEST_RUNS, FIGURES, quantiles
from fleetlens_core.model.run import Spending
from fleetlens_core.settings import Settings
from testkit import datasets

_SPLITS = 200
_TARGET = 0.85, 0.95


class _Run(NamedTuple):
    spending: Spending
    category: str
    resolved: bool


def _covered(fitted: Sequence[_Run], tested: Sequence[_Run], figure: str) -> float:
    """Return the share of the tested runs that stay within the fitted runs' 90th percentile."""
    within = []
    for category in {run.category for run in tested}:
        own = [run for run in fitted if run.category == category]
        p90 = quantiles([run.spending for run in (own if len(own) >= FEWEST_RUNS else fitted)], figure).p90
        spent = (FIGURES[figure](run.spending) for run in tested if run.category == category)
        within += [p90 is not None and amount <= p90 for amount in spent if amount is not None]
    return statistics.fmean(within)


def main() -> int:
    settings = Settings()
    runs = []
    for labelled in datasets.runs("context_miniswe", settings):
        run = datasets.view(labelled.trace, labelled.trace.steps, settings).run
        spending = msgspec.convert(run, Spending, from_attributes=True)
        runs.append(_Run(spending, run.dimensions["task_category"], labelled.labels["success"]))
    rng = random.Random(0)
    splits = [rng.sample(runs, len(runs)) for _ in range(_SPLITS)]
    half, missed = len(runs) // 2, False
    print("| Figure | Fitted on all runs of a half | Fitted on its resolved runs |\n| --- | --- | --- |")
    for figure, read in FIGURES.items():
        if all(read(run.spending) is None for run in runs):
            continue
        cells = []
        for only_resolved in (False, True):
            shares = [
                _covered(
                    [run for run in order[:half] if run.resolved or not only_resolved],
                    [run for run in order[half:] if run.resolved],
                    figure,
                )
                for order in splits
            ]
            mean, (low, *_, high) = statistics.fmean(shares), statistics.quantiles(shares, n=10)
            cells.append(f"{mean:.1%} ({low:.0%} to {high:.0%})")
            missed |= not _TARGET[0] <= mean <= _TARGET[1]
        print(f"| `{figure}` | {' | '.join(cells)} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
