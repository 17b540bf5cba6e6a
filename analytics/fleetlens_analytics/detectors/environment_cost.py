"""What a run's tools cost, by their time at the configured rates."""

from fleetlens_analytics.detectors.detector import Assessment
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import HOUR
from fleetlens_core.model.step import StepKind
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    rates = settings.checks.tool_rates
    if not rates or view.run.tool_calls is None:
        return Assessment()
    rated = [(tool, rate) for tool in view.tools if (rate := rates.get(tool.tool, rates.get("*", 0)))]
    # A tool that is known only from the messages has no duration, and part of a sum would pass for all of it.
    if any(view.steps[tool.span_id].kind is not StepKind.TOOL for tool, _ in rated):
        return Assessment(gaps=[Gap.NO_TOOL_SPANS.value])
    usd = sum(rate * (tool.ended_at - tool.started_at) / HOUR for tool, rate in rated)
    return Assessment(measures={"environment_cost_usd": float(usd)})
