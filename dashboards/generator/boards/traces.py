from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.generator.frame import board
from dashboards.generator.panels import TRACE_COLUMN, listing
from dashboards.generator.selections import RUNS
from dashboards.generator.sources import CLICKHOUSE, Format, Sql
from dashboards.generator.variables import text_of

_MOST_SPANS = 10_000
_TRACE_ID = f"lower(trimBoth({text_of('trace_id')}))"


def dashboard() -> Dashboard:
    panels = [
        listing(
            "Runs",
            "Runs with findings first, then failed runs, then the rest. Newest first within each group.",
            {
                TRACE_COLUMN: "trace_id",
                "Started": "started_at",
                "Agent": "agent",
                "Model": "model",
                "State": "state",
                "Outcome": "outcome",
                "Findings": "arrayStringConcat(finding_kinds, ', ')",
                "Spans": "spans",
                "Duration": ("duration_seconds", "s"),
                "Cost": ("cost_usd", "currencyUSD"),
                "Cost is": "if(cost_usd IS NULL, NULL, transform(bounds['cost_usd'],"
                " ['at_least', 'at_most', 'estimate'], ['at least', 'at most', 'about'], 'exact'))",
            },
            f"{RUNS}\nORDER BY empty(finding_kinds), ifNull(outcome, '') != 'failed', started_at DESC",
            height=7,
        ),
        listing(
            "Findings on this trace",
            "To find the step, search the trace below for the span's id.",
            {"Kind": "kind", "Summary": "summary", "Span": "span_id", "Detected": "detected_at"},
            f"fleet_findings WHERE trace_id = {_TRACE_ID}\nORDER BY detected_at",
            height=5,
        ),
        _waterfall(),
    ]
    trace_id = build.TextBoxVariable("trace_id").label("Trace id").default_value("")
    dashboard = board("traces", "Trace explorer", "One trace, span by span.", panels, [trace_id])
    dashboard.refresh = ""  # a refresh would reload the whole trace while someone is reading it
    return dashboard


def _tags(attributes: str) -> str:
    return f"arrayMap((k, v) -> map('key', k, 'value', v), mapKeys({attributes}), mapValues({attributes}))"


def _waterfall() -> build.Panel:
    # The panel finds its columns by these names. The query ignores the time range, so any trace opens.
    sql = f"""
        SELECT TraceId AS traceID, SpanId AS spanID, ParentSpanId AS parentSpanID,
        ServiceName AS serviceName, SpanName AS operationName, SpanKind AS kind,
        toUnixTimestamp64Micro(Timestamp) / 1e3 AS startTime, Duration / 1e6 AS duration,
        if(StatusCode = 'Error', 2, 0) AS statusCode, StatusMessage AS statusMessage,
        {_tags("SpanAttributes")} AS tags,
        {_tags("ResourceAttributes")} AS serviceTags,
        arrayMap((event, at, attributes) -> CAST((event, toUnixTimestamp64Milli(at), {_tags("attributes")}),
        'Tuple(name String, timestamp Int64, fields Array(Map(String, String)))'),
        `Events.Name`, `Events.Timestamp`, `Events.Attributes`) AS logs
        FROM otel_traces
        WHERE TraceId = {_TRACE_ID}
        ORDER BY Timestamp, SpanId
        LIMIT {_MOST_SPANS}"""
    return (
        build.Panel()
        .type("traces")
        .title("Trace")
        .description(
            f"Click a run's trace id, or paste one above. Shows the first {_MOST_SPANS:,} spans. If sampling"
            " did not keep the trace, its spans disappear after sampling.hot_window."
        )
        .datasource(CLICKHOUSE)
        .with_target(Sql(sql, Format.TRACES))
        .span(24)
        .height(22)
    )
