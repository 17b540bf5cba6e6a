"""Panel builders, which give all dashboards the same look and links. A full-width panel has width 24."""

from collections.abc import Mapping

from grafana_foundation_sdk.builders import common, stat, table, timeseries
from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models.dashboard import DynamicConfigValue, FieldColorModeId

from dashboards.generator.selections import Figure
from dashboards.generator.sources import CLICKHOUSE, Format, Sql
from dashboards.generator.variables import FILTERS

MOST_ROWS = 100
TRACE_COLUMN = "Trace"
"""A table column with this name links to the trace explorer."""

_MOST_LINES = 12  # more lines are hard to tell apart
_MOST_POINTS = 60  # few points, because a rate needs many runs in each point
_UNKNOWN = "\u2013"
_CARRIED = "".join(f"&${{{name}:queryparam}}" for name in ("datasource", *FILTERS))


def link_to(board: str, title: str, variable: str, value: str = "__value.raw") -> DynamicConfigValue:
    url = f"/d/fleetlens-{board}?var-{variable}=${{{value}:percentencode}}&${{__url_time_range}}{_CARRIED}"
    return DynamicConfigValue("links", [{"title": title, "url": url}])


def number(title: str, description: str, unit: str, width: int = 4) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .no_value(_UNKNOWN)
        .span(width)
        .height(4)
        .graph_mode(style.BigValueGraphMode.NONE)
        .color_mode(style.BigValueColorMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def chart(title: str, description: str, unit: str, width: int = 12) -> timeseries.Panel:
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .span(width)
        .height(8)
        .axis_soft_min(0)
        .color_scheme(build.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
        .tooltip(
            common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING)
        )
        .legend(
            common.VizLegendOptions()
            .show_legend(True)
            .display_mode(style.LegendDisplayMode.LIST)
            .placement(style.LegendPlacement.BOTTOM)
        )
    )


def total(figure: Figure, rows: str, width: int = 4) -> stat.Panel:
    """Build a panel that shows one figure for the whole time range."""
    return (
        number(figure.title, figure.description, figure.unit, width)
        .datasource(CLICKHOUSE)
        .with_target(Sql(f"SELECT {figure.sql} AS value\nFROM {rows}"))
    )


def lines(
    figure: Figure, rows: str, *, by: str = "agent", at: str = "started_at", width: int = 12
) -> timeseries.Panel:
    """Build a chart of a figure over time, with a line for each of the most common values of `by`."""
    sql = f"""
        SELECT time, series, value FROM (
        SELECT *, dense_rank() OVER (ORDER BY size DESC, series) AS place FROM (
        SELECT $__timeInterval({at}) AS time, ifNull(nullIf({by}, ''), '(unknown)') AS series,
        toFloat64({figure.sql}) AS value, sum(count()) OVER (PARTITION BY series) AS size
        FROM {rows}
        GROUP BY time, series))
        WHERE place <= {_MOST_LINES}
        ORDER BY time, series"""
    return (
        chart(figure.title, f"{figure.description} Shows the {_MOST_LINES} busiest.", figure.unit, width)
        .datasource(CLICKHOUSE)
        .with_target(Sql(sql, Format.TIMESERIES))
        .display_name("${__field.labels.series}")
        .interval("1m")
        .max_data_points(_MOST_POINTS)
    )


def bars(
    figure: Figure, rows: str, *, by: str = "agent", at: str = "started_at", width: int = 12
) -> timeseries.Panel:
    """Like `lines`, but with stacked bars. Use it for a figure that can be summed."""
    return (
        lines(figure, rows, by=by, at=at, width=width)
        .draw_style(style.GraphDrawStyle.BARS)
        .bar_alignment(style.BarAlignment.AFTER)
        .fill_opacity(70)
        .show_points(style.VisibilityMode.NEVER)
        .stacking(common.StackingConfig().mode(style.StackingMode.NORMAL))
    )


def listing(
    title: str,
    description: str,
    columns: Mapping[str, str | tuple[str, str]],
    clauses: str,
    *,
    width: int = 24,
    height: int = 9,
) -> table.Panel:
    """Build a table. `columns` maps a heading to its SQL, or to (SQL, unit). `clauses` follows `FROM`."""
    panel = table.Panel().title(title).description(f"{description} Shows up to {MOST_ROWS} rows.")
    selected = []
    for heading, column in columns.items():
        sql, unit = (column, None) if isinstance(column, str) else column
        selected.append(f'{sql} AS "{heading}"')
        if unit:
            panel.override_by_name(heading, [DynamicConfigValue("unit", unit)])
        elif heading == TRACE_COLUMN:
            panel.override_by_name(heading, [link_to("traces", "Open the trace", "trace_id")])
        elif heading == "Summary":
            panel.override_by_name(heading, [DynamicConfigValue("custom.minWidth", 520)])
    select = ",\n".join(selected)
    return (
        panel.datasource(CLICKHOUSE)
        .with_target(Sql(f"SELECT {select}\nFROM {clauses}\nLIMIT {MOST_ROWS}"))
        .no_value(_UNKNOWN)
        .inspect(True)
        .span(width)
        .height(height)
    )
