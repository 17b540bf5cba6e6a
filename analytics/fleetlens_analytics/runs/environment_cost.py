"""Prices the time that a run spent in tools."""

from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import HOUR
from fleetlens_core.model.step import StepKind
from fleetlens_core.settings import Settings

ENVIRONMENT_COST = "environment_cost_usd"


def add_environment_cost(view: RunView, settings: Settings) -> None:
    """Add the cost of the run's tool time, at the configured hourly rates, to its measures."""
    run, rates = view.run, settings.checks.tool_rates
    if not rates or run.tool_calls is None:
        return
    rated = [(tool, rate) for tool in view.tools if (rate := rates.get(tool.tool, rates.get("*", 0)))]
    # A tool call that only the messages show has no duration. A partial sum would be mistaken for the total.
    if any(view.steps[tool.span_id].kind is not StepKind.TOOL for tool, _ in rated):
        run.gaps = sorted([*run.gaps, Gap.NO_TOOL_SPANS.value])
        return
    usd = sum(rate * (tool.ended_at - tool.started_at) / HOUR for tool, rate in rated)
    run.measures[ENVIRONMENT_COST] = float(usd)
