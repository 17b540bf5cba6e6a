from grafana_foundation_sdk.builders import table, timeseries
from grafana_foundation_sdk.models.dashboard import Dashboard, DynamicConfigValue

from dashboards.generator.frame import board
from dashboards.generator.panels import MOST_ROWS, TRACE_COLUMN, chart, lines, link_to, listing
from dashboards.generator.selections import (
    CLOSED_RUNS,
    COHORT_FINDINGS,
    COST_PER_RUN,
    FAILURE_RATE,
    LATENCY,
    LOOP_RATE,
    RUNS,
    SCORE,
    SYMPTOM_RATE,
    columns,
    scores,
)
from dashboards.generator.sources import CLICKHOUSE, Format, Sql
from dashboards.generator.variables import MOST_OPTIONS, from_sql, option, text_of
from fleetlens_core.model.kinds import COHORT_SCAN_KINDS

_COHORT = (
    "if(empty(cohort), 'the whole fleet', arrayStringConcat("
    "arrayMap((k, v) -> concat(k, '=', v), mapKeys(cohort), mapValues(cohort)), ', '))"
)
_SCAN_KINDS = ", ".join(f"'{kind}'" for kind in COHORT_SCAN_KINDS)
_ACTIVE_FIRST = "ORDER BY status = 'active' DESC, detected_at DESC, id"
_VALUE = f"dimensions[{text_of('dimension')}]"
_SERIES = {"observed": "Cohort", "expected": "Expected", "low": "Low", "high": "High", "fleet": "Fleet"}


def dashboard() -> Dashboard:
    finding = from_sql(
        "finding",
        f"SELECT id, concat(ifNull(metric, ''), ': ', {_COHORT}) AS label FROM {COHORT_FINDINGS}"
        f"\nAND kind IN ({_SCAN_KINDS})\n{_ACTIVE_FIRST} LIMIT {MOST_ROWS}",
    )
    dimension = from_sql(
        "dimension",
        f"SELECT DISTINCT arrayJoin(mapKeys(dimensions)) AS value FROM {RUNS}"
        f"\nORDER BY value LIMIT {MOST_OPTIONS}",
    ).current(option("model"))
    figures = (SCORE, FAILURE_RATE, SYMPTOM_RATE, LOOP_RATE, COST_PER_RUN, LATENCY)
    panels = [
        _findings(),
        _band(),
        *(lines(figure, CLOSED_RUNS, by=_VALUE) for figure in figures),
        listing(
            "Cohorts by the chosen dimension",
            "Raw figures for closed runs. Unlike findings, they are not adjusted for the mix of traffic.",
            {
                "Cohort": f"if({_VALUE} = '', '(unknown)', {_VALUE})",
                "Runs": "count()",
                **columns(*figures),
            },
            f'{CLOSED_RUNS}\nGROUP BY "Cohort" ORDER BY count() DESC, "Cohort"',
        ),
    ]
    description = "Cohorts that changed, and any dimension's values side by side."
    return board("cohorts", "Cohort regressions", description, panels, [finding, dimension, scores()])


def _findings() -> table.Panel:
    return listing(
        "Cohort findings",
        "Findings that are still active or were detected in the time range. Click an id to chart it.",
        {
            "Status": "status",
            "Cohort": _COHORT,
            "Metric": "metric",
            "Worse by": ("effect", "percentunit"),
            "Sessions": ("session_share", "percentunit"),
            "Began": "onset",
            "Summary": "summary",
            "Finding": "id",
            TRACE_COLUMN: "nullIf(examples[1], '')",
        },
        f"{COHORT_FINDINGS}\n{_ACTIVE_FIRST}",
    ).override_by_name("Finding", [link_to("cohorts", "Chart this finding", "finding")])


def _band() -> timeseries.Panel:
    values = ",\n".join(
        f"""JSONExtract(point, '{key}', 'Nullable(Float64)') AS "{name}\"""" for key, name in _SERIES.items()
    )
    sql = f"""
        SELECT parseDateTime64BestEffort(JSONExtractString(point, 'at'), 3, 'UTC') AS time,
        {values}
        FROM fleet_findings ARRAY JOIN JSONExtractArrayRaw(evidence, 'series') AS point
        WHERE id = {text_of("finding")}
        ORDER BY time"""
    panel = (
        chart(
            "The chosen finding against its expected band",
            "The latest measurement, in the metric's unit. 95% of healthy points fall in the band.",
            "none",
            width=24,
        )
        .datasource(CLICKHOUSE)
        .with_target(Sql(sql, Format.TIMESERIES))
    )
    edge = {"custom.lineWidth": 0, "custom.showPoints": "never"}
    looks: dict[str, tuple[str, dict[str, object]]] = {
        "Cohort": ("red", {"custom.lineWidth": 2}),
        "Expected": ("gray", {"custom.lineStyle": {"fill": "dash", "dash": [6, 6]}}),
        "Low": ("gray", {**edge}),
        "High": ("gray", {**edge, "custom.fillBelowTo": "Low", "custom.fillOpacity": 20}),
        "Fleet": ("blue", {}),
    }
    for name, (colour, look) in looks.items():
        properties = {"color": {"mode": "fixed", "fixedColor": colour}, **look}
        panel.override_by_name(name, [DynamicConfigValue(*each) for each in properties.items()])
    return panel
