import pytest

from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import Incident, Severity
from fleetlens_core.model.kinds import Kind
from testkit.api import api_client
from testkit.traces import START
from tests.support.grafana import BOARDS, CLICKHOUSE, Viewer, panels
from tests.support.incidents import OnCall
from tests.support.pages import visit
from tests.support.rows import finding_row, run_row


@pytest.fixture
def viewer(store):
    return Viewer(store, START - HOUR, START + HOUR)


def incident(name, **fields):
    known = {"kind": Kind.LOOP, "severity": Severity.WARNING, "started_at": START, **fields}
    return Incident(id=name, title=name, cause="", sequence=1, **known)


def test_with_no_data_every_panel_runs_and_shows_no_made_up_figure(viewer):
    counts = {"Runs", "Loops", "Open runs that looped"}
    for board, panel in panels(CLICKHOUSE):
        nothing = [{"value": 0 if panel["title"] in counts else None}] if panel["type"] == "stat" else []
        rows = viewer.choose(score="", finding="").panel(board, panel["title"], panel["type"])
        assert rows == nothing, panel["title"]


def test_any_name_can_be_chosen_and_selects_only_its_own_runs(store, viewer):
    names = ["a", "b", "a,b", "{a}", "o'brien", "C:\\agents\\", 'say "hi"', "100% + $5", "代理"]
    store.insert("summaries", [run_row(name, dimensions={"agent": name}) for name in names])
    options = viewer.options("fleet", "agent")
    selected = [viewer.choose(agent=[each], score="it's").panel("fleet", "Agents") for each in options]
    assert sorted(row["Agent"] for [row] in selected) == sorted(names)
    assert viewer.choose(agent=["a", "b"]).stat("fleet", "Runs") == 2
    assert viewer.choose(agent="a").stat("fleet", "Runs") == 1
    assert viewer.choose(trace_id="not \\' an id").panel("traces", "Trace") == []


def test_all_includes_runs_that_do_not_show_the_dimension(store, viewer):
    store.insert("summaries", [run_row(1), run_row(2, dimensions={"environment": "prod"})])
    assert viewer.stat("fleet", "Runs") == 2
    assert viewer.choose(environment=["prod"]).stat("fleet", "Runs") == 1


def test_a_chart_keeps_the_busiest_agents(store, viewer):
    runs = [run_row((n, each), dimensions={"agent": f"{n:02}"}) for n in range(1, 21) for each in range(n)]
    store.insert("summaries", runs)
    shown = {row["series"]: row["value"] for row in viewer.panel("fleet", "Runs", "timeseries")}
    assert shown == {f"{n:02}": n for n in range(9, 21)}


def test_incidents_that_began_before_the_range_or_span_agents_are_not_hidden(store, viewer):
    long_ago = START - DAY
    incidents = [
        incident("over", agent="a", started_at=long_ago, ended_at=long_ago + HOUR),
        incident("old", agent="a", started_at=long_ago, severity=Severity.CRITICAL),
        incident("shared", agents=["b", "a"], started_at=START - 1),
        incident("<b>fleet</b>"),
        incident("other", agent="b"),
    ]
    store.insert("incidents", incidents)
    viewer = viewer.choose(agent=["a"], environment=["prod"])
    assert [row["Incident"] for row in viewer.panel("fleet", "Incidents")] == [
        "old",
        "<b>fleet</b>",
        "shared",
    ]
    assert viewer.marks("fleet")["text"].to_pylist() == ["&lt;b&gt;fleet&lt;/b&gt;. ", "shared. ", "old. "]


def test_an_incidents_link_opens_its_explanation(open_store):
    desk = OnCall(open_store)
    desk.find()
    [row] = Viewer(desk.store, START - HOUR, START + HOUR).panel("fleet", "Incidents")
    overrides = BOARDS["fleet"]["panels"][0]["fieldConfig"]["overrides"]
    [links] = next(each["properties"] for each in overrides if each["matcher"]["options"] == "Explanation")
    url = links["value"][0]["url"].replace("${__value.raw:percentencode}", row["Explanation"])
    path, anchor = url.removeprefix("${fleetlens_url:raw}").split("#")
    assert anchor in [attributes.get("id") for _, attributes in visit(api_client(desk), path).tags]


def test_symptoms_count_only_runs_that_can_show_them(store, viewer):
    both = {"symptom_rate": 1, "symptom:refusal": 1, "symptom:gave_up": 1}
    measures = [both, {**both, "symptom:gave_up": 0}, {"symptom_rate": 0}, {"symptom_rate": 0}, {}]
    store.insert("summaries", [run_row(n, measures=each) for n, each in enumerate(measures)])
    assert viewer.stat("fleet", "Symptom rate") == 0.5
    shown = {row["series"]: row["value"] for row in viewer.panel("fleet", "Runs by symptom")}
    assert shown == {"refusal": 2, "gave_up": 1}


def test_a_regression_shows_for_as_long_as_it_is_active(store, viewer):
    old = {"kind": Kind.COHORT_REGRESSION, "metric": "tokens", "detected_at": START - DAY}
    findings = [
        finding_row(1, cohort={"region": "eu"}, **old),
        finding_row(2, cohort={"region": "us"}, status=FindingStatus.RESOLVED, **old),
        finding_row(3, cohort={"agent": "b"}, **old),
    ]
    store.insert("findings", findings)
    rows = viewer.choose(agent=["a"]).panel("cohorts", "Cohort findings")
    assert [row["Cohort"] for row in rows] == ["region=eu"]
