"""What can be measured for a cohort, and how each measure is read from a row of `summaries`."""

import math
from dataclasses import dataclass
from enum import StrEnum

from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.kinds import Kind
from fleetlens_core.settings.cohorts import CohortSettings

SCORE = "score:"
FAILURE_RATE = "failure_rate"
ENVIRONMENT_FAILURE_RATE = "environment_failure_rate"
LATENCY = "latency_seconds"

ENVIRONMENT_FAILED = "measures['environment_failure'] = 1"
MODEL_CHANGED = "measures['model_changed'] = 1"


class Scale(StrEnum):
    SCORE = "score"
    """From 0 to 1, higher is better."""
    RATE = "rate"
    """0 or 1 for a run, lower is better."""
    AMOUNT = "amount"
    """Positive and heavy-tailed, lower is better. Tests are made on its logarithm."""


@dataclass(frozen=True)
class Metric:
    name: str
    scale: Scale
    sql: str
    """NULL where the run does not show it. A score's reads the bound parameter `score`."""
    scanned: bool = True

    @property
    def bounded(self) -> bool:
        return self.scale is not Scale.AMOUNT

    @property
    def number(self) -> str:
        """SQL for a Float64, which is NaN where the run does not show the metric."""
        return f"ifNull(toFloat64({self.sql}), nan)"

    @property
    def parameters(self) -> dict[str, str]:
        return {"score": self.name.removeprefix(SCORE)} if self.scale is Scale.SCORE else {}

    def least_effect(self, settings: CohortSettings) -> float:
        """On the scale of the tests."""
        return settings.min_effect if self.bounded else math.log1p(settings.min_increase)

    def natural(self, badness: float) -> float:
        """From the scale of the tests, where higher is worse, to the metric's own."""
        if self.scale is Scale.AMOUNT:
            return math.exp(badness)
        return 1 - badness if self.scale is Scale.SCORE else badness

    def effect(self, excess: float) -> float:
        """How much worse: in parts of the scale, or for an amount as a share of the expected."""
        return excess if self.bounded else math.expm1(excess)


def _measure(name: str) -> str:
    return f"if(mapContains(measures, '{name}'), measures['{name}'], NULL)"


def _found(kind: Kind) -> str:
    return f"has(finding_kinds, '{kind.value}')"


def _whole(expression: str) -> str:
    """A run that was cut short shows only part of an amount."""
    return f"if(has_root, {expression}, NULL)"


_METRICS = [
    Metric(FAILURE_RATE, Scale.RATE, "if(outcome = 'unknown', NULL, outcome = 'failed')"),
    Metric("loop_rate", Scale.RATE, _found(Kind.LOOP)),
    Metric("exhaustion_rate", Scale.RATE, _found(Kind.CONTEXT_EXHAUSTED)),
    Metric("truncated_rate", Scale.RATE, _measure("truncated")),
    Metric("malformed_rate", Scale.RATE, _measure("malformed")),
    Metric("prefix_break_rate", Scale.RATE, _found(Kind.PREFIX_BREAK)),
    Metric("false_completion_rate", Scale.RATE, _found(Kind.FALSE_COMPLETION)),
    Metric("reward_hacking_rate", Scale.RATE, _found(Kind.REWARD_HACKING)),
    Metric("tokens", Scale.AMOUNT, _whole("input_tokens + output_tokens")),
    Metric("cost_usd", Scale.AMOUNT, _whole("cost_usd")),
    Metric("environment_cost_usd", Scale.AMOUNT, _whole(_measure("environment_cost_usd"))),
    Metric(LATENCY, Scale.AMOUNT, _whole("(ended_at - started_at) / 1e9")),
    # Not scanned: these would repeat another finding, or say more about the traffic than the agent.
    Metric(
        ENVIRONMENT_FAILURE_RATE,
        Scale.RATE,
        f"if(outcome = 'unknown', NULL, {ENVIRONMENT_FAILED})",
        scanned=False,
    ),
    Metric("input_tokens", Scale.AMOUNT, _whole("input_tokens"), scanned=False),
    Metric("output_tokens", Scale.AMOUNT, _whole("output_tokens"), scanned=False),
    Metric("incomplete_rate", Scale.RATE, "state = 'incomplete'", scanned=False),
    Metric("context_risk_rate", Scale.RATE, _found(Kind.CONTEXT_RISK), scanned=False),
    Metric("model_changed_rate", Scale.RATE, _found(Kind.MODEL_CHANGED), scanned=False),
    Metric("split_leak_rate", Scale.RATE, _found(Kind.SPLIT_LEAK), scanned=False),
    Metric("replay_divergence_rate", Scale.RATE, _found(Kind.REPLAY_DIVERGENCE), scanned=False),
]
METRICS = {metric.name: metric for metric in _METRICS}
"""Every metric but the scores."""


def metric_named(name: str) -> Metric:
    if name.startswith(SCORE) and name != SCORE:
        return Metric(
            name, Scale.SCORE, "if(mapContains(scores, {score:String}), scores[{score:String}], NULL)"
        )
    if name not in METRICS:
        raise FleetlensError(
            f"{name[:80]!r} is not a metric. Use score:<name> or one of {', '.join(METRICS)}."
        )
    return METRICS[name]
