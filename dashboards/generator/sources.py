"""The two data sources, and a type for ClickHouse queries, which the SDK lacks."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models.dashboard import DataSourceRef

CLICKHOUSE_PLUGIN = "grafana-clickhouse-datasource"
CLICKHOUSE = DataSourceRef(type_val=CLICKHOUSE_PLUGIN, uid="${datasource}")
PROMETHEUS = DataSourceRef(type_val="prometheus", uid="${prometheus}")


class Format(IntEnum):
    """The ClickHouse plugin's codes for result formats."""

    TIMESERIES = 0
    TABLE = 1
    TRACES = 3


@dataclass(frozen=True)
class Sql(Dataquery, Builder[Dataquery]):
    text: str
    format: Format = Format.TABLE

    def build(self) -> Self:
        return self

    def to_json(self) -> dict[str, object]:
        return {
            "refId": "A",
            "datasource": CLICKHOUSE,
            "editorType": "sql",
            "rawSql": tidy(self.text),
            "format": self.format.value,
            "queryType": self.format.name.lower(),
        }


def tidy(sql: str) -> str:
    """Remove the indentation, because people read the query in Grafana's editor."""
    return "\n".join(line.strip() for line in sql.strip().splitlines())
