"""Estimates what an agent's next run will need, from its latest runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import scipy

from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.model.certainty import Bound
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.loop import LOOPED
from fleetlens_core.model.run import Spending
from fleetlens_core.queries.summaries.baselines import latest_spending
from fleetlens_core.store import Store, Values

FEWEST_RUNS = 30
"""With fewer runs in a task category, the agent's runs of all categories give the better estimate."""

_MAX_RUNS = 5000
_WINDOW = 30 * DAY

FIGURES: dict[str, Callable[[Spending], float | None]] = {
    "llm_calls": lambda run: None if run.bounds.get("llm_calls") == Bound.UNKNOWN else run.llm_calls,
    "tool_calls": lambda run: run.tool_calls,
    "input_tokens": lambda run: run.input_tokens,
    "output_tokens": lambda run: run.output_tokens,
    "cost_usd": lambda run: run.cost_usd,
    "environment_cost_usd": lambda run: run.measures.get("environment_cost_usd"),
    "duration_seconds": lambda run: (run.ended_at - run.started_at) / SECOND,
}
CHANCES: dict[str, Callable[[Spending], bool]] = {
    "loop": lambda run: bool(run.measures.get(LOOPED, Kind.LOOP in run.finding_kinds)),  # as `LOOPED_RUN`
    "exhaustion": lambda run: Kind.CONTEXT_EXHAUSTED in run.finding_kinds,
}


@dataclass(frozen=True)
class Quantiles:
    runs: int
    p50: float | None
    p90: float | None
    p99: float | None


@dataclass(frozen=True)
class Chance:
    share: float
    low: float
    high: float


def latest_runs(store: Store, agent: str, category: str | None, limits: Values = None) -> list[Spending]:
    """Return the runs to estimate from. A run that its environment failed does not show what a task needs."""
    return latest_spending(store, agent, category or "", max(store.now() - _WINDOW, 0), _MAX_RUNS, limits)


def quantiles(runs: Sequence[Spending], figure: str) -> Quantiles:
    """Return each quantile q of the figure as the order statistic at rank ceil(q(n + 1)).

    Whatever the distribution, a similar next run stays at or under that value with a probability of at
    least q. A quantile is None if there are too few runs for this guarantee.
    """
    # A run without its root span shows only part of what it used.
    amounts = (FIGURES[figure](run) for run in runs if run.has_root)
    values = sorted(amount for amount in amounts if amount is not None)
    ranks = (math.ceil(percent * (len(values) + 1) / 100) for percent in (50, 90, 99))
    return Quantiles(len(values), *(values[rank - 1] if rank <= len(values) else None for rank in ranks))


def chance(runs: Sequence[Spending], problem: str) -> Chance | None:
    """Return the share of runs that have one of the `CHANCES`, with its Clopper-Pearson 95% interval."""
    if not runs:
        return None
    affected = sum(map(CHANCES[problem], runs))
    unaffected = len(runs) - affected
    low = float(scipy.special.betaincinv(affected, unaffected + 1, 0.025)) if affected else 0.0
    high = float(scipy.special.betaincinv(affected + 1, unaffected, 0.975)) if unaffected else 1.0
    return Chance(affected / len(runs), low, high)
