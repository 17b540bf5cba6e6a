import pytest

from fleetlens_api.services import cohorts
from fleetlens_api.services.pipeline import pipeline_health
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.model.run import Outcome, State
from fleetlens_core.store.errors import OverLimitError
from testkit.traces import START, Trace
from tests.support.pages import visit
from tests.support.rows import put_runs, run_row, trace_id


@pytest.fixture
def api_with_runs(api):
    """Half of the runs on the plan `free` fail, and none on `pro`. `rare` has one run. One run is open."""

    def run(number, plan, failed):
        outcome = Outcome.FAILED if failed else Outcome.OK
        at = START - (number + 1) * MINUTE
        return run_row(number, at=at, dimensions={"plan": plan}, outcome=outcome, has_root=True, cost_usd=0.5)

    runs = [run(n, "free" if n % 2 else "pro", n % 4 == 1) for n in range(198)]
    put_runs(
        api.store, *runs, run(198, "rare", False), run(199, "pro", False), run_row(200, state=State.OPEN)
    )
    return api


def test_every_page_says_what_to_do_when_there_is_no_data(api):
    for path, shown in {
        "/": "OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318",
        "/incidents": "No incidents yet",
        "/findings": "No findings yet",
        "/cohorts": "No closed runs in this period",
        "/cohorts/compare?baseline=plan=a&candidate=plan=b": "Inconclusive",
        "/runs": "No runs yet",
        "/coverage": "No runs in this period",
    }.items():
        assert shown in visit(api, path).text


def test_pages_load_only_their_own_files(api):
    response = api.get("/runs")
    assert "unsafe" not in response.headers["Content-Security-Policy"]
    assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")
    files = [
        a.get("src") or a["href"] for tag, a in visit(api, "/runs").tags if tag in ("script", "link", "img")
    ]
    assert files
    assert all(each.startswith("/static/") and api.get(each).status_code == 200 for each in files)


def test_a_bad_url_gets_a_page_that_names_the_cause(api):
    for path, status, shown in [
        ("/runs?where=colour=red", 422, "'colour' is not a dimension"),
        ("/runs?where=agent", 422, "DIMENSION=VALUE"),
        (f"/runs?where=agent={'x' * 1000}", 422, "where"),
        ("/runs?cursor=x", 422, "cursor"),
        ("/cohorts?metric=luck", 422, "'luck' is not a metric"),
        ("/?period=1y", 422, "period"),
        (f"/incidents/{'a' * 32}", 404, "There is no incident"),
        ("/incidents/abc", 422, "incomplete or mistyped"),
        ("/runs/0123456789", 200, "No run matches"),
        ("/nowhere", 404, "Not found"),
    ]:
        assert shown in visit(api, path, status).text
    assert api.get("/api/v1/nowhere", headers={"Accept": "text/html"}).json()["error"]["code"] == "not_found"


def test_the_fleet_page_counts_closed_runs(api_with_runs):
    text = visit(api_with_runs, "/").text
    row = "support 200 \N{EN DASH} 25% $0.50"  # these runs have no symptom rate
    for shown in ("Closed runs 200", "Failure rate 25%", "$100.00 for 200 runs", row):
        assert shown in text


def test_the_fleet_page_still_shows_incidents_if_its_metrics_exceed_the_query_limits(
    api_with_runs, monkeypatch
):
    def refuse(*_, **__):
        raise OverLimitError("too slow")

    monkeypatch.setattr(cohorts, "query_means", refuse)
    text = visit(api_with_runs, "/").text
    assert "No open incidents" in text
    assert "Too many runs to count in time" in text


def test_only_a_clear_difference_is_coloured_and_a_cell_leads_to_its_runs(api_with_runs):
    page = visit(api_with_runs, "/cohorts", metric="failure_rate", by="plan", across="agent")
    shades = [cell["class"] for tag, cell in page.tags if tag == "td" and cell.get("class")][:3]
    assert shades == ["worse-3", "better-3", "neutral"]

    page = visit(api_with_runs, "/cohorts", metric="failure_rate", by="plan")
    runs = visit(api_with_runs, next(link for link in page.links if "rare" in link and "since" in link))
    assert [link for link in runs.links if link.startswith("/runs/")] == [f"/runs/{trace_id(198)}"]
    compared = visit(api_with_runs, "/cohorts/compare", baseline="plan=pro", candidate="plan=free")
    assert "Regression" in compared.text


def test_filters_are_in_the_url_and_apply_to_later_pages(api_with_runs):
    def listed(page):
        return {link for link in page.links if link.startswith("/runs/")}

    first = visit(api_with_runs, "/runs", name="plan", value="pro", state="", outcome="ok", period="6h")
    second = visit(api_with_runs, next(a["href"] for _, a in first.tags if a.get("rel") == "next"))
    assert listed(first) | listed(second) == {f"/runs/{trace_id(n)}" for n in (*range(0, 198, 2), 199)}
    assert listed(visit(api_with_runs, "/runs", state="open")) == {f"/runs/{trace_id(200)}"}
    assert api_with_runs.get("/runs", params={"find": trace_id(7).upper()}).url.path == f"/runs/{trace_id(7)}"


@pytest.mark.jobs("tracker", "cohorts", "incidents", "sampler")
def test_a_stage_is_behind_only_while_it_leaves_work_undone(fleet):
    def behind():
        return [stage.name for stage in pipeline_health(fleet.store, fleet.settings).behind]

    fleet.send(Trace().llm().root())
    fleet.advance(600, every=300)
    assert behind() == []
    fleet.clock.move_to(fleet.clock.now() + SECOND)
    fleet.simulation.load([fleet.record(Trace(at=fleet.clock.now()).llm().root())])
    fleet.clock.move_to(fleet.clock.now() + 10 * MINUTE)
    assert behind() == ["Runs and detectors"]
    fleet.advance(600, every=300)
    assert behind() == []
