from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.generator.frame import board
from dashboards.generator.panels import TRACE_COLUMN, bars, lines, listing, total
from dashboards.generator.selections import (
    CLOSED_RUNS,
    EXHAUSTION_RATE,
    RUN_FINDINGS,
    RUNS,
    Figure,
    columns,
    share_with,
)

_FINDINGS = f"{RUN_FINDINGS}\nAND kind IN ('context_risk', 'context_exhausted')"
_LARGEST_PART = "nullIf(JSONExtractString(evidence, 'filled_by', 1, 'source'), '')"

_RISK_RATE = Figure(
    "Risk rate",
    share_with("context_risk"),
    "percentunit",
    "The share of closed runs that were forecast to run out of context.",
)
_PEAK = Figure(
    "Peak share, 95th percentile",
    "quantileTDigest(0.95)(peak_context_share)",
    "percentunit",
    "How much of the model's input limit a run's largest prompt uses. The percentile is an estimate.",
)
_COMPACTED = Figure(
    "Compaction rate",
    "avg(compactions > 0)",
    "percentunit",
    "The share of closed runs that shortened their history.",
)
_BLIND = Figure(
    "Share not known",
    "avgOrNull(peak_context_share IS NULL)",
    "percentunit",
    "The share of closed runs with no token counts or no known context limit. They get no warnings.",
)
_COUNT = Figure(
    "Context findings", "count()", "short", "Context warnings and exhaustions, by time of detection."
)


def dashboard() -> Dashboard:
    panels = [
        total(EXHAUSTION_RATE, CLOSED_RUNS, 5),
        total(_RISK_RATE, CLOSED_RUNS, 5),
        total(_PEAK, CLOSED_RUNS, 5),
        total(_COMPACTED, CLOSED_RUNS, 5),
        total(_BLIND, CLOSED_RUNS),
        lines(_PEAK, CLOSED_RUNS),
        bars(_COUNT, _FINDINGS, by="kind", at="detected_at"),
        listing(
            "Fullest runs",
            "Open runs with a context warning come first.",
            {
                TRACE_COLUMN: "trace_id",
                "State": "state",
                "Agent": "agent",
                "Model": "model",
                "Peak share": ("peak_context_share", "percentunit"),
                "Peak tokens": ("peak_context_tokens", "short"),
                "Compactions": "compactions",
                "Outcome": "outcome",
                "Started": "started_at",
            },
            f"{RUNS}\nAND peak_context_share IS NOT NULL"
            "\nORDER BY state = 'open' AND has(finding_kinds, 'context_risk') DESC, peak_context_share DESC",
        ),
        listing(
            "What filled the context",
            "The largest part of the prompt, in runs that got a warning or ran out of context.",
            {"Agent": "agent", "Largest part": _LARGEST_PART, "Runs": "uniqExact(trace_id)"},
            f'{_FINDINGS}\nGROUP BY agent, "Largest part" ORDER BY "Runs" DESC',
            width=10,
        ),
        listing(
            "Budget by agent and model",
            "Closed runs, the fullest first.",
            {"Agent": "agent", "Model": "model", "Runs": "count()", **columns(_PEAK, EXHAUSTION_RATE)},
            f'{CLOSED_RUNS}\nGROUP BY agent, model ORDER BY "{_PEAK.title}" DESC',
            width=14,
        ),
        listing(
            "Latest context findings",
            "Newest first.",
            {
                TRACE_COLUMN: "trace_id",
                "Detected": "detected_at",
                "Kind": "kind",
                "Agent": "agent",
                "Summary": "summary",
            },
            f"{_FINDINGS}\nORDER BY detected_at DESC",
        ),
    ]
    return board("context", "Context budget", "How close runs come to their models' limits.", panels)
