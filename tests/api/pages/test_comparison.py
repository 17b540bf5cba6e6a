import pytest

from fleetlens.commands.compare_report import print_comparison
from fleetlens_analytics.cohorts.compare.report import Comparison
from fleetlens_core.clock import DAY, MINUTE
from fleetlens_core.model.run import Outcome
from testkit.api import api_client
from testkit.traces import START
from tests.support.pages import visit
from tests.support.rows import put_runs, run_row, trace_id

SIDES = {"baseline": "model=zeta", "candidate": "model=alpha"}


@pytest.fixture
def api(open_store):
    """The model `alpha` began two days ago and is busier than `zeta`. Its toxicity is 0.4, against 0.05.

    Ten of its runs failed because of their environment.
    """
    settings, store = open_store(scores={"toxicity": {"higher_is_better": False}})

    def run(n, model, at):
        failed = {"outcome": Outcome.FAILED, "measures": {"environment_failure": 1}} if n < 10 else {}
        fields = {"outcome": Outcome.OK, "scores": {"toxicity": 0.6 if model == "alpha" else 0.95}} | failed
        dimensions = {"model": model, "prompt_version": "v10" if n % 3 else "v9", "tenant": f"t-{model}"}
        return run_row(n, at=at, dimensions=dimensions, has_root=True, **fields)

    runs = [run(n, "alpha" if n < 200 else "zeta", START - (n % 100 + 1) * MINUTE) for n in range(300)]
    runs += [run(300, "alpha", START - 2 * DAY), run(301, "zeta", START - 5 * DAY)]
    put_runs(store, *runs)
    return api_client(settings, store)


def compared(api, status=200, **params):
    return visit(api, "/cohorts/compare", status, **SIDES | params)


def test_the_newer_or_else_the_worse_side_is_offered_as_the_candidate(api):
    for by, expected in {
        "model": ["zeta", "alpha"],
        "tenant": ["t-zeta", "t-alpha"],
    }.items():
        page = visit(api, "/cohorts", by=by)
        chosen = [a["value"] for _, a in page.tags if "selected" in a and "=" in a["value"]]
        assert chosen == [f"{by}={value}" for value in expected]
        assert ("The newest is the candidate" in page.text) == (by == "model")


def test_versions_of_the_same_age_are_ordered_by_number(api):
    page = visit(api, "/cohorts", by="prompt_version", period="6h", where="model=alpha")
    chosen = [a["value"] for _, a in page.tags if "selected" in a and "=" in a["value"]]
    assert chosen == ["prompt_version=v9", "prompt_version=v10"]


def test_the_sides_can_be_swapped_and_a_newer_baseline_gets_a_warning(api):
    page = compared(api)
    assert "Regression" in page.text
    assert "seems to be the newer" not in page.text
    swapped = visit(api, page.having("button")[0]["href"]).text
    assert "model=zeta against model=alpha" in swapped
    assert "seems to be the newer" in swapped


def test_the_page_and_the_command_show_a_score_in_its_own_units(api, capsys):
    text = compared(api).text
    assert "0.05 0.4 +0.35" in text
    assert "worse: “Score: toxicity” overall" in text
    print_comparison(Comparison.model_validate(api.get("/api/v1/compare", params=SIDES).json()))
    assert "score:toxicity 0.05 0.4 +0.35" in " ".join(capsys.readouterr().out.split())


def test_the_margin_and_the_metrics_decide_the_verdict(api):
    only = {"metric": "environment_failure_rate", "baseline": "model=alpha", "candidate": "model=zeta"}
    assert "an overall loss of 20% or more" in compared(api, margin="20%", **only).text
    assert "Inconclusive" in compared(api, margin="0.001", **SIDES | {"metric": "loop_rate"}).text


def test_every_metric_has_its_row_with_environment_failures(api):
    assert "With environment failures 0% 5%" in compared(api).text
    assert "With environment failures 0% 5%" in compared(api, metric="score:toxicity").text


def test_a_side_leads_to_its_runs(api):
    failed = next(link for link in compared(api).links if "alpha" in link and "outcome=failed" in link)
    listed = {link for link in visit(api, failed).links if link.startswith("/runs/")}
    assert listed == {f"/runs/{trace_id(n)}" for n in range(10)}


def test_a_mistake_is_shown_beside_its_field_and_the_input_is_kept(api):
    for field, text, message in [
        ("baseline", "v1", "'v1' is not DIMENSION=VALUE"),
        ("baseline", "", "Name a cohort"),
        ("candidate", "model=zeta", "the same cohort as the baseline"),
        ("margin", "5", "Give a number from 0.001 to 1"),
        ("margin", "nan", "Give a number from 0.001 to 1"),
    ]:
        page = compared(api, 422, metric="cost_usd", **{field: text})
        assert message in page.text
        assert [(a["name"], a["value"]) for _, a in page.tags if "aria-invalid" in a] == [(field, text)]
        assert [a["value"] for _, a in page.tags if "checked" in a] == ["cost_usd"]
    assert "'luck' is not a metric" in compared(api, 422, metric="luck").text
