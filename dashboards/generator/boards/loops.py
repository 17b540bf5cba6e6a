from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.generator.frame import board
from dashboards.generator.panels import TRACE_COLUMN, bars, lines, listing, total
from dashboards.generator.selections import CLOSED_RUNS, LOOP_RATE, RUN_FINDINGS, RUNS, Figure, columns

# A `loop` finding may be only a suspicion, or a large run. The run says whether it counts.
_LOOPS = (
    f"{RUN_FINDINGS}\nAND kind = 'loop' AND trace_id GLOBAL IN (SELECT trace_id FROM fleet_runs"
    " WHERE looped AND started_at >= $__fromTime - INTERVAL 1 DAY AND started_at <= $__toTime)"
)
_PATTERN = "JSONExtractString(evidence, 'pattern')"

_COUNT = Figure(
    "Loops",
    "count()",
    "short",
    "Loops, by time of detection, in runs that started at most a day before the time range."
    " A run can have several.",
)
_OPEN = Figure(
    "Open runs that looped",
    "countIf(state = 'open' AND looped)",
    "short",
    "Counts runs that started in the time range. Some may have stopped looping since.",
)
_COST = Figure(
    "Wasted cost", "sum(wasted_usd)", "currencyUSD", "Spent on model calls after each loop's first round."
)
_TOKENS = Figure(
    "Wasted tokens",
    "sum(JSONExtract(evidence, 'wasted_tokens', 'Nullable(Int64)'))",
    "short",
    _COST.description,
)


def dashboard() -> Dashboard:
    panels = [
        total(LOOP_RATE, CLOSED_RUNS, 5),
        total(_COUNT, _LOOPS, 5),
        total(_OPEN, RUNS),
        total(_COST, _LOOPS, 5),
        total(_TOKENS, _LOOPS, 5),
        lines(LOOP_RATE, CLOSED_RUNS),
        bars(_COUNT, _LOOPS, by=_PATTERN, at="detected_at"),
        listing(
            "What runs loop on",
            "The most common loops first, each with its latest run.",
            {
                "Agent": "agent",
                "Subject": "subject",
                "Pattern": _PATTERN,
                **columns(_COUNT, _COST, _TOKENS),
                "Latest": "max(detected_at)",
                TRACE_COLUMN: "argMax(trace_id, detected_at)",
            },
            f'{_LOOPS}\nGROUP BY agent, subject, "Pattern" ORDER BY count() DESC',
        ),
        listing(
            "Latest loops",
            "Newest first.",
            {
                TRACE_COLUMN: "trace_id",
                "Detected": "detected_at",
                "Agent": "agent",
                "Summary": "summary",
                "Rounds": "JSONExtract(evidence, 'rounds', 'Nullable(UInt32)')",
                "Confidence": "confidence",
                "Wasted": ("wasted_usd", "currencyUSD"),
            },
            f"{_LOOPS}\nORDER BY detected_at DESC",
        ),
    ]
    return board("loops", "Loops", "Runs that repeat themselves, and what that costs.", panels)
