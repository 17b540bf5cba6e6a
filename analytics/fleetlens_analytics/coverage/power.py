"""Says, for each agent, how small a loss of quality the cohort scan would find in an hour and in a day."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fleetlens_analytics.cohorts.frames import max_session_runs
from fleetlens_analytics.cohorts.metrics import SCORE, SYMPTOM_RATE, scanned_metrics
from fleetlens_analytics.cohorts.releases import is_release_dimension
from fleetlens_analytics.cohorts.scan.power import (
    AFFECTED_SHARE,
    CHANCE,
    MIN_EARLIER_RUNS,
    Rules,
    Traffic,
    runs_a_day_needed,
    smallest_loss,
)
from fleetlens_analytics.cohorts.scan.prompt_variants import count_releases
from fleetlens_analytics.cohorts.scan.screen import Thresholds
from fleetlens_analytics.cohorts.scan.snapshot import WORSE
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.queries.summaries.coverage import Period
from fleetlens_core.queries.summaries.power import (
    FleetTotals,
    SessionTotals,
    ValueTotals,
    fleet_totals,
    session_totals,
    value_totals,
)
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import CohortSettings
from fleetlens_core.store import Store, Values

ASSUMPTIONS = (
    f"These figures assume that a new prompt, model or version gets {AFFECTED_SHARE:.0%} of the agent's"
    f" sessions, and that traffic stays at its average. A loss of this size is then found {CHANCE:.0%} of the"
    " time. Scores that arrive late add their delay."
)

_LOSS_TO_FIND = 0.1
_MAX_LOOK_BACK = 30 * DAY
_MIN_VARIATION = 5  # with less variation than this many bad runs cause, the noise cannot be measured


@dataclass(frozen=True, kw_only=True)
class Power:
    """The API's model of the same name describes the fields."""

    metric: str
    runs: int = 0
    runs_a_day: float | None = None
    runs_per_session: float | None = None
    level: float | None = None
    in_an_hour: float | None = None
    in_a_day: float | None = None
    reason: str | None = None
    fix: str | None = None


def scan_power(
    store: Store, settings: Settings, period: Period, agents: Sequence[str], limits: Values = None
) -> dict[str, list[Power]]:
    """Return each agent's power for its scores, and last for its symptom rate."""
    scanned = scanned_metrics(settings)
    fleet = fleet_totals(store, period, scanned, limits)
    # The scan also holds runs from before the period, until its memory is full.
    length, capacity = max(fleet.last_started - fleet.first_started, HOUR), settings.cohorts.history_runs
    look_back = min(length * max(capacity - fleet.runs, 0) // max(fleet.runs, 1), _MAX_LOOK_BACK)
    totals = value_totals(store, period, max(period.since - look_back, 0), agents, limits) if agents else {}
    values: Counter[str] = Counter()
    for (agent, metric), own in totals.items():
        values[agent] += own.runs if metric else 0
    sessions = session_totals(store, period, values, max_session_runs(fleet.runs), limits) if values else {}
    powers: dict[str, list[Power]] = {agent: [] for agent in agents}
    for agent, metric in sorted(totals):
        if metric and agent in powers:
            own, all_runs = totals[agent, metric], totals[agent, ""]
            traffic = _traffic(metric, own, all_runs, sessions.get((agent, metric)), fleet, capacity)
            rules = _rules(metric, fleet, length + look_back, settings.cohorts)
            powers[agent].append(_power(metric, own, all_runs, traffic, rules))
    for agent in agents:
        if (agent, SYMPTOM_RATE) not in totals:
            powers[agent].append(_without_symptoms(settings, has_runs=(agent, "") in totals))
    return powers


def _traffic(
    metric: str,
    own: ValueTotals,
    all_runs: ValueTotals,
    sessions: SessionTotals | None,
    fleet: FleetTotals,
    capacity: int,
) -> Traffic:
    # An agent that is new in the period is measured from its first run. A burst counts as an hour's traffic.
    is_new = all_runs.runs == all_runs.runs_with_earlier
    duration = max(fleet.last_started - (all_runs.first_started if is_new else fleet.first_started), HOUR)
    inflation, session_runs = _noise(sessions) if sessions else (1, 1)
    return Traffic(
        runs_a_day=own.runs * DAY / duration,
        earlier_runs=own.runs_with_earlier * min(capacity / fleet.runs, 1),
        badness=1 - own.mean if metric.startswith(SCORE) else own.mean,
        inflation=inflation,
        session_runs=session_runs,
    )


def _noise(sums: SessionTotals) -> tuple[float, float]:
    """Return the inflation of the variance (a cluster-robust estimate), and the typical session's size."""
    mean, session_runs = sums.total / sums.runs, sums.size_squares / sums.runs
    if (binary_variation := sums.runs * mean * (1 - mean)) < _MIN_VARIATION:
        return session_runs, session_runs  # the worst case: a session's runs are all good or all bad
    by_run = sums.squares - sums.runs * mean**2
    by_session = sums.total_squares - 2 * mean * sums.size_times_total + mean**2 * sums.size_squares
    return min(
        max(by_run / binary_variation, by_session / binary_variation, 0.02), session_runs
    ), session_runs


def _rules(metric: str, fleet: FleetTotals, remembered: int, settings: CohortSettings) -> Rules:
    releases = count_releases(
        {name: n for name, n in fleet.distinct_values.items() if is_release_dimension(name, settings)}
    )
    thresholds = Thresholds(settings, fleet.metrics, metric, WORSE)
    return Rules(thresholds.for_release(releases, remembered), settings.min_effect)


def _power(metric: str, own: ValueTotals, all_runs: ValueTotals, traffic: Traffic, rules: Rules) -> Power:
    is_score = metric.startswith(SCORE)
    counted = "scored runs" if is_score else "runs that can show symptoms"
    hour = day = reason = fix = None
    if traffic.earlier_runs < MIN_EARLIER_RUNS:
        reason = f"The scan needs {MIN_EARLIER_RUNS} {counted} to start, and has {traffic.earlier_runs:,.0f}."
    else:
        hour, day = smallest_loss(traffic, rules, HOUR), smallest_loss(traffic, rules, DAY)
        if hour is None:
            when, runs = ("An hour", traffic.runs_a_day / 24) if day else ("A day", traffic.runs_a_day)
            reason = (
                f"{when} has about {runs:,.0f} {counted}, which is too few at a level of {own.mean:.0%},"
                " even if every run of the release were bad."
            )
    needed = runs_a_day_needed(_LOSS_TO_FIND, traffic, rules)
    rate_is_known = all_runs.runs_with_earlier >= MIN_EARLIER_RUNS
    if rate_is_known and needed and needed > traffic.runs_a_day and (day is None or day > _LOSS_TO_FIND):
        fix = f"To find a loss of {_LOSS_TO_FIND * 100:.0f} points in a day, the scan needs about {needed:,}"
        fix += f" {counted} a day."
        if needed > traffic.runs_a_day * all_runs.runs / own.runs:
            fix += " The agent has fewer runs than that, so test releases first with `fleetlens compare`."
        elif is_score:
            fix += " Score more runs, or let a model score them with the setting `judges`."
        else:
            fix += " Turn on content capture for all runs."
    return Power(
        metric=metric,
        runs=own.runs,
        runs_a_day=round(traffic.runs_a_day, 1) if rate_is_known else None,
        runs_per_session=round(traffic.session_runs, 1),
        level=own.mean,
        in_an_hour=hour,
        in_a_day=day,
        reason=reason,
        fix=fix,
    )


def _without_symptoms(settings: Settings, *, has_runs: bool) -> Power:
    if not settings.symptoms.names:
        return Power(metric=SYMPTOM_RATE, reason="All symptoms are switched off.")
    if not has_runs:
        return Power(metric=SYMPTOM_RATE, reason="The scan has no closed runs under this name.")
    return Power(
        metric=SYMPTOM_RATE,
        reason="No run's spans can show a symptom.",
        fix="Turn on content capture in the instrumentation.",
    )
