"""The parts that all dashboards share: variables, incident annotations and links to the other dashboards."""

from collections.abc import Sequence
from typing import cast

from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model

from dashboards.generator.selections import ALL_INCIDENTS, INCIDENTS
from dashboards.generator.sources import CLICKHOUSE, Sql
from dashboards.generator.variables import clickhouse, filters

_TAG = "fleetlens"
_MOST_MARKS = 200


def board(
    name: str,
    title: str,
    description: str,
    panels: Sequence[Builder[model.Panel]],
    variables: Sequence[Builder[model.VariableModel]] = (),
    *,
    filtered: bool = True,
) -> model.Dashboard:
    """Build a dashboard. Panels fill rows from the left.

    If `filtered` is False, the dashboard has no Agent, Model or Environment variable.
    """
    dashboard = (
        build.Dashboard(title)
        .uid(f"fleetlens-{name}")
        .description(description)
        .tags([_TAG])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .variables([clickhouse(), *(filters() if filtered else ()), *variables])
        .annotation(_incident_marks(INCIDENTS if filtered else ALL_INCIDENTS))
        .link(
            build.DashboardLink("Fleetlens")
            .type(model.DashboardLinkType.DASHBOARDS)
            .tags([_TAG])
            .include_vars(True)
            .keep_time(True)
        )
    )
    for number, panel in enumerate(panels, start=1):
        panel.build().id_val = number
        dashboard.with_panel(panel)
    return dashboard.build()


def _incident_marks(incidents: str) -> build.AnnotationQuery:
    # Escape the text: Grafana renders it as HTML, and titles contain names taken from spans.
    sql = f"""
        SELECT started_at AS time, greatest(started_at, ifNull(ended_at, $__toTime)) AS timeEnd,
        encodeXMLComponent(concat(title, '. ', summary)) AS text, concat(severity, ',', kind) AS tags
        FROM {incidents}
        AND severity != 'info'
        ORDER BY started_at DESC LIMIT {_MOST_MARKS}"""
    # The SDK's type only covers Grafana's own annotation source, but Grafana accepts any source's query.
    target = cast(Builder[model.AnnotationTarget], Sql(sql))
    return build.AnnotationQuery().name("Incidents").datasource(CLICKHOUSE).icon_color("red").target(target)
