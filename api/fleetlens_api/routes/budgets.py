"""What a run is likely to need, before it starts."""

from dataclasses import asdict

from fastapi import APIRouter

from fleetlens_analytics.baselines import budgets
from fleetlens_api.dependencies import LimitsDep, StoreDep
from fleetlens_api.models import Model
from fleetlens_api.parameters import Text

router = APIRouter(prefix="/api/v1", tags=["budgets"])


class Quantiles(Model):
    """A next run stays at or under each with at least that chance."""

    runs: int
    """How many runs showed this figure."""
    p50: float | None
    p90: float | None
    """Null with fewer than 9 runs."""
    p99: float | None
    """Null with fewer than 99 runs."""


class Chance(Model):
    share: float
    low: float
    high: float
    """`low` to `high` is a 95% interval."""


class Budget(Model):
    agent: str
    task_category: str | None
    """Null if it is made from all categories: none was asked for, or that one has under 30 runs."""
    runs: int
    llm_calls: Quantiles
    tool_calls: Quantiles
    input_tokens: Quantiles
    output_tokens: Quantiles
    cost_usd: Quantiles
    environment_cost_usd: Quantiles
    duration_seconds: Quantiles
    loop: Chance | None
    exhaustion: Chance | None
    """Of the context window. Both chances are null without runs."""


@router.get("/budgets")
def get_budget(store: StoreDep, limits: LimitsDep, agent: Text, task_category: Text | None = None) -> Budget:
    """From the agent's latest 5,000 closed runs of the last 30 days, but for environment failures."""
    runs = budgets.latest_runs(store, agent, task_category, limits)
    if task_category and len(runs) < budgets.FEWEST_RUNS:
        everything = budgets.latest_runs(store, agent, None, limits)
        if len(everything) > len(runs):
            runs, task_category = everything, None
    figures = {name: asdict(budgets.quantiles(runs, name)) for name in budgets.FIGURES}
    chances = {name: budgets.chance(runs, kind) for name, kind in budgets.CHANCES.items()}
    shown = {name: chance and asdict(chance) for name, chance in chances.items()}
    return Budget.model_validate(
        {"agent": agent, "task_category": task_category, "runs": len(runs), **figures, **shown}
    )
