"""Dashboard variables, and the only safe ways to put their values into SQL.

A value may come from a span or from a link, so it is untrusted. Grafana's quoting formats do not escape
a backslash, and in ClickHouse a backslash can cancel the escape of a quote. So values are percent-encoded,
which removes both quotes and backslashes.
"""

from collections.abc import Sequence

from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.models.dashboard import VariableOption, VariableRefresh

from dashboards.generator.sources import CLICKHOUSE, CLICKHOUSE_PLUGIN, tidy

FILTERS = ("agent", "model", "environment")
MOST_OPTIONS = 1000

# "All" is a special value. The list of all options would leave out runs with no value for the dimension.
_ALL = "__all__"


def text_of(variable: str) -> str:
    return f"decodeURLComponent('${{{variable}:percentencode}}')"


def is_all(variable: str) -> str:
    return f"'${{{variable}:percentencode}}' = '{_ALL}'"


def among(variable: str, value: str) -> str:
    return f"has(extractAll({text_of(variable)}, '[^,{{}}]+'), {_option(value)})"


def _option(value: str) -> str:
    """Replace `,`, `{` and `}` with full-width characters, because Grafana joins values as {a,b}."""
    sql = f"ifNull({value}, '')"
    for plain, wide in zip(",{}", "\uff0c\uff5b\uff5d", strict=True):
        sql = f"replaceAll({sql}, '{plain}', '{wide}')"
    return sql


def option(value: str, text: str | None = None) -> VariableOption:
    return VariableOption(text=text or value, value=value)


def clickhouse() -> build.DatasourceVariable:
    return (
        build.DatasourceVariable("datasource")
        .label("ClickHouse")
        .type(CLICKHOUSE_PLUGIN)
        .current(option("fleetlens-clickhouse", "Fleetlens"))
    )


def from_sql(name: str, sql: str) -> build.QueryVariable:
    """Build a variable from a query. If it has two columns, they are the value and its label."""
    return (
        build.QueryVariable(name)
        .label(name.capitalize())
        .datasource(CLICKHOUSE)
        .query(tidy(sql))
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    )


def several(variable: build.QueryVariable) -> build.QueryVariable:
    return variable.multi(True).include_all(True).current(option("$__all", "All"))


def filters() -> Sequence[build.QueryVariable]:
    return [
        several(
            from_sql(
                name,
                f"""
                SELECT DISTINCT {_option(name)} AS value FROM fleet_runs
                WHERE $__timeFilter(started_at) AND {name} IS NOT NULL
                ORDER BY value LIMIT {MOST_OPTIONS}""",
            )
        ).all_value(_ALL)
        for name in FILTERS
    ]
