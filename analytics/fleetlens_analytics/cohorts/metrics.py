"""The metrics that can be measured for a cohort, each with the SQL expression that reads it from a run."""

import math
import re
from dataclasses import dataclass, replace
from enum import StrEnum

from fleetlens_analytics.detectors.environment.blame import (
    ENVIRONMENT_FAILURE_RATE as ENVIRONMENT_FAILURE_RATE,
)
from fleetlens_analytics.detectors.registry import DETECTORS
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.symptom import SYMPTOM as SYMPTOM
from fleetlens_core.model.symptom import SYMPTOM_GRADER
from fleetlens_core.model.symptom import SYMPTOM_RATE as SYMPTOM_RATE
from fleetlens_core.queries.summaries import LOOPED_RUN
from fleetlens_core.queries.summaries.cohort_runs import ENVIRONMENT_FAILED
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import CohortSettings

SCORE = "score:"
"""The prefix that makes a score's name into the name of a metric."""
FAILURE_RATE = "failure_rate"
LATENCY = "latency_seconds"

_SYMPTOM_METRIC = re.compile(SYMPTOM + "[A-Za-z_][A-Za-z0-9_]*")  # safe to write into SQL


class Scale(StrEnum):
    SCORE = "score"
    """From 0 to 1. Higher is better."""
    RATE = "rate"
    """Either 0 or 1 for each run. Lower is better."""
    AMOUNT = "amount"
    """Positive and heavy-tailed. Lower is better. Statistical tests use its logarithm."""


@dataclass(frozen=True)
class Metric:
    """One metric. Statistical tests use its *badness*, for which higher is always worse.

    The badness is a rate itself, one minus a score, or the logarithm of an amount.
    """

    name: str
    scale: Scale
    sql: str
    """Gives NULL if the run has no value. A score's expression uses the bound parameter `score`."""
    scanned: bool = True
    """Whether the cohort scan looks for changes in this metric."""
    figures: tuple[str, ...] = ()
    """The fields of a run that it is made from, if they can be inexact."""

    @property
    def bounded(self) -> bool:
        return self.scale is not Scale.AMOUNT

    @property
    def number(self) -> str:
        """The SQL expression as a Float64, which is NaN if the run has no value."""
        return f"ifNull(toFloat64({self.sql}), nan)"

    @property
    def parameters(self) -> dict[str, str]:
        return {"score": self.name.removeprefix(SCORE)} if self.scale is Scale.SCORE else {}

    def least_effect(self, settings: CohortSettings) -> float:
        """Return the smallest rise in badness that is worth reporting."""
        return settings.min_effect if self.bounded else math.log1p(settings.min_increase)

    def natural(self, badness: float) -> float:
        """Convert a badness back to the metric's own unit."""
        if self.scale is Scale.AMOUNT:
            return math.exp(badness)
        return 1 - badness if self.scale is Scale.SCORE else badness

    def effect(self, excess: float) -> float:
        """Convert a rise in badness to a difference (scores and rates) or a relative increase (amounts)."""
        return excess if self.bounded else math.expm1(excess)


def _measure(name: str) -> str:
    return f"if(mapContains(measures, '{name}'), measures['{name}'], NULL)"


def _if_run_has_root(expression: str) -> str:
    """A run without its root span may have been cut short, so its totals would be too low."""
    return f"if(has_root, {expression}, NULL)"


def _detector_rates(*, scanned: bool) -> list[Metric]:
    """Return the rates that the detectors declare. Each is the share of runs that have a finding."""
    return [
        Metric(rate.name, Scale.RATE, f"has(finding_kinds, '{detector.kind.value}')", scanned)
        for detector in DETECTORS
        if (rate := detector.rate) and rate.from_findings and rate.scanned == scanned
    ]


_LOOP_RATE, _EXHAUSTION_RATE, *_OTHER_SCANNED_RATES = _detector_rates(scanned=True)

# The API lists the metrics in this order.
_METRICS = [
    Metric(FAILURE_RATE, Scale.RATE, "if(outcome = 'unknown', NULL, outcome = 'failed')"),
    replace(_LOOP_RATE, sql=LOOPED_RUN),  # not every `loop` finding counts
    _EXHAUSTION_RATE,
    Metric("truncated_rate", Scale.RATE, _measure("truncated")),
    Metric("malformed_rate", Scale.RATE, _measure("malformed")),
    *_OTHER_SCANNED_RATES,
    Metric(SYMPTOM_RATE, Scale.RATE, _measure(SYMPTOM_RATE)),
    Metric(
        "tokens",
        Scale.AMOUNT,
        _if_run_has_root("input_tokens + output_tokens"),
        figures=("input_tokens", "output_tokens"),
    ),
    Metric("cost_usd", Scale.AMOUNT, _if_run_has_root("cost_usd"), figures=("cost_usd",)),
    Metric("environment_cost_usd", Scale.AMOUNT, _if_run_has_root(_measure("environment_cost_usd"))),
    Metric(LATENCY, Scale.AMOUNT, _if_run_has_root("(ended_at - started_at) / 1e9")),
    # The rest are not scanned. They would repeat another finding, or they describe traffic and not the agent.
    Metric(
        ENVIRONMENT_FAILURE_RATE,
        Scale.RATE,
        f"if(outcome = 'unknown', NULL, {ENVIRONMENT_FAILED})",
        scanned=False,
    ),
    Metric(
        "input_tokens",
        Scale.AMOUNT,
        _if_run_has_root("input_tokens"),
        scanned=False,
        figures=("input_tokens",),
    ),
    Metric(
        "output_tokens",
        Scale.AMOUNT,
        _if_run_has_root("output_tokens"),
        scanned=False,
        figures=("output_tokens",),
    ),
    Metric("incomplete_rate", Scale.RATE, "state = 'incomplete'", scanned=False),
    *_detector_rates(scanned=False),
]
METRICS = {metric.name: metric for metric in _METRICS}
"""Every metric except the scores and the single symptoms, by name."""


def configured_metrics(settings: Settings) -> dict[str, Metric]:
    """Return `METRICS`, and one metric for each symptom that is switched on.

    A metric that depends on the symptom settings is NULL for a run that was analysed under other settings.
    Otherwise a change of the settings would look like a regression.
    """
    names = (SYMPTOM + name for name in settings.symptoms.names)
    metrics = METRICS | {name: metric_named(name) for name in names}
    is_current = f"measures['{SYMPTOM_GRADER}'] = {settings.symptoms.grader:d}"
    for name in metrics.keys() & settings.symptoms.graded_metrics:
        metrics[name] = replace(metrics[name], sql=f"if({is_current}, {metrics[name].sql}, NULL)")
    return metrics


def scanned_metrics(settings: Settings) -> dict[str, str]:
    """Return the SQL of each metric that the cohort scan watches, apart from the scores."""
    return {name: metric.sql for name, metric in configured_metrics(settings).items() if metric.scanned}


def is_share(metric: str) -> bool:
    """Return True if the metric is a score or a rate, whose values are from 0 to 1."""
    return metric.startswith((SCORE, SYMPTOM)) or metric.endswith("_rate")


def rate_metric_name(kind: Kind) -> str | None:
    """Return the name of the metric that gives the rate of this kind of problem, if there is one."""
    return next((each.rate.name for each in DETECTORS if each.kind == kind and each.rate), None)


def metric_named(name: str) -> Metric:
    if name.startswith(SCORE) and name != SCORE:
        return Metric(
            name, Scale.SCORE, "if(mapContains(scores, {score:String}), scores[{score:String}], NULL)"
        )
    if _SYMPTOM_METRIC.fullmatch(name):
        return Metric(name, Scale.RATE, _measure(name))
    if name not in METRICS:
        raise FleetlensError(
            f"{name[:80]!r} is not a metric. Use score:<name>, symptom:<name> or one of {', '.join(METRICS)}."
        )
    return METRICS[name]
