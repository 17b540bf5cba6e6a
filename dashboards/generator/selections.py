"""SQL shared by the dashboards: row selections, and aggregates over runs.

Each selection has the form `view WHERE ...`, and applies the time range and the variables.
"""

from dataclasses import dataclass

from grafana_foundation_sdk.builders.dashboard import QueryVariable

from dashboards.generator.variables import FILTERS, MOST_OPTIONS, among, from_sql, is_all, text_of


def _chosen(name: str, or_else: str = "") -> str:
    return f"\nAND ({is_all(name)}{or_else and f' OR {or_else}'} OR {among(name, name)})"


_FILTERED = "".join(map(_chosen, FILTERS))

RUNS = f"fleet_runs\nWHERE $__timeFilter(started_at){_FILTERED}"
CLOSED_RUNS = f"{RUNS}\nAND state != 'open'"
RUN_FINDINGS = f"fleet_findings\nWHERE $__timeFilter(detected_at){_FILTERED}"

# A finding or incident that spans several agents, models or environments affects each of them, so filters
# do not hide it. The time range does not hide one that began earlier and is still going on.
COHORT_FINDINGS = (
    "fleet_findings\nWHERE metric IS NOT NULL AND trace_id IS NULL"
    "\nAND ifNull(onset, detected_at) <= $__toTime AND (status = 'active' OR detected_at >= $__fromTime)"
    + "".join(_chosen(name, f"{name} IS NULL") for name in FILTERS)
)
ALL_INCIDENTS = "fleet_incidents\nWHERE started_at <= $__toTime AND ifNull(ended_at >= $__fromTime, true)"
INCIDENTS = (
    f"{ALL_INCIDENTS}"
    f"\nAND ({is_all('agent')} OR empty(agents) OR arrayExists(each -> {among('agent', 'each')}, agents))"
    f"{_chosen('environment', 'environment IS NULL')}"
)


@dataclass(frozen=True)
class Figure:
    """A SQL aggregate, with its title and unit. If no row has a value, it gives NULL, never 0 or NaN."""

    title: str
    sql: str
    unit: str
    description: str


def share_with(kind: str) -> str:
    return f"avgOrNull(has(finding_kinds, '{kind}'))"


def columns(*figures: Figure) -> dict[str, tuple[str, str]]:
    return {figure.title: (figure.sql, figure.unit) for figure in figures}


def scores() -> QueryVariable:
    """Build the variable that `SCORE` reads. The most common score comes first, so it is the default."""
    return from_sql(
        "score",
        f"SELECT arrayJoin(mapKeys(quality)) AS value FROM {RUNS}"
        f"\nGROUP BY value ORDER BY count() DESC, value LIMIT {MOST_OPTIONS}",
    )


# Over CLOSED_RUNS, these figures have the same definitions as the API's cohort metrics.
SCORE = Figure(
    "Quality",
    f"avg(if(mapContains(quality, {text_of('score')}), quality[{text_of('score')}], NULL))",
    "percentunit",
    "The mean of the chosen score, over closed runs that have it.",
)
FAILURE_RATE = Figure(
    "Failure rate",
    "avg(outcome = 'failed')",
    "percentunit",
    "The share of closed runs that failed, among those with a known outcome.",
)
LOOP_RATE = Figure(
    "Loop rate",
    "avgOrNull(looped)",
    "percentunit",
    "The share of closed runs that looped. Runs that are only suspected, or only large, do not count.",
)
EXHAUSTION_RATE = Figure(
    "Exhaustion rate",
    share_with("context_exhausted"),
    "percentunit",
    "The share of closed runs that ran out of context.",
)
SYMPTOM_RATE = Figure(
    "Symptom rate",
    "avg(has_symptom)",
    "percentunit",
    "The share of closed runs with a symptom, such as a refusal, among those whose spans can show one.",
)
COST_PER_RUN = Figure(
    "Cost per run",
    "avg(if(has_root, cost_usd, NULL))",
    "currencyUSD",
    "The mean cost of closed runs that have a root span and a known price. It may be a bound.",
)
_MAY_BE_LOW = "max(bounds['cost_usd'] IN ('at_least', 'estimate'))"
_MAY_BE_HIGH = "max(bounds['cost_usd'] IN ('at_most', 'estimate'))"
COST_BOUND = f"['exact', 'at least', 'at most', 'about'][1 + {_MAY_BE_LOW} + 2 * {_MAY_BE_HIGH}]"
"""SQL that says how sure the cost of a group of runs is."""
LATENCY = Figure(
    "Latency, 95th percentile",
    "quantileTDigest(0.95)(if(has_root, duration_seconds, NULL))",
    "s",
    "Estimated from closed runs that have a root span.",
)
