import pytest

from fleetlens_analytics.cohorts.query import (
    Mean,
    metric_names,
    query_cohorts,
    query_cohorts_by_time_steps,
    query_means,
)
from fleetlens_analytics.cohorts.scan.job import CohortScan
from fleetlens_core.clock import DAY, MINUTE, SECOND
from fleetlens_core.model.run import Outcome, State
from testkit.api import api_client
from testkit.traces import START
from tests.support.summaries import summary, write

AWKWARD = "it's \\ {x:String}"


@pytest.fixture
def served(open_store):
    """The region AWKWARD scores 90% for an hour, then 50% for half an hour with v2. `us` scores 100%."""
    settings, store = open_store()
    runs = []
    for n in range(1800):
        late, region = n >= 1200, AWKWARD if n % 2 else "us"
        dimensions = {"region": region, "prompt_version": "v2" if late and n % 2 else "v1"}
        score = region == "us" or (n // 2 % 2 if late else n // 2 % 10) > 0
        fields = {"input_tokens": n, "output_tokens": 0, "outcome": Outcome.OK, "session_id": f"s{n // 6}"}
        runs.append(summary(START + n * 3 * SECOND, dimensions, score=score, **fields))
    write(store, [*runs, summary(START, {"region": "us"}, score=0, state=State.OPEN)])
    write(store, runs[:100])
    return settings, store, api_client(settings, store)


def test_a_metric_is_given_by_cohort_and_over_time(served):
    query = {"metric": "score:success", "by": "region", "step": 1800}
    awkward, us = served[2].get("/api/v1/cohorts", params=query).json()["items"]
    assert (us["cohort"], us["runs"], us["sessions"], us["value"]) == ({"region": "us"}, 900, 300, 1)
    assert 0.98 < us["low"] < us["high"] == 1
    assert [(point["runs"], point["value"]) for point in awkward["series"]] == [
        (300, 0.9),
        (300, 0.9),
        (300, 0.5),
    ]
    assert all(point["low"] < point["value"] < point["high"] for point in awkward["series"])


def test_amounts_have_quantiles_and_cohorts_can_be_narrowed_and_limited(served):
    query = {"metric": "tokens", "by": ["prompt_version", "node"], "where": f"region={AWKWARD}", "limit": 1}
    answer = served[2].get("/api/v1/cohorts", params=query).json()
    [item] = answer["items"]
    assert (item["cohort"], item["value"], answer["truncated"]) == (
        {"prompt_version": "v1", "node": ""},
        600,
        True,
    )
    assert (item["p50"], item["p95"]) == (pytest.approx(600, abs=2), pytest.approx(1140, abs=2))


def test_a_session_counts_once_in_the_total_and_once_in_each_step_that_it_touches(served):
    settings, store, _ = served
    scope = {"by": ["region"], "where": None, "since": START, "until": START + 90 * MINUTE, "limit": 5}
    steps = [9 * SECOND, 30 * MINUTE]
    fine, coarse = query_cohorts_by_time_steps(
        store, settings, "tokens", time_steps=steps, charted=1, **scope
    ).answers
    assert [fine.items[0].sessions, *(point.sessions for point in coarse.items[0].series)] == [
        300,
        100,
        100,
        100,
    ]
    assert [point.sessions for point in fine.items[0].series] == [1] * 600
    assert fine.items[1].series == []
    assert coarse.items[0] == query_cohorts(store, settings, "tokens", step=steps[1], **scope).items[0]


def test_the_overall_mean_covers_the_cohorts_that_the_limit_leaves_out(served):
    settings, store, _ = served
    scope = {"by": ["region"], "where": None, "since": START, "until": START + DAY, "limit": 0}
    found = query_cohorts_by_time_steps(store, settings, "tokens", time_steps=[], **scope)
    assert (found.closed_runs, found.overall) == (1800, Mean(1800, 899.5))


def test_means_of_several_metrics_count_each_closed_run_once(served):
    settings, store, _ = served
    names, times = ["tokens", "score:success", "cost_usd"], {"since": START, "until": START + DAY}
    means = query_means(store, settings, names, step=30 * MINUTE, agents=5, sessions=True, **times)
    assert means.overall == {"tokens": Mean(1800, 899.5), "score:success": Mean(1800, 1590 / 1800)}
    assert (means.agents, means.sessions) == ({"support": means.overall}, 300)
    assert [each.value for each in means.series["score:success"]] == [0.95, 0.95, 0.75]


def test_every_metric_can_be_asked_for(served):
    settings, store, client = served
    names = metric_names(store, settings, START, START + DAY)
    assert names[0] == "score:success"
    for name in names:
        assert client.get("/api/v1/cohorts", params={"metric": name}).status_code == 200


def test_bad_queries_are_refused_with_the_reason(served):
    for path, query, reason in [
        ("cohorts", {"metric": "speed"}, "not a metric"),
        ("cohorts", {"by": "colour"}, "not a dimension"),
        ("cohorts", {"step": 1}, "steps"),
        ("compare", {"baseline": "model=a", "candidate": "model=a"}, "same cohort"),
        ("compare", {"baseline": "colour=a", "candidate": "model=a"}, "not a dimension"),
    ]:
        response = served[2].get(f"/api/v1/{path}", params=query)
        assert (response.status_code, reason in response.json()["error"]["message"]) == (422, True)


def test_compare_matches_similar_runs_and_names_the_values_when_a_side_is_empty(served):
    query = {"baseline": "prompt_version=v1", "candidate": "prompt_version=v2"}
    result = served[2].get("/api/v1/compare", params=query).json()
    assert (result["verdict"], result["stratified_by"]) == ("regression", ["region"])
    assert result["metrics"][0]["overall"]["difference"] == pytest.approx(-0.4)
    result = served[2].get("/api/v1/compare", params=query | {"candidate": "prompt_version=2"}).json()
    assert result["verdict"] == "inconclusive"
    assert result["warnings"] == ["The commonest values of prompt_version are v1, v2."]
    result = served[2].get("/api/v1/compare", params=query | {"where": "region=mars"}).json()
    assert (result["verdict"], result["baseline"]["runs"]) == ("inconclusive", 0)


def test_accepting_a_level_resolves_the_finding(served):
    settings, store, client = served
    store.clock.move_to(store.clock.now() + MINUTE)
    scan = CohortScan(settings, store)
    scan.tick()
    found = client.get("/api/v1/findings").json()["items"]
    [address] = [f"/api/v1/findings/{each['id']}" for each in found if each["metric"] == "score:success"]
    assert client.post(f"{address}/accept").status_code == 202
    scan.tick()
    assert client.get(address).json()["status"] == "resolved"
    assert client.post(f"{address}/accept").status_code == 202
    assert client.post("/api/v1/findings/nothing/accept").status_code == 404


def test_cohorts_have_totals_and_count_the_runs_without_a_value(open_store):
    settings, store = open_store()
    costs = {"many": [1.0] * 30, "dear": [9.0] * 3, "both": [5.0] * 10 + [None], "free": [None] * 40}
    runs = [summary(START, {"tenant": name}, cost_usd=usd) for name, each in costs.items() for usd in each]
    write(store, runs)

    def first(sort):
        query = {"metric": "cost_usd", "by": "tenant", "sort": sort, "limit": 1}
        answer = api_client(settings, store).get("/api/v1/cohorts", params=query).json()
        assert answer["unmeasured"] == [{"cohort": {"tenant": "free"}, "unmeasured_runs": 40}]
        assert (answer["truncated"], answer["unmeasured_truncated"]) == (True, False)
        [item] = answer["items"]
        return item["cohort"]["tenant"], item["total"], item["unmeasured_runs"]

    assert [first(sort) for sort in ("runs", "total", "worst")] == [
        ("many", 30, 0),
        ("both", 50, 1),
        ("dear", 27, 0),
    ]
