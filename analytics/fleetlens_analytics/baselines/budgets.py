"""What a run is likely to need, from the agent's latest runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scipy.special import betaincinv

from fleetlens_core.clock import DAY, HOUR, SECOND
from fleetlens_core.model import Row
from fleetlens_core.model.kinds import Kind
from fleetlens_core.store import Store, Values

FEWEST_RUNS = 30
"""Of a task category. With fewer, the agent's runs of all categories are the better guide."""

_MOST_RUNS = 5000
_DAYS = 30


class Spending(Row, kw_only=True):
    """The fields of a run that a budget is made from."""

    llm_calls: int
    tool_calls: int | None
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    started_at: int
    ended_at: int
    has_root: bool
    measures: dict[str, float]
    finding_kinds: list[str]


FIGURES: dict[str, Callable[[Spending], float | None]] = {
    "llm_calls": lambda run: run.llm_calls,
    "tool_calls": lambda run: run.tool_calls,
    "input_tokens": lambda run: run.input_tokens,
    "output_tokens": lambda run: run.output_tokens,
    "cost_usd": lambda run: run.cost_usd,
    "environment_cost_usd": lambda run: run.measures.get("environment_cost_usd"),
    "duration_seconds": lambda run: (run.ended_at - run.started_at) / SECOND,
}
CHANCES = {"loop": Kind.LOOP, "exhaustion": Kind.CONTEXT_EXHAUSTED}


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
    """A run that its environment cut short says nothing of what the task takes."""
    return store.select(
        Spending,
        "FROM runs WHERE hour >= {hour:UInt32} AND agent = {agent:String} AND state != 'open'"
        " AND ({category:String} = '' OR dimensions['task_category'] = {category:String})"
        f" AND measures['environment_failure'] = 0 ORDER BY ended_at DESC LIMIT {_MOST_RUNS}",
        {"hour": max(store.now() - _DAYS * DAY, 0) // HOUR, "agent": agent, "category": category or ""},
        limits,
    )


def quantiles(runs: Sequence[Spending], figure: str) -> Quantiles:
    """Order statistics at rank ceil(q(n + 1)). A next run like these stays at or under each with a chance
    of at least q, whatever the distribution. Where there are too few runs for that, it is None."""
    # A run without its root shows only part of an amount.
    shown = (FIGURES[figure](run) for run in runs if run.has_root)
    values = sorted(value for value in shown if value is not None)
    ranks = (math.ceil(percent * (len(values) + 1) / 100) for percent in (50, 90, 99))
    return Quantiles(len(values), *(values[rank - 1] if rank <= len(values) else None for rank in ranks))


def chance(runs: Sequence[Spending], kind: Kind) -> Chance | None:
    """The share of runs with such a finding, and its Clopper-Pearson 95% interval."""
    if not runs:
        return None
    hit = sum(kind in run.finding_kinds for run in runs)
    spared = len(runs) - hit
    low = float(betaincinv(hit, spared + 1, 0.025)) if hit else 0.0
    high = float(betaincinv(hit + 1, spared, 0.975)) if spared else 1.0
    return Chance(hit / len(runs), low, high)
