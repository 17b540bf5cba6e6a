"""A steered sample and a change of grader must mislead neither the scan, nor the gate, nor a mean."""

import numpy as np
import polars as pl
import pytest

from fleetlens_analytics.cohorts.query import query_cohorts, query_cohorts_by_time_steps, query_means
from fleetlens_analytics.cohorts.scan.history import History
from fleetlens_analytics.cohorts.scan.scanner import Scanner
from fleetlens_analytics.statistics.stratified import difference
from fleetlens_core.clock import HOUR, SECOND
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.judge_call import JudgeCall, Result
from fleetlens_core.model.score import Score, Source
from fleetlens_core.queries.judge_calls import save_calls
from fleetlens_core.queries.scores import publish_scores
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import CohortSettings
from testkit.api import api_client
from testkit.steered_judge import SteeredJudge
from testkit.traces import START
from tests.support.judges import answered

METRIC = "score:resolved"


def judges(model):
    judge = {"name": "resolved", "question": "Right?", "url": "http://127.0.0.1:9/v1", "model": model}
    return Settings.model_validate({"judges": [judge]}).judges


def hours_of_runs(first_hour, hours, shares, levels):
    """1,000 runs an hour. `shares` and `levels` are by model."""
    rng, count = np.random.default_rng(first_hour), 1000 * hours
    models = rng.choice(list(shares), count, p=list(shares.values()))
    started = START + first_hour * HOUR + np.arange(count) * (HOUR // 1000)
    return pl.DataFrame(
        {
            "trace_id": started.astype(str),
            "session_id": "",
            "started_at": started,
            "ended_at": started + SECOND,
            "dimension:agent": "a",
            "dimension:model": models,
            METRIC: (rng.random(count) < [levels[model] for model in models]).astype(float),
        }
    )


def test_steering_to_a_rare_old_model_does_not_make_it_a_bad_release():
    shares, levels = {"usual": 0.97, "rare": 0.03}, {"usual": 0.9, "rare": 0.3}
    scanner, judge = Scanner(CohortSettings()), SteeredJudge(1, METRIC)
    before = judge.sample(hours_of_runs(0, 4, shares, levels))
    never_drawn = pl.when(pl.col("dimension:model") != "rare").then(METRIC).alias(METRIC)
    assert scanner.observe(before.with_columns(never_drawn), START + 5 * HOUR) == []
    after = judge.sample(hours_of_runs(4, 3, shares, levels), [{"model": "rare"}])
    assert after.filter(pl.col("dimension:model") == "rare")[METRIC].count() > 50
    assert scanner.observe(after, START + 8 * HOUR) == []


def test_a_bad_release_is_found_and_its_finding_ends_with_its_grader():
    levels = {"old": 0.9, "new": 0.5}
    scanner, judge = Scanner(CohortSettings(), judges=judges("small")), SteeredJudge(1, METRIC)
    scanner.observe(judge.sample(hours_of_runs(0, 4, {"old": 1}, levels)), START + 4 * HOUR)
    now = START + 6 * HOUR
    [found] = scanner.observe(judge.sample(hours_of_runs(4, 2, {"old": 0.9, "new": 0.1}, levels)), now)
    assert (found.cohort, found.session_share) == ({"model": "new"}, pytest.approx(0.1, abs=0.03))

    assert Scanner(CohortSettings(), [found], judges("small")).end_findings_of_other_graders(now) == []
    for changed in (judges("large"), []):
        [ended] = Scanner(CohortSettings(), [found], changed).end_findings_of_other_graders(now)
        assert (ended.status, ended.evidence["resolution"]) == (FindingStatus.RESOLVED, "grader_changed")


def test_a_full_history_keeps_its_few_judged_runs():
    history, runs = History(5000), SteeredJudge(1, METRIC).sample(hours_of_runs(0, 6, {"a": 1}, {"a": 0.9}))
    history.add(runs)
    assert history.shrink_if_full(START + 6 * HOUR, [])
    assert (~np.isnan(history.metrics[METRIC].values)).sum() == runs[METRIC].count()


def test_weights_undo_a_mix_that_differs_only_because_of_steering():
    # Both sides do the same work. The second side's failing tenant was judged nine times as often.
    values = np.array([0.0] * 90 + [1] * 10 + [0] * 90 + [1] * 90)
    second, weights = np.arange(280) >= 100, np.where(np.arange(280) >= 190, 1, 9.0)
    groups = np.zeros(280, int), np.arange(280)
    assert difference(values, second, *groups, True).estimate == pytest.approx(0.4)
    assert difference(values, second, *groups, True, weights).estimate == pytest.approx(0)


def judged(fleet, count, value, model, *, chance=1.0, version="v1"):
    """Send runs, and give them the scores that this judge would have stored."""
    now, grader = fleet.clock.now(), judges(model)[0].grader
    traces = [answered(version=version, at=now + n * 5 * SECOND) for n in range(count)]
    fleet.clock.move_to(traces[-1].now)
    own = {"name": "resolved", "value": value, "source": Source.JUDGE, "chance": chance, "grader": grader}
    publish_scores(fleet.store, [Score(trace_id=each.id, scored_at=each.now, **own) for each in traces])
    call = JudgeCall(id=str(now), judge="resolved", grader=grader, started_at=now, ended_at=now)
    call.result = Result.SCORED
    save_calls(fleet.store, [call])
    fleet.send(*traces)
    fleet.advance(120)


@pytest.mark.jobs("tracker")
def test_a_mean_across_cohorts_is_weighted_and_has_one_grader(fleet):
    judged(fleet, 3, 0, "earlier")
    judged(fleet, 2, 1, "small", chance=1 / 16)
    judged(fleet, 8, 0, "small", version="v2")
    period = {"since": START, "until": START + HOUR}

    [level] = query_cohorts(fleet.store, fleet.settings, METRIC, **period).items
    assert (level.runs, level.value) == (10, pytest.approx(0.8))
    assert level.high - level.low > 0.4
    means = query_means(fleet.store, fleet.settings, [METRIC], **period, step=60 * SECOND, agents=1)
    assert means.overall[METRIC].value == means.agents["support"][METRIC].value == pytest.approx(0.8)
    by_version = {"by": ["prompt_version"], "where": None, "time_steps": [], "limit": 5}
    found = query_cohorts_by_time_steps(fleet.store, fleet.settings, METRIC, **period, **by_version)
    assert found.overall.value == pytest.approx(0.8)


@pytest.mark.jobs("tracker", "cohorts")
@pytest.mark.parametrize(("second_model", "regression"), [("small", True), ("strict", False)])
def test_a_stricter_judge_is_not_a_regression(open_fleet, second_model, regression):
    fleet = open_fleet(judges=judges("small"))
    judged(fleet, 250, 1, "small")
    fleet.settings = fleet.settings.model_copy(update={"judges": judges(second_model)})
    fleet.restart()
    judged(fleet, 60, 0, second_model, version="v2")
    fleet.advance(60)

    assert bool(fleet.findings()) == regression
    sides = {"baseline": "prompt_version=v1", "candidate": "prompt_version=v2"}
    result = api_client(fleet).get("/api/v1/compare", params=sides).json()
    assert result["verdict"] == ("regression" if regression else "inconclusive")
    assert ("changed its model or question" in str(result["warnings"])) != regression
