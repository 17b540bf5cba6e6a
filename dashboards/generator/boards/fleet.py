from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.generator.frame import board
from dashboards.generator.panels import TRACE_COLUMN, bars, lines, listing, total
from dashboards.generator.selections import (
    CLOSED_RUNS,
    COST_PER_RUN,
    EXHAUSTION_RATE,
    FAILURE_RATE,
    INCIDENTS,
    LATENCY,
    LOOP_RATE,
    RUNS,
    SCORE,
    Figure,
    columns,
    scores,
)

_RUNS = Figure("Runs", "count()", "short", "Every run that started, whether or not its spans were kept.")
_COST = Figure("Cost", "sum(cost_usd)", "currencyUSD", "The total cost of runs with a known price.")
_TOKENS = Figure(
    "Tokens",
    "sum(input_tokens + output_tokens)",
    "short",
    "Input tokens, including cached tokens, plus output tokens.",
)


def dashboard() -> Dashboard:
    panels = [
        listing(
            "Incidents",
            "Incidents that overlap the time range. Open incidents come first, by severity.",
            {
                "Severity": "severity",
                "Status": "status",
                "Incident": "title",
                "Summary": "summary",
                "Began": "started_at",
                "Sessions": "sessions",
                "Wasted": ("wasted_usd", "currencyUSD"),
                TRACE_COLUMN: "nullIf(examples[1], '')",
            },
            f"{INCIDENTS}\nORDER BY ended_at IS NULL DESC,"
            " indexOf(['critical', 'warning', 'info'], severity), started_at DESC",
        ),
        total(_RUNS, RUNS),
        *(total(figure, CLOSED_RUNS) for figure in (SCORE, FAILURE_RATE, LOOP_RATE, EXHAUSTION_RATE)),
        total(_COST, RUNS),
        bars(_RUNS, RUNS),
        lines(SCORE, CLOSED_RUNS),
        lines(FAILURE_RATE, CLOSED_RUNS),
        lines(LATENCY, CLOSED_RUNS),
        bars(_COST, RUNS, by="model"),
        bars(_TOKENS, RUNS, by="model"),
        listing(
            "Agents",
            "Closed runs, the busiest agent first.",
            {
                "Agent": "agent",
                "Runs": "count()",
                **columns(SCORE, FAILURE_RATE, LOOP_RATE, EXHAUSTION_RATE, COST_PER_RUN, LATENCY),
            },
            f"{CLOSED_RUNS}\nGROUP BY agent ORDER BY count() DESC, agent",
        ),
    ]
    return board("fleet", "Fleet overview", "Incidents, volume, quality and cost.", panels, [scores()])
