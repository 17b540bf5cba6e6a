"""Every query of every dashboard, on the demo's fleet in the real engine, and through Debian's promtool."""

import json
import re
import shutil
import subprocess
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pytest

from fleetlens.demo import world
from fleetlens_core.clock import HOUR, rfc3339
from testkit.api import api_client, every_item
from testkit.traces import START
from tests.support.grafana import BOARDS, CLICKHOUSE, Viewer, panels, promql, query_variables

pytestmark = pytest.mark.system

PEER = Path(__file__).parents[2] / ".peers" / "promtool"
SINCE, NOW = START - HOUR, START + world.HISTORY
RANGE = {"since": rfc3339(SINCE), "until": rfc3339(NOW + HOUR)}
SCORE = "task_success"


@pytest.fixture(scope="module")
def fleet(played_demo):
    return played_demo[0]


@pytest.fixture(scope="module")
def api(fleet):
    return api_client(fleet)


@pytest.fixture(scope="module")
def viewer(fleet):
    return Viewer(fleet.store, SINCE, NOW + HOUR, {"trace_id": fleet.findings("loop")[0].trace_id})


def is_number(field):
    return pa.types.is_integer(field.type) or pa.types.is_floating(field.type)


def types_of(viewer, board, sql):
    """Arrow shows a DateTime as a number, so ClickHouse is asked."""
    return dict(row[:2] for row in viewer.store.rows(f"DESCRIBE ({viewer.expand(board, sql)})"))


@pytest.mark.parametrize(
    ("board", "panel"),
    [pytest.param(b, p, id=f"{b}-{p['type']}-{p['title']}") for b, p in panels(CLICKHOUSE)],
)
def test_a_panel_gets_rows_in_the_shape_that_it_needs(viewer, board, panel):
    [target] = panel["targets"]
    rows = viewer.run(board, target["rawSql"])
    assert target["format"] == {"timeseries": 0, "stat": 1, "table": 1, "traces": 3}[panel["type"]]
    assert [name for name in rows.column_names if rows[name].null_count == len(rows)] == []
    styled = {
        override["matcher"]["options"] for override in panel.get("fieldConfig", {}).get("overrides", [])
    }
    assert styled <= set(rows.column_names)
    types = types_of(viewer, board, target["rawSql"])
    if panel["type"] == "stat":
        assert len(rows) == 1
        assert [is_number(field) for field in rows.schema] == [True]
    elif panel["type"] == "timeseries":
        assert types.pop("time").startswith("DateTime")
        assert rows["time"].to_pylist() == sorted(rows["time"].to_pylist())
        if "displayName" in panel["fieldConfig"]["defaults"]:
            assert types.pop("series") == "String"
            assert len(rows.group_by(["time", "series"]).aggregate([])) == len(rows)
        assert {is_number(rows.schema.field(name)) for name in types} == {True}
    elif panel["type"] == "table":
        assert [type_ for type_ in types.values() if re.match("Array|Map|Tuple", type_)] == []
    else:
        expected = dict.fromkeys(
            ("traceID", "spanID", "parentSpanID", "serviceName", "operationName"), "String"
        )
        expected |= dict.fromkeys(("startTime", "duration"), "Float64")
        expected |= dict.fromkeys(("tags", "serviceTags"), "Array(Map(String, String))")
        assert {name: types[name] for name in expected} == expected


@pytest.mark.parametrize("board", BOARDS)
def test_variables_have_options_and_incidents_are_marked(viewer, api, board):
    for variable in query_variables(board, CLICKHOUSE):
        options = viewer.options(board, variable["name"])
        assert {type(option) for option in options} == {str}
        assert variable.get("current", {}).get("value", "$__all") in ["$__all", *options]
    marks = viewer.marks(board)
    assert marks.column_names == ["time", "timeEnd", "text", "tags"]
    assert all(mark["time"] <= mark["timeEnd"] for mark in marks.to_pylist())
    alerted = [each for each in every_item(api, "/api/v1/incidents") if each["severity"] != "info"]
    assert alerted
    assert sorted((mark["tags"], int(mark["time"].timestamp())) for mark in marks.to_pylist()) == sorted(
        (f"{each['severity']},{each['kind']}", int(seconds(each["started_at"]))) for each in alerted
    )


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def cohorts(api, metric, **params):
    return api.get("/api/v1/cohorts", params={"metric": metric, **RANGE, **params}).json()["items"]


@pytest.mark.parametrize("agent", [None, "research"])
def test_totals_equal_the_apis(viewer, api, agent):
    viewer = viewer.choose(agent=[agent]) if agent else viewer
    only = {"agent": agent} if agent else {}
    runs = every_item(api, "/api/v1/runs", limit=1000, **only)
    assert viewer.stat("fleet", "Runs") == len(runs)
    assert viewer.stat("fleet", "Cost") == pytest.approx(sum(run["cost_usd"] or 0 for run in runs))
    for board, title, metric in [
        ("fleet", "Quality", f"score:{SCORE}"),
        ("fleet", "Failure rate", "failure_rate"),
        ("fleet", "Symptom rate", "symptom_rate"),
        ("loops", "Loop rate", "loop_rate"),
        ("context", "Exhaustion rate", "exhaustion_rate"),
        ("context", "Risk rate", "context_risk_rate"),
    ]:
        [level] = cohorts(api, metric, where=[f"agent={agent}"] if agent else [])
        assert viewer.stat(board, title) == pytest.approx(level["value"]), title


def test_loops_and_incidents_equal_the_apis(viewer, api):
    findings = every_item(api, "/api/v1/findings", kind="loop")
    loops = [each for each in findings if each["evidence"]["pattern"] != "runaway"]  # only large, not looping
    assert viewer.stat("loops", "Loops") == len(loops)
    assert viewer.stat("loops", "Wasted cost") == pytest.approx(sum(f["wasted_usd"] or 0 for f in loops))
    assert viewer.stat("loops", "Wasted tokens") == sum(f["evidence"]["wasted_tokens"] or 0 for f in loops)
    shown = {(row["Incident"], row["Status"], row["Sessions"]) for row in viewer.panel("fleet", "Incidents")}
    incidents = every_item(api, "/api/v1/incidents")
    assert shown == {(each["title"], each["status"], each["impact"]["sessions"]) for each in incidents}


@pytest.mark.parametrize(("title", "metric"), [("Quality", f"score:{SCORE}"), ("Cost per run", "cost_usd")])
def test_every_point_of_a_cohort_chart_equals_the_apis(viewer, api, title, metric):
    rows = viewer.choose(dimension="prompt_version").panel("cohorts", title)
    shown = {(row["series"], row["time"]): row["value"] for row in rows if row["value"] is not None}
    assert shown == pytest.approx(
        {
            (each["cohort"]["prompt_version"] or "(unknown)", seconds(point["at"])): point["value"]
            for each in cohorts(api, metric, by="prompt_version", step=viewer.interval)
            for point in each["series"]
        }
    )


def test_the_band_is_the_findings_own_evidence(viewer, api):
    findings = every_item(api, "/api/v1/findings", kind="cohort_regression")
    finding = next(each for each in findings if "prompt_variant" in each["cohort"])
    assert finding["id"] in viewer.options("cohorts", "finding")
    rows = viewer.choose(finding=finding["id"]).panel(
        "cohorts", "The chosen finding against its expected band"
    )
    assert [(row["time"].timestamp(), row["Cohort"], row["Low"], row["Fleet"]) for row in rows] == [
        (seconds(point["at"]), *(pytest.approx(point[key]) for key in ("observed", "low", "fleet")))
        for point in finding["evidence"]["series"]
    ]


def test_a_runs_link_opens_the_trace_that_the_api_has(viewer, api):
    trace_id = viewer.panel("loops", "Latest loops")[0]["Trace"]
    rows = viewer.choose(trace_id=f" {trace_id.upper()} ").panel("traces", "Trace")
    spans = api.get(f"/api/v1/traces/{trace_id}").json()["spans"]
    assert {
        (row["spanID"], row["parentSpanID"] or None, row["operationName"]): sorted(
            dict(tag)["key"] for tag in row["tags"]
        )
        for row in rows
    } == {
        (span["span_id"], span["parent_span_id"], span["name"]): sorted(span["attributes"]) for span in spans
    }
    run = api.get(f"/api/v1/runs/{trace_id}").json()
    start, end = rows[0]["startTime"], max(row["startTime"] + row["duration"] for row in rows)
    assert start == pytest.approx(seconds(run["started_at"]) * 1000, abs=1)
    assert end - start == pytest.approx(run["duration_seconds"] * 1000, abs=1)


@pytest.fixture(scope="module")
def promtool(tmp_path_factory):
    """Unpacked rather than installed, so that no service starts."""
    binary = Path(shutil.which("promtool") or PEER / "usr/bin/promtool")
    if not binary.exists():
        downloads = tmp_path_factory.mktemp("deb")

        def download():
            # Since Debian 13 it has a package of its own.
            tried = (
                subprocess.run(["apt-get", "download", p], cwd=downloads) for p in ("promtool", "prometheus")
            )
            return any(each.returncode == 0 for each in tried)

        if not download():
            subprocess.run(["apt-get", "update"], check=True)
            assert download()
        PEER.mkdir(parents=True, exist_ok=True)
        subprocess.run(["dpkg-deb", "--extract", next(downloads.glob("*.deb")), PEER], check=True)
    return binary


def test_promtool_accepts_every_prometheus_query(promtool, tmp_path):
    def check(expressions):
        rules = [{"record": f"query_{n}", "expr": each} for n, each in enumerate(expressions)]
        (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
        return subprocess.run(
            [promtool, "check", "rules", tmp_path / "rules.yml"], capture_output=True, text=True
        )

    checked = check(promql())
    assert checked.returncode == 0, checked.stderr
    assert f"{len(promql())} rules found" in checked.stdout
    assert check(["rate(fleetlens_spans_total)"]).returncode != 0
