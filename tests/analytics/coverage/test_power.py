import random

import pytest

from fleetlens_analytics.coverage.power import scan_power
from fleetlens_core.clock import DAY, END_OF_TIME, HOUR
from fleetlens_core.queries.summaries.coverage import Period
from testkit.api import api_client
from testkit.traces import START
from tests.support.summaries import summary, write


def traffic(agent, runs, *, scored_one_in=1, session_runs=1, days=1, **fields):
    """Evenly spaced runs that score 85% and show symptoms in 10%. A session's runs all have one result."""
    rng, made = random.Random(1), []
    for number in range(runs):
        if number % session_runs == 0:
            luck = rng.random()
        known = {"session_id": f"s{number // session_runs}", "measures": {"symptom_rate": float(luck > 0.9)}}
        score = luck < 0.85 if number % scored_one_in == 0 else None
        at = START + number * days * DAY // runs
        made.append(summary(at, {"agent": agent}, score=score, **(known | fields)))
    return made


def powers(store, settings, runs, since=0):
    write(store, runs)
    return scan_power(store, settings, Period(since, END_OF_TIME), sorted({run.agent for run in runs}))


@pytest.mark.jobs("tracker")
def test_a_tenth_of_2000_runs_a_day_is_not_called_enough_for_a_loss_of_11_points(fleet):
    write(fleet.store, traffic("support", 4000, scored_one_in=10, days=2))
    client = api_client(fleet)
    report = client.get("/api/v1/coverage").json()
    score, symptoms = report["items"][0]["power"]
    assert (score["metric"], score["runs_a_day"]) == ("score:success", pytest.approx(200, rel=0.02))
    assert (score["in_an_hour"], "about 8 scored runs" in score["reason"]) == (None, True)
    assert 0.2 < score["in_a_day"] < 0.35
    assert "`judges`" in score["fix"]
    assert (symptoms["metric"], symptoms["in_a_day"] < 0.11, symptoms["fix"]) == ("symptom_rate", True, None)
    page = client.get("/coverage").text
    assert f"{score['in_a_day'] * 100:.0f} points" in page
    assert "40% of the agent" in report["power_assumptions"]


def test_runs_of_one_session_count_for_less_but_a_constant_session_id_does_not(open_store):
    settings, store = open_store()
    runs = traffic("alone", 1000) + traffic("chat", 1000, session_runs=5)
    found = powers(store, settings, runs + traffic("constant", 1000, session_id="nightly"))
    alone, chat, constant = (own[0] for own in found.values())
    assert (alone.runs_per_session, chat.runs_per_session) == (1, 5)
    assert chat.in_a_day > 1.7 * alone.in_a_day == 1.7 * constant.in_a_day


def test_a_sample_of_a_busy_agents_sessions_keeps_them_whole(open_store, monkeypatch):
    monkeypatch.setattr("fleetlens_core.queries.summaries.power._SAMPLED_VALUES", 1000)
    settings, store = open_store()
    score, _ = powers(store, settings, traffic("caf\xe9's", 2000, session_runs=5))["caf\xe9's"]
    assert (score.runs, score.runs_per_session) == (2000, 5)


def test_the_scans_settings_change_the_figure(open_store):
    settings, store = open_store()
    usual = powers(store, settings, traffic("support", 1000))["support"][0].in_a_day
    for change in {"min_effect": 0.2}, {"false_alarm_interval": 1000 * settings.cohorts.false_alarm_interval}:
        strict = settings.model_copy(update={"cohorts": settings.cohorts.model_copy(update=change)})
        assert scan_power(store, strict, Period(0, END_OF_TIME), ["support"])["support"][0].in_a_day > usual


def test_an_agent_in_which_nothing_could_be_found_is_told_why(open_store):
    settings, store = open_store()
    blind = [summary(START + hour * HOUR, {"agent": "blind"}) for hour in range(24)]
    found = powers(store, settings, traffic("new", 50) + blind)
    assert {(each.in_an_hour, each.in_a_day) for own in found.values() for each in own} == {(None, None)}
    assert found["new"][0].reason == "The scan needs 200 scored runs to start, and has 50."
    [symptoms] = found["blind"]
    assert (symptoms.level, "can show a symptom" in symptoms.reason) == (None, True)


def test_runs_from_before_the_period_count_as_the_scans_history_but_not_as_traffic(open_store):
    settings, store = open_store()
    score, _ = powers(store, settings, traffic("slow", 500, days=5), since=START + 4 * DAY)["slow"]
    assert (score.runs, score.in_a_day is not None) == (100, True)
