"""Chooses an incident's severity, and explains the choice in sentences that go into the alert."""

from typing import NamedTuple

from fleetlens_analytics.cohorts.metrics import is_share, rate_metric_name
from fleetlens_analytics.cohorts.score_units import ScoreUnit
from fleetlens_analytics.cohorts.wording import capitalised, cohort_words, metric_words
from fleetlens_analytics.incidents.kinds import INCIDENT_TYPES
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.model.incident import IMPACT_WINDOW, Incident, Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.incident_findings import FindingTotals
from fleetlens_core.settings.alerts import AlertSettings, Criticality

# With fewer affected sessions, their share means little: two bad sessions out of three is somebody's test.
_MIN_SESSIONS = 10
# A large effect or a long duration raises the severity only if at least this share of sessions is affected.
_NOTICEABLE_SHARE = 0.05
_LONG_DURATION = HOUR
_LARGE_CHANGE_IN_POINTS = 0.10  # for a score or a rate, which run from 0 to 1
_LARGE_RELATIVE_CHANGE = 0.50  # for tokens, cost or latency, as a share of the expected value
_SEVERITIES = list(Severity)


class _Measure(NamedTuple):
    text: str
    raises_severity: bool


def choose_severity(
    incident: Incident, totals: FindingTotals, settings: AlertSettings, unit: ScoreUnit | None
) -> tuple[Severity, list[str]]:
    """Return the severity and the reasons for it. `unit` is the scale of the metric, if that is a score.

    Start from the usual severity of the incident's kind, and go up one level if any measure of impact is
    high. Then adjust for low confidence, for the agent's criticality, and for findings that arrived late.
    """
    measures = _measure_impact(incident, totals, settings, unit)
    reasons = [measure.text for measure in measures]
    if totals.informational:
        return Severity.INFO, [*reasons, "The findings are informational"]
    if incident.background:
        return Severity.INFO, [*reasons, "This rate is usual for the agent"]
    incident_type = INCIDENT_TYPES[incident.kind]
    rank = incident_type.usual_severity.rank + any(measure.raises_severity for measure in measures)
    if incident_type.only_costs_money and (totals.recent_usd or 0) >= settings.critical_usd:
        rank = Severity.CRITICAL.rank
    if rank > (highest := incident_type.highest_severity).rank:
        rank = highest.rank
        reasons.append(f"This kind of incident does not rise above {highest}, however large its impact")
    if not totals.sure:
        rank -= 1
        reasons.append("Lowered because confidence is low")
    # Each of these regressions would have sent an alert, had it opened an incident of its own.
    if explained := [each for each in totals.related_metrics if each != rate_metric_name(incident.kind)]:
        rank = max(rank, Severity.WARNING.rank)
        reasons.append(f"These runs explain a regression in {', '.join(map(metric_words, explained))}")
    criticalities = {settings.criticality.get(agent, Criticality.NORMAL) for agent in incident.agents}
    if Criticality.HIGH in criticalities:
        rank += 1
        reasons.append("Raised because the agent's criticality is high")
    elif criticalities == {Criticality.LOW}:
        rank -= 1
        reasons.append("Lowered because the agent's criticality is low")
    if totals.late and rank > Severity.WARNING.rank:
        rank = Severity.WARNING.rank
        reasons.append("Limited to warning because the spans were over an hour old when they arrived")
    return _SEVERITIES[min(max(rank, 0), len(_SEVERITIES) - 1)], reasons


def effect_size(metric: str, effect: float) -> float:
    """Return the effect on a scale that all metrics share, on which 1 is a large effect."""
    return abs(effect) / (_LARGE_CHANGE_IN_POINTS if _is_in_points(metric) else _LARGE_RELATIVE_CHANGE)


def _measure_impact(
    incident: Incident, totals: FindingTotals, settings: AlertSettings, unit: ScoreUnit | None
) -> list[_Measure]:
    if incident.kind is Kind.NO_TRAFFIC:
        return [_Measure("Either the agent is down, or its spans are not reaching Fleetlens", True)]
    if incident.kind is Kind.NO_SCORES:
        return [_Measure("Runs still arrive, but without scores a drop in quality would go unnoticed", False)]
    measures = []
    share = incident.impact.session_share
    enough_sessions = incident.standing or totals.recent_sessions >= _MIN_SESSIONS
    noticeable = enough_sessions and (share or 0) >= _NOTICEABLE_SHARE
    if share is not None:
        text = f"{share:.1%} of sessions affected"
        if not incident.standing:
            text += f" ({totals.recent_sessions:,} in {_duration_text(IMPACT_WINDOW)})"
        widespread = enough_sessions and share >= settings.critical_share
        # A large cohort may be only slightly worse, so a cohort also needs half of a large effect.
        measures.append(_Measure(text, widespread and (totals.effect is None or totals.size >= 0.5)))
    if totals.effect is not None:
        measures.append(
            _Measure(_effect_text(totals.metric, totals.effect, unit), noticeable and totals.size >= 1)
        )
    if totals.release:
        # The release's regression is in this incident, and must be rated no lower than it would be alone.
        text = f"{capitalised(cohort_words(totals.release))} has {totals.release_share:.1%} of sessions"
        large = totals.release_size >= 1 and totals.release_share >= _NOTICEABLE_SHARE
        widespread = totals.release_size >= 0.5 and totals.release_share >= settings.critical_share
        measures.append(
            _Measure(f"{text}, and these runs make it worse than the one before", large or widespread)
        )
    if totals.metric_count > 1:
        measures.append(_Measure(f"{totals.metric_count} metrics changed", False))
    if (duration := totals.last_detected_at - incident.started_at) >= _LONG_DURATION:
        measures.append(_Measure(f"Ongoing for {_duration_text(duration)}", noticeable))
    if (usd := totals.recent_usd or 0) >= 0.01:
        measures.append(_Measure(f"${usd:,.2f} wasted", usd >= settings.critical_usd))
    return measures or [_Measure(f"Findings so far: {totals.findings:,}", False)]


def _is_in_points(metric: str) -> bool:
    return not metric or is_share(metric)


def _effect_text(metric: str, effect: float, unit: ScoreUnit | None) -> str:
    if unit and not unit.is_quality:
        return f"{unit.number(abs(unit.change(effect)))} away from the expected value"
    amount = f"{abs(effect) * 100:.1f} points" if _is_in_points(metric) else f"{abs(effect):.0%}"
    return f"{amount} away from the expected value"


def _duration_text(nanoseconds: int) -> str:
    hours, minutes = divmod(max(nanoseconds, 0) // MINUTE, 60)
    if hours >= 48:
        return f"{hours // 24} days"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
