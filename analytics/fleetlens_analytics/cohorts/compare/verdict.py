"""Gives a comparison its verdict from the results of its metrics, and says what that does not cover."""

import math

import polars as pl

from fleetlens_analytics.cohorts.compare.report import Comparison, Direction, GateVerdict, MetricComparison
from fleetlens_analytics.cohorts.compare.strata import CANDIDATE
from fleetlens_analytics.cohorts.metrics import FAILURE_RATE, SCORE, SYMPTOM_RATE, metric_named

ERRORS_IN_MARGIN = 1.645 + 0.84
"""If the margin is this many standard errors, two equal sides pass four times in five."""

_MIN_SHARE_WITH_SYMPTOMS = 0.95  # if fewer of a side's runs can show symptoms, the verdict says so
_MAX_UNMATCHED_SHARE = 0.05  # if more of the candidate's runs are left out as unmatched, the verdict says so


def worst_case_runs(margin: float) -> int:
    """Return the runs that each side needs if runs are independent and half of them fail (the most noise)."""
    return math.ceil(ERRORS_IN_MARGIN**2 / 2 / margin**2)


def set_verdict(result: Comparison, runs: pl.DataFrame) -> None:
    """Fill in `verdict`, `summary`, `runs_needed`, `quality_measured` and `not_measured`."""
    result.quality_measured = any(metric.overall for metric in result.metrics if _is_score(metric)) or all(
        _runs_with(runs, SYMPTOM_RATE)
    )
    if not (result.baseline.runs and result.candidate.runs):
        result.runs_needed = worst_case_runs(result.margin)
        empty = "candidate" if result.baseline.runs else "baseline"
        result.summary = (
            f"Too little data: no closed run matches the {empty}."
            f" Each side needs about {result.runs_needed:,} runs."
        )
        return
    gates = [metric for metric in result.metrics if metric.gates]
    worse = [metric for metric in gates if metric.verdict is GateVerdict.REGRESSION]
    unsure = [metric for metric in gates if metric.verdict is GateVerdict.INCONCLUSIVE]
    sentences = [] if result.quality_measured else ["Quality was not measured."]
    if worse:
        result.verdict = GateVerdict.REGRESSION
        sentences.append(f"The candidate is worse: {'; '.join(_where_worse(metric) for metric in worse)}.")
    elif not (unsure or result.candidate_failures):
        result.verdict = GateVerdict.PASS
        scope = "" if any(_is_score(metric) for metric in gates) else f" in {_names(gates)}"
        sentences.append(
            f"No regression found; an overall loss of {result.margin:.0%} or more{scope} is ruled out."
        )
    if failures := result.candidate_failures:
        sentences.append(
            f"{max(failures.candidate, 0):.1%} of the candidate's runs failed or never finished in ways that"
            f" the gating metrics leave out, such as time-outs, against {max(failures.baseline, 0):.1%} of"
            " the baseline's. Find out whether the candidate caused that."
        )
    if hidden := [metric for metric in unsure if _hides_loss(metric)]:
        sentences.append(
            f"The candidate's runs that have no similar runs in the baseline are worse in {_names(hidden)}."
            " Find out whether the candidate or their kind of work caused that."
        )
    elif unsure and not worse:
        sentences += _explain_too_little_data(result, unsure, runs)
    # The bounds leave out the candidate's own failures and unmatched runs, so they would understate the loss.
    losses = [_loss(metric) for metric in gates if metric.possible_loss]
    if losses and not (worse or failures or hidden):
        sentences.append(f"A loss of up to {' and '.join(losses)} is still possible.")
    if ignored := [metric for metric in result.metrics if not metric.gates and _is_harm(metric)]:
        sentences.append(f"The candidate is worse in {_names(ignored)}, which does not decide the result.")
    result.not_measured = [*_not_compared(gates), *_not_measured(result, runs)]
    result.summary = " ".join([*sentences, *result.not_measured])
    in_doubt = any(metric_named(metric.metric).bounded for metric in (*worse, *unsure))
    if in_doubt or ignored or result.candidate_failures or not result.quality_measured:
        _withhold_savings(result)


def _explain_too_little_data(
    result: Comparison, unsure: list[MetricComparison], runs: pl.DataFrame
) -> list[str]:
    """Set `runs_needed`, and return the sentences that say what is lacking."""
    if lacking := [metric for metric in unsure if metric.overall is None]:
        reason = f"the sides have no similar runs with a value for {_names(lacking)}"
    else:
        reason = f"a loss of {result.margin:.0%} in {_names(unsure)} cannot be ruled out"
    # Symptoms only stand in for a score, so the need for scored runs comes first.
    neediest = max([m for m in unsure if _is_score(m)] or unsure, key=lambda m: m.runs_needed or 0)
    result.runs_needed = needed = max(metric.runs_needed or 0 for metric in unsure)
    have, sizes = _runs_with(runs, neediest.metric), (result.baseline.runs, result.candidate.runs)
    if neediest.metric == SYMPTOM_RATE and not any(have):
        return [f"No run has a value for {SYMPTOM_RATE}."]
    unit = "scored runs" if _is_score(neediest) else "runs" if have == sizes else "runs with a value"
    advice = f"Each side needs about {needed:,} {unit}"
    if neediest.overall is None and all(have):
        advice += " of the same kinds of work"
    elif have != sizes:
        advice += f"; the baseline has {have[0]:,} and the candidate {have[1]:,}"
        if all(have):
            in_all = max(needed * size / count for size, count in zip(sizes, have, strict=True))
            advice += f". At that rate, it takes about {math.ceil(in_all):,} runs a side"
    return [f"Too little data: {reason}.", f"{advice}."]


def _not_compared(gates: list[MetricComparison]) -> list[str]:
    """Say how many of the candidate's runs were left out, for the first gating metric that lacks many."""
    for metric in gates:
        if metric.overall and metric.unmatched:
            left_out = metric.unmatched.candidate_runs
            in_all = left_out + metric.overall.candidate_runs
            if left_out > _MAX_UNMATCHED_SHARE * in_all or _hides_loss(metric):
                return [
                    f"{metric.metric} leaves out {left_out:,} of the candidate's {in_all:,} runs with a"
                    " value, because the baseline has no similar runs."
                ]
    return []


def _not_measured(result: Comparison, runs: pl.DataFrame) -> list[str]:
    if any(_is_score(metric) and metric.overall for metric in result.metrics):
        return []
    sides = {"baseline": result.baseline, "candidate": result.candidate}
    unscored = [role for role, side in sides.items() if not side.scored_runs]
    cause = (
        "No run has a score"
        if len(unscored) == 2
        else f"The {unscored[0]} has no scores"
        if unscored
        else "The sides have no similar runs with the same score"
    )
    sentences = [
        f"{cause}, so wrong answers that look fine were not measured, and may have risen by any amount."
    ]
    have = _runs_with(runs, SYMPTOM_RATE)
    if not any(have):
        return [
            *sentences,
            "No run's spans can show symptoms, so refusals were not measured either. To measure quality, send"
            " scores or record the agent's replies in its spans.",
        ]
    for (role, side), count in zip(sides.items(), have, strict=True):
        if count < _MIN_SHARE_WITH_SYMPTOMS * (side.runs - side.environment_failures):
            some = f"Only {count:,}" if count else "None"
            sentences.append(f"{some} of the {role}'s {side.runs:,} runs can show symptoms.")
    return sentences


def _withhold_savings(result: Comparison) -> None:
    """Stop calling a fall in tokens, cost or latency better. A run that refuses is cheap and fast too."""
    savings = [
        estimate
        for metric in result.metrics
        if not metric_named(metric.metric).bounded
        for estimate in (metric.overall, metric.with_environment_failures, *metric.categories)
        if estimate and estimate.direction is Direction.BETTER
    ]
    for estimate in savings:
        estimate.direction = Direction.UNCLEAR
    if savings:
        result.warnings.append(
            "The fall in tokens, cost or latency is not called better, because the candidate may be doing"
            " less of its work."
        )


def _runs_with(runs: pl.DataFrame, name: str) -> tuple[int, int]:
    """Return how many runs of the baseline and of the candidate have a value for the metric."""
    if name not in runs:
        return 0, 0
    sides = runs[CANDIDATE].filter(runs[name].is_not_null())
    return int((~sides).sum()), int(sides.sum())


def _is_score(metric: MetricComparison) -> bool:
    return metric.metric.startswith(SCORE)


def _hides_loss(metric: MetricComparison) -> bool:
    return metric.unmatched is not None and metric.unmatched.direction is Direction.WORSE


def _is_harm(metric: MetricComparison) -> bool:
    is_about_quality = _is_score(metric) or metric.metric in (SYMPTOM_RATE, FAILURE_RATE)
    return is_about_quality and metric.overall is not None and metric.overall.direction is Direction.WORSE


def _names(metrics: list[MetricComparison]) -> str:
    return ", ".join(metric.metric for metric in metrics)


def _loss(metric: MetricComparison) -> str:
    if metric.unit and not metric.unit.is_quality:
        return f"{metric.unit.number(abs(metric.unit.change(metric.possible_loss or 0)))} in {metric.metric}"
    unit = " points" if metric_named(metric.metric).bounded else "%"
    return f"{100 * (metric.possible_loss or 0):.1f}{unit} in {metric.metric}"


def _where_worse(metric: MetricComparison) -> str:
    overall = metric.overall and metric.overall.direction is Direction.WORSE
    categories = [each.category for each in metric.categories if each.direction is Direction.WORSE]
    places = ["overall"] if overall else []
    if categories:
        places.append(f"on {', '.join(categories)}")
    return f"{metric.metric} {' and '.join(places)}"
