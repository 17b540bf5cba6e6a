from grafana_foundation_sdk.builders.dashboard import TextBoxVariable
from grafana_foundation_sdk.models.dashboard import Dashboard, DynamicConfigValue

from dashboards.generator.frame import board
from dashboards.generator.panels import TRACE_COLUMN, bars, lines, listing, total
from dashboards.generator.selections import (
    CLOSED_RUNS,
    COST_BOUND,
    COST_PER_RUN,
    EXHAUSTION_RATE,
    FAILURE_RATE,
    INCIDENTS,
    LATENCY,
    LOOP_RATE,
    RUNS,
    SCORE,
    SYMPTOM_RATE,
    Figure,
    columns,
    scores,
)
from dashboards.generator.variables import option
from fleetlens_core.settings import Settings

_RUNS = Figure("Runs", "count()", "short", "Every run that started, whether or not its spans were kept.")
_COST = Figure(
    "Cost",
    "sum(cost_usd)",
    "currencyUSD",
    "The total cost of runs with a known price. The table of agents says whether it is exact.",
)
_TOKENS = Figure(
    "Tokens",
    "sum(input_tokens + output_tokens)",
    "short",
    "Input tokens, including cached tokens, plus output tokens.",
)
_RATES = SCORE, FAILURE_RATE, SYMPTOM_RATE, LOOP_RATE, EXHAUSTION_RATE
_SYMPTOMS = Figure("Runs by symptom", "count()", "short", "Closed runs. A run may have several symptoms.")
_EXPLANATION = {
    "title": "Open the explanation in Fleetlens",
    "url": "${fleetlens_url:raw}/incidents/${__value.raw:percentencode}#explanation",
    "targetBlank": True,
}


def dashboard() -> Dashboard:
    default_url = f"http://localhost:{Settings.model_fields['port'].default}"
    url = TextBoxVariable("fleetlens_url").label("Fleetlens URL").default_value(default_url)
    panels = [
        listing(
            "Incidents",
            "Incidents that overlap the time range. Open incidents come first, by severity.",
            {
                "Severity": "severity",
                "Status": "status",
                "Incident": "title",
                "Explanation": "id",
                "Summary": "summary",
                "Began": "started_at",
                "Sessions": "sessions",
                "Wasted": ("wasted_usd", "currencyUSD"),
                TRACE_COLUMN: "nullIf(examples[1], '')",
            },
            f"{INCIDENTS}\nORDER BY ended_at IS NULL DESC,"
            " indexOf(['critical', 'warning', 'info'], severity), started_at DESC",
        ).override_by_name("Explanation", [DynamicConfigValue("links", [_EXPLANATION])]),
        total(_RUNS, RUNS),
        *(total(figure, CLOSED_RUNS, width=3) for figure in _RATES),
        total(_COST, RUNS, width=5),
        bars(_RUNS, RUNS),
        lines(SCORE, CLOSED_RUNS),
        lines(FAILURE_RATE, CLOSED_RUNS),
        lines(LATENCY, CLOSED_RUNS),
        lines(SYMPTOM_RATE, CLOSED_RUNS),
        lines(_SYMPTOMS, CLOSED_RUNS, by="arrayJoin(symptoms)"),
        bars(_COST, RUNS, by="model"),
        bars(_TOKENS, RUNS, by="model"),
        listing(
            "Agents",
            "Closed runs, the busiest agent first.",
            {
                "Agent": "agent",
                "Runs": "count()",
                **columns(*_RATES, COST_PER_RUN),
                "Cost is": f"if(count(cost_usd) = 0, NULL, {COST_BOUND})",
                **columns(LATENCY),
            },
            f"{CLOSED_RUNS}\nGROUP BY agent ORDER BY count() DESC, agent",
        ),
    ]
    variables = scores(), url.current(option(default_url))
    return board("fleet", "Fleet overview", "Incidents, volume, quality and cost.", panels, variables)
