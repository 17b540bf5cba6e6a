"""What every dashboard has around its panels: variables, incident marks and links to the others."""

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
    """Panels fill rows from the left. Without `filtered` there is no agent, model or environment."""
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
    # A mark's text is rendered as HTML, and titles hold names taken from spans.
    sql = f"""
        SELECT started_at AS time, greatest(started_at, ifNull(ended_at, $__toTime)) AS timeEnd,
        encodeXMLComponent(concat(title, '. ', summary)) AS text, concat(severity, ',', kind) AS tags
        FROM {incidents}
        AND severity != 'info'
        ORDER BY started_at DESC LIMIT {_MOST_MARKS}"""
    # The SDK types a target as a query of Grafana's own annotations. Any data source's query is valid.
    target = cast(Builder[model.AnnotationTarget], Sql(sql))
    return build.AnnotationQuery().name("Incidents").datasource(CLICKHOUSE).icon_color("red").target(target)
