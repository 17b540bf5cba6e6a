"""Says what happened to a cohort in the words that a person would use, with scores in their own units."""

from collections.abc import Mapping
from typing import Any

from fleetlens_analytics.cohorts.metrics import FAILURE_RATE, LATENCY, SCORE, is_share
from fleetlens_analytics.cohorts.score_units import ScoreUnit
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.symptom import SYMPTOM, SYMPTOM_RATE, counted_by, description

_DIMENSIONS = {
    "prompt_version": "prompt",
    "prompt_name": "prompt",
    "prompt_variant": "prompt edit",
    "response_model": "served model",
    "task_category": "task",
}
_RATES = {
    FAILURE_RATE: "the failure rate",
    SYMPTOM_RATE: "the share of runs with a symptom",
    "loop_rate": "the share of runs that loop",
    "exhaustion_rate": "the share of runs that exhaust their context",
    "truncated_rate": "the share of runs with a cut-off reply",
    "malformed_rate": "the share of runs with malformed output",
    "prefix_break_rate": "the share of runs that break the prompt cache",
    "false_completion_rate": "the share of runs that wrongly report success",
    "reward_hacking_rate": "the share of runs that appear to tamper with their tests",
}
# Each amount's name, and how a value is written.
_AMOUNTS = {
    "tokens": ("token use per run", "{} tokens"),
    "cost_usd": ("cost per run", "${}"),
    "environment_cost_usd": ("environment cost per run", "${}"),
    LATENCY: ("latency", "{} s"),
}


def cohort_words(cohort: Mapping[str, str]) -> str:
    """Return words such as "prompt v42 and region eu"."""
    named = (f"{_DIMENSIONS.get(name, _spaced(name))} {value}" for name, value in cohort.items())
    return " and ".join(named) or "the whole fleet"


def metric_words(metric: str) -> str:
    """Return words that can follow "cut" or "raised", such as "task success" or "the failure rate"."""
    if metric.startswith(SCORE):
        name = _spaced(metric.removeprefix(SCORE))
        return name if " " in name else f"the {name} score"
    if metric.startswith(SYMPTOM):
        return counted_by(metric)
    if metric in _AMOUNTS:
        return _AMOUNTS[metric][0]
    return _RATES.get(metric, f"the {_spaced(metric)}")


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def headline(finding: Finding, unit: ScoreUnit | None, left_out: Mapping[str, str]) -> str:
    """Return a line such as "Prompt v42 cut task success from 86% to 60%", or "" if there are no figures.

    Only a new release is named as the cause. `left_out` are the dimension values that the reader knows.
    """
    expected, observed = finding.evidence.get("expected"), finding.evidence.get("observed")
    if expected is None or observed is None:
        return ""
    rose, what = _rose(expected, observed, unit), metric_words(finding.metric)
    before, after = (_level(finding.metric, each, unit, rough=True) for each in (expected, observed))
    figures = f"from {before} to {after}{' of runs' if finding.metric.startswith(SYMPTOM) else ''}"
    rest = {name: value for name, value in finding.cohort.items() if left_out.get(name) != value}
    release = {name: rest.pop(name) for name in finding.release if name in rest}
    where = f" for {cohort_words(rest)}" if rest else ""
    if release:
        return capitalised(f"{cohort_words(release)} {'raised' if rose else 'cut'} {what} {figures}{where}")
    unexplained = ", and no release explains it" if finding.kind is Kind.SUSPICIOUS_IMPROVEMENT else ""
    return capitalised(f"{what} {'rose' if rose else 'fell'} {figures}{where}{unexplained}")


def summary(finding: Finding, unit: ScoreUnit | None) -> str:
    """Return the summary of one of the cohort scan's findings."""
    metric, evidence = finding.metric, finding.evidence
    subject = metric_words(metric)
    if metric.startswith(SYMPTOM):
        subject = f"the share of runs in which {description(metric.removeprefix(SYMPTOM))}"
    if unit and not unit.is_quality:
        size = unit.number(abs(unit.change(evidence["effect"])))
    elif is_share(metric):
        size = f"{abs(evidence['effect']) * 100:.1f} points"
    else:
        size = f"{evidence['effect']:.0%}"
    observed, expected = (_level(metric, evidence[name], unit) for name in ("observed", "expected"))
    rose = _rose(evidence["expected"], evidence["observed"], unit)
    replaced = {name: " or ".join(values) for name, values in evidence["compared_with"].items()}
    source = f" from runs with {cohort_words(replaced)}" if replaced else ""
    improved = finding.kind is Kind.SUSPICIOUS_IMPROVEMENT
    return (
        f"{capitalised(subject)} {'rose' if rose else 'fell'} to {observed}"
        f" for {cohort_words(finding.cohort)}."
        f" That is {size} {'above' if rose else 'below'} the {expected} expected{source}."
        f" The change began at {to_datetime(finding.onset or 0):%Y-%m-%d %H:%M} UTC"
        f" and affects {finding.session_share:.0%} of sessions."
        + (" No new model, prompt or version explains it." if improved else "")
        + ("" if metric.startswith(SYMPTOM) else _risen_symptoms(evidence["also_moved"]))
    )


def _spaced(name: str) -> str:
    return name.replace("_", " ")


def _rose(expected: float, observed: float, unit: ScoreUnit | None) -> bool:
    return (observed > expected) == (unit is None or unit.higher_is_better)


def _level(metric: str, value: float, unit: ScoreUnit | None, *, rough: bool = False) -> str:
    """With `rough`, a percentage from 10 to 99 has no decimals."""
    if unit and not unit.is_quality:
        return unit.text(value)
    if is_share(metric):
        share = min(max(0.0, value), 1)
        if rough:
            return f"{share:.0%}" if 0.1 <= share <= 0.99 else f"{share:.1%}".replace(".0%", "%")
        return f"{share:.1%}"
    form = _AMOUNTS[metric][1] if metric in _AMOUNTS else "{}"
    return form.format(f"{value:,.0f}" if value >= 100 else f"{value:.3g}")


def _risen_symptoms(also_moved: list[dict[str, Any]]) -> str:
    """Return a sentence that names the two symptoms that rose most in the same runs, or "" if none did."""
    rose = [each for each in also_moved if each["metric"].startswith(SYMPTOM) and each["effect"] > 0]
    names = [counted_by(each["metric"]) for each in sorted(rose, key=lambda each: -each["effect"])[:2]]
    return f" These runs have more {' and more '.join(names)}." if names else ""
