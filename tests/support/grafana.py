"""The committed dashboards, and what Grafana and its ClickHouse plugin do to a query before it is run."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from fleetlens_core.clock import SECOND

ROOT = Path(__file__).parents[2] / "dashboards"
BOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((ROOT / "json").glob("*.json"))}
CLICKHOUSE = "grafana-clickhouse-datasource"


def panels(source):
    return [
        (name, panel)
        for name, board in BOARDS.items()
        for panel in board["panels"]
        if panel["datasource"]["type"] == source
    ]


def query_variables(board, source):
    return [v for v in BOARDS[board]["templating"]["list"] if v.get("datasource", {}).get("type") == source]


def promql():
    """Every Prometheus expression, with values for Grafana's variables."""
    found = [target["expr"] for _, panel in panels("prometheus") for target in panel["targets"]]
    for variable in query_variables("pipeline", "prometheus"):
        found.append(re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1])
    values = {"job": "fleetlens", "instance": ".*", "__rate_interval": "5m", "__range": "5m"}
    return [re.sub(r"\$(\w+)", lambda match: values[match[1]], each) for each in found]


@dataclass
class Viewer:
    """Someone with a time range, in nanoseconds, and values for some variables. The rest keep defaults."""

    store: object
    since: int
    until: int
    chosen: dict = field(default_factory=dict)
    interval: int = 300

    def choose(self, **values):
        return Viewer(self.store, self.since, self.until, {**self.chosen, **values}, self.interval)

    def run(self, board, sql):
        return self.store.arrow(self.expand(board, sql))

    def panel(self, board, title, kind=None):
        [found] = [p for p in BOARDS[board]["panels"] if p["title"] == title and kind in (None, p["type"])]
        return self.run(board, found["targets"][0]["rawSql"]).to_pylist()

    def stat(self, board, title):
        [row] = self.panel(board, title, "stat")
        return row["value"]

    def marks(self, board):
        [annotation] = BOARDS[board]["annotations"]["list"]
        return self.run(board, annotation["target"]["rawSql"])

    def options(self, board, name):
        return self.run(board, self._variable(board, name)["query"]).column(0).to_pylist()

    def expand(self, board, sql):
        start, end = (f"toDateTime({at // SECOND})" for at in (self.since, self.until))
        sql = re.sub(r"\$\{(\w+):percentencode\}", lambda m: quote(self._value(board, m[1]), safe=""), sql)
        sql = re.sub(r"\$__timeFilter\((\w+)\)", rf"\1 >= {start} AND \1 <= {end}", sql)
        sql = re.sub(
            r"\$__timeInterval\((\w+)\)",
            rf"toStartOfInterval(toDateTime(\1), INTERVAL {self.interval} second)",
            sql,
        )
        sql = sql.replace("$__fromTime", start).replace("$__toTime", end)
        assert "$" not in sql, f"an unknown macro, or a variable that is not percent-encoded: {sql}"
        return sql

    def _variable(self, board, name):
        [variable] = [each for each in BOARDS[board]["templating"]["list"] if each["name"] == name]
        return variable

    def _value(self, board, name):
        variable = self._variable(board, name)
        value = self.chosen.get(name, variable.get("current", {}).get("value"))
        if value is None:
            value = next(iter(self.options(board, name)), "") if variable["type"] == "query" else ""
        if isinstance(value, list):
            return "{" + ",".join(value) + "}"
        return variable["allValue"] if value == "$__all" else value
