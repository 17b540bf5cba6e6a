from itertools import pairwise

import numpy as np
import pytest

from fleetlens_analytics.incidents.traffic_stops import may_be_first_weekend, stop_threshold
from fleetlens_core.clock import HOUR as HOUR_NS
from testkit.traces import Trace
from tests.support.incidents import OnCall

HOUR, DAY = 12, 288


def stop_after(busy, last, runs=20):
    return stop_threshold({slot: runs for slot in range(last + 1) if busy(slot)}, last, 6 * HOUR)


def office(slot):
    return 9 * HOUR <= slot % DAY < 17 * HOUR and slot // DAY % 7 < 5


@pytest.mark.parametrize(
    ("busy", "last", "slots"),
    [
        pytest.param(lambda slot: True, 7 * HOUR, 3, id="steady"),
        pytest.param(lambda slot: slot % 6 == 0, 7 * HOUR, 20, id="half-hourly"),
        pytest.param(office, 8 * DAY + 12 * HOUR, 3, id="office-hours-at-noon"),
        pytest.param(office, 8 * DAY + 17 * HOUR - 1, None, id="office-hours-in-the-evening"),
        pytest.param(lambda slot: slot // DAY % 7 < 5, 12 * DAY - 1, None, id="second-weekend"),
        pytest.param(lambda slot: True, 3 * HOUR, None, id="first-nightly-batch"),
        pytest.param(
            lambda slot: slot % DAY < 8 * HOUR, 3 * DAY + 7 * HOUR, None, id="long-batch-ends-early"
        ),
        pytest.param(lambda slot: slot % 40 < 5, 10 * 40 + 4, None, id="laptop"),
    ],
)
def test_only_a_stop_in_steady_traffic_is_an_incident(busy, last, slots):
    assert stop_after(busy, last) == slots


@pytest.mark.parametrize("rate", [0.1, 0.5, 1, 3])
def test_thin_random_traffic_is_never_taken_for_stopped_in_a_month(rate):
    counts = np.random.default_rng(1).poisson(rate, 30 * DAY)
    slots = np.flatnonzero(counts).tolist()
    pauses = [(at, after - at - 1) for at, after in pairwise(slots) if after - at > 3]
    for last, empty in sorted(pauses, key=lambda pause: -pause[1])[:15]:
        history = {slot: int(counts[slot]) for slot in slots if last - 8 * DAY <= slot <= last}
        assert empty < (stop_threshold(history, last, 6 * HOUR) or DAY)


def steady_traffic(desk, minutes, **runs):
    for _ in range(minutes // 5):
        desk.healthy(10, **runs)
        desk.advance(300)


@pytest.fixture
def desk(open_store):
    return OnCall(open_store, steady_for="30m")


def test_steady_traffic_that_stops_alerts_once_and_resolves_when_it_is_back(desk):
    steady_traffic(desk, 40)
    desk.advance(1200, every=300)
    (incident,) = desk.incidents()
    assert (incident.kind, incident.agent, incident.severity) == ("no_traffic", "support", "critical")
    assert incident.owners["agent"] == ["support"]

    desk.restart()
    desk.advance(1200, every=300)
    assert desk.told() == ["opened"]
    steady_traffic(desk, 15)
    assert desk.told() == ["opened", "resolved"]


def test_a_stop_that_may_be_the_first_weekend_is_only_a_warning(desk):
    friday_night = desk.clock.now() + 47 * HOUR_NS
    desk.clock.move_to(friday_night)
    steady_traffic(desk, 40)
    desk.advance(1200, every=240)
    (incident,) = desk.incidents()
    assert (incident.kind, incident.severity) == ("no_traffic", "warning")
    assert "weekend" in incident.summary


def test_a_friday_night_stop_has_high_confidence_once_there_is_a_week_of_history():
    last = 9 * DAY - 1
    assert may_be_first_weekend(dict.fromkeys(range(last - 5 * DAY, last), 20), last)
    assert not may_be_first_weekend(dict.fromkeys(range(last - 8 * DAY, last), 20), last)


def test_a_stop_in_traffic_is_no_recovery(desk):
    steady_traffic(desk, 40)
    desk.find()
    desk.healthy()
    desk.advance(1800, every=300)
    assert {each.kind: each.status for each in desk.incidents()} == {"loop": "open", "no_traffic": "open"}
    steady_traffic(desk, 15)
    assert {each.resolution for each in desk.incidents()} == {"recovered"}


def test_agents_that_stop_together_make_one_incident(desk):
    steady_traffic(desk, 40, agents=["a", "b", "c"])
    desk.advance(1800, every=300)
    assert [(each.agent, sorted(each.agents)) for each in desk.incidents()] == [("", ["a", "b", "c"])]


def test_scores_that_stop_while_runs_go_on_make_one_incident(desk):
    steady_traffic(desk, 40, scores={"quality": 1.0, "tone": 1.0, "own": 1.0})
    steady_traffic(desk, 30, scores={"own": 1.0})
    assert [(each.kind, each.impact.findings) for each in desk.incidents()] == [("no_scores", 2)]


def test_fleetlens_own_downtime_is_not_taken_for_a_stop(desk):
    steady_traffic(desk, 40)
    desk.clock.move_to(desk.clock.now() + 2 * HOUR_NS)
    desk.restart()
    desk.advance(300, every=300)
    steady_traffic(desk, 10)
    assert desk.incidents() == []


@pytest.mark.jobs("tracker", "incidents")
def test_a_replay_that_simply_ends_raises_nothing(open_fleet):
    fleet = open_fleet(alerts={"steady_for": "30m"})
    for _ in range(9):
        fleet.send(*(Trace(at=fleet.clock.now()).llm().root() for _ in range(10)))
        fleet.advance(290)
    fleet.finish()
    assert fleet.store.scalar("SELECT uniqExact(slot) FROM traffic") >= 8
    assert fleet.store.scalar("SELECT count() FROM incidents") == 0
