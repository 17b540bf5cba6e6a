import importlib
import json
import pkgutil
import re
from xml.etree import ElementTree

import yaml
from prometheus_client import REGISTRY

from dashboards.generator.files import JSON_DIR, rendered
from fleetlens_core.settings import Settings
from fleetlens_core.store.migrations import tables
from tests.support.grafana import BOARDS, CLICKHOUSE, ROOT, panels, promql

PUBLIC_VIEWS = {"fleet_runs", "fleet_findings", "fleet_incidents", "otel_traces"}


def test_the_committed_json_is_what_the_generator_writes():
    committed = {path.name: path.read_text() for path in JSON_DIR.iterdir()}
    generated = rendered()
    stale = [name for name in {*committed, *generated} if committed.get(name) != generated.get(name)]
    assert not stale, "Run `python -m dashboards.generator` and commit dashboards/json."


def test_panels_fill_the_grid_without_overlap():
    for name, board in BOARDS.items():
        cells = [
            (x, y)
            for at in (panel["gridPos"] for panel in board["panels"])
            for x in range(at["x"], at["x"] + at["w"])
            for y in range(at["y"], at["y"] + at["h"])
        ]
        assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)], name


def test_every_variable_that_a_dashboard_uses_is_one_that_it_has():
    for name, board in BOARDS.items():
        used = set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(board)))
        assert used == {variable["name"] for variable in board["templating"]["list"]}, name


def test_links_lead_to_a_dashboard_that_has_the_variable():
    by_uid = {board["uid"]: board for board in BOARDS.values()}
    links = set(re.findall(r'"/d/([\w-]+)\?var-(\w+)=', json.dumps(BOARDS)))
    assert ("fleetlens-traces", "trace_id") in links
    for uid, variable in links:
        assert variable in [each["name"] for each in by_uid[uid]["templating"]["list"]]
    for board in BOARDS.values():
        assert [link["tags"] for link in board["links"]] == [board["tags"]] == [["fleetlens"]]


def test_sql_reads_only_the_public_views():
    assert set(re.findall(r"FROM (\w+)", json.dumps(BOARDS))) == PUBLIC_VIEWS


def exported_metrics():
    """The labels of every series name that some role's /metrics can give."""
    for package in map(importlib.import_module, ("fleetlens_collector", "fleetlens_analytics", "fleetlens")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
    exported = {}
    for family in REGISTRY.collect():
        name = family.name + ("_total" if family.type == "counter" else "")
        # A labelled metric has no samples until it is used, so only its collector knows the labels.
        exported[name] = set(getattr(REGISTRY._names_to_collectors.get(name), "_labelnames", ()))
    return exported


def test_prometheus_queries_name_only_metrics_and_labels_that_are_exported():
    exported = exported_metrics()
    for expression in promql():
        [metric] = re.findall(r"\b[a-z]+(?:_[a-z]+)+\b", re.sub(r'"[^"]*"', "", expression))
        assert metric in exported
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expression)))
        assert {*grouped, *re.findall(r'(\w+)=~?"', expression)} <= {"job", "instance", *exported[metric]}


def test_provisioning_agrees_with_the_dashboards_and_the_schema(store):
    provisioning = ROOT / "provisioning"
    [source] = yaml.safe_load((provisioning / "datasources/fleetlens.yaml").read_text())["datasources"]
    for board in BOARDS.values():
        variable = board["templating"]["list"][0]
        assert (variable["query"], variable["current"]["value"]) == (source["type"], source["uid"])
    assert {panel["datasource"]["uid"] for _, panel in panels(CLICKHOUSE)} == {"${datasource}"}
    user, database = source["jsonData"]["username"], source["jsonData"]["defaultDatabase"]
    assert database == Settings().clickhouse.database

    sql = re.sub(r"--.*", "", (provisioning / "clickhouse/grafana-user.sql").read_text())
    create, *grants = (each.strip() for each in sql.split(";") if each.strip())
    for statement in (create, *grants):
        assert user in store.scalar("SELECT formatQuery({sql:String})", {"sql": statement})
    xml = ElementTree.parse(provisioning / "clickhouse/grafana-user.xml")
    assert [f"{query.text} TO {user}" for query in xml.findall(f"users/{user}/grants/query")] == grants

    definitions = " ".join(store.scalar(f"SHOW CREATE VIEW {view}") for view in PUBLIC_VIEWS)
    read = {table.name for table in tables()} & set(re.findall(r"FROM (?:\w+\.)?(\w+)", definitions))
    granted = {re.fullmatch(rf"GRANT SELECT ON {database}\.(\S+) TO {user}", each)[1] for each in grants}
    assert granted == PUBLIC_VIEWS | {f"{table}*" for table in read}
