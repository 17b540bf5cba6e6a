"""Live spans with a steady offset come from a wrong clock. A backfill or a wait in the spool does not."""

import random

import pytest

from fleetlens_analytics.coverage.clock_skews import clock_skews
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND, rfc3339
from fleetlens_core.model.incident import Incident, Severity
from fleetlens_core.queries.summaries.coverage import Period
from testkit.api import api_client
from testkit.traces import START, Trace
from tests.support.incidents import UNSENT, looping, outbox
from tests.support.pages import visit

pytestmark = pytest.mark.jobs("tracker")
with_incidents = pytest.mark.jobs("tracker", "incidents")

BEHIND, AHEAD = -2 * HOUR, 3 * DAY
SINCE_BOOT = HOUR - START  # a host without a hardware clock counts from 1970


@pytest.fixture
def fleet(open_fleet):
    return open_fleet(alerts={"destinations": [UNSENT]})


def healthy(at, **trace):
    return Trace(at=at - 2 * SECOND, **trace).llm().tool("fetch").root()


def send_live(fleet, make, *, times=4, every=8):
    """Send several exports, some seconds apart. `make(now)` returns the traces of one export."""
    sent = []
    for _ in range(times):
        traces = make(fleet.clock.now())
        fleet.send(*traces)
        fleet.clock.move_to(fleet.clock.now() + (every - 2) * SECOND)
        sent += traces
    fleet.advance(0)
    return sent


def loops(at, count):
    return [looping(at).root() for _ in range(count)]


def incidents(fleet):
    return fleet.store.select(Incident, "FROM incidents FINAL")


def skews(fleet):
    return clock_skews(fleet.store, Period(0, fleet.clock.now() + 1), None)


def assert_dated(fleet, traces, offset=0):
    """Assert that each run's end time is the time that was sent, minus the offset."""
    ends = {run.trace_id: run.ended_at for run in fleet.runs()}
    assert max(abs(ends[trace.id] - (trace.now - offset)) for trace in traces) <= 5 * SECOND


@pytest.mark.parametrize("offset", [AHEAD, 5 * HOUR, DAY + 8 * SECOND, -400 * DAY, SINCE_BOOT])
def test_live_runs_and_their_findings_are_dated_by_our_clock(fleet, offset):
    sent = send_live(fleet, lambda now: loops(now + offset, 1))
    assert_dated(fleet, sent, offset)
    assert [START - MINUTE < each.detected_at < fleet.clock.now() for each in fleet.findings("loop")] == [
        True
    ] * 4
    assert fleet.store.scalar("SELECT max(end_time) FROM hot_spans") == sent[-1].now


@with_incidents
def test_live_loops_from_a_wrong_clock_are_alerted_as_critical(fleet):
    sent = send_live(fleet, lambda now: loops(now + BEHIND, 10))

    assert len(fleet.findings("loop")) == len(sent)
    (incident,) = incidents(fleet)
    assert (incident.severity, incident.late) == (Severity.CRITICAL, False)
    assert outbox(fleet.store)[-1].message.announced.severity is Severity.CRITICAL


@pytest.mark.parametrize(
    ("offset", "words"),
    [(BEHIND, "2 h behind"), pytest.param(AHEAD, "3 days ahead", marks=pytest.mark.system)],
)
def test_runs_from_a_wrong_clock_are_found_in_the_last_hour_and_coverage_reports_the_skew(
    fleet, offset, words
):
    node = {"k8s.node.name": "node-7"}
    sent = send_live(fleet, lambda now: [healthy(now + offset, resource=node), healthy(now, service="bank")])
    skewed, client, now = sent[::2], api_client(fleet), fleet.clock.now()

    listed = client.get("/api/v1/runs", params={"since": rfc3339(now - HOUR), "until": rfc3339(now)})
    assert {run["trace_id"]: run["duration_seconds"] for run in listed.json()["items"]} == {
        t.id: 2 for t in sent
    }
    assert f"/runs/{skewed[0].id}" in visit(client, "/runs", period="1h").links
    page = visit(client, f"/runs/{skewed[0].id}").text
    assert f"The clock of shop was {words}" in page
    assert "over 2 s" in page

    (skew,) = client.get("/api/v1/coverage").json()["clock_skews"]
    assert (skew["service"], skew["runs"], skew["nodes"]) == ("shop", 4, ["node-7"])
    assert (skew["offset_seconds"], skew["example"]) == (offset / SECOND, skewed[-1].id)
    page = visit(client, "/coverage").text
    assert words in page
    assert "NTP" in page


def test_wrong_hosts_and_correct_hosts_of_one_service_are_told_apart_despite_export_delays(fleet):
    rng, offsets = random.Random(0), (0, BEHIND, 7 * HOUR)
    sent = send_live(
        fleet, lambda now: [healthy(now + each - rng.randrange(5 * SECOND)) for each in offsets], times=6
    )
    for host, offset in enumerate(offsets):
        assert_dated(fleet, sent[host::3], offset)
    assert [skew.runs for skew in skews(fleet)] == [12]


def test_a_run_across_a_wrong_and_a_healthy_service_has_its_real_length(fleet):
    def across(now):
        caller = Trace(service="gateway", at=now - 10 * SECOND).llm(seconds=10).root()
        callee = Trace(at=now + BEHIND - 3 * SECOND)
        callee.id, callee.root_id = caller.id, caller.root_id
        return [caller, callee.tool("fetch", seconds=3)]

    send_live(fleet, across)
    assert {run.ended_at - run.started_at for run in fleet.runs()} == {10 * SECOND}
    assert [skew.service for skew in skews(fleet)] == ["shop"]


@with_incidents
def test_other_findings_and_the_scores_on_the_spans_are_dated_by_our_clock_too(fleet):
    def overflowing(now):
        trace = Trace(at=now + BEHIND - 2 * SECOND).llm(120_000)
        trace.llm(error="This model's maximum context length is 128000 tokens.")
        return [trace.root(error="failed", scores={"success": 0})]

    sent = send_live(fleet, overflowing)
    found = fleet.findings("context_exhausted")
    assert [each.detected_at for each in found] == [trace.now - BEHIND for trace in sent]
    assert not any(incident.late for incident in incidents(fleet))
    assert fleet.run(sent[0]).score_details[0].scored_at == sent[0].now - BEHIND


def test_after_a_restart_the_offset_is_known_at_once_and_open_runs_keep_theirs(fleet):
    (*_, unfinished) = send_live(fleet, lambda now: [looping(now + BEHIND)])
    fleet.advance(600, every=300)  # longer than the period that a restart reads again
    fleet.restart()
    fleet.advance(3600)
    assert fleet.run(unfinished).state == "incomplete"
    assert_dated(fleet, [unfinished], BEHIND)
    assert_dated(fleet, send_live(fleet, lambda now: [healthy(now + BEHIND)], times=1), BEHIND)


def test_a_sender_with_a_run_every_ten_minutes_has_its_closed_runs_dated_again(fleet):
    assert_dated(fleet, send_live(fleet, lambda now: [healthy(now + BEHIND)], times=3, every=600), BEHIND)


def test_a_clock_that_has_been_fixed_is_no_longer_corrected(fleet):
    send_live(fleet, lambda now: [healthy(now + AHEAD)])
    under_way = Trace(at=fleet.clock.now() + AHEAD - SECOND).llm()
    fleet.send(under_way)
    under_way.now = fleet.clock.now() - SECOND
    after = healthy(fleet.clock.now())
    fleet.send(under_way.llm().request(under_way.spans[-1:]), after)
    assert_dated(fleet, [under_way, after])
    assert fleet.run(under_way).ended_at - fleet.run(under_way).started_at == 3 * SECOND


BACKFILLS = {
    "at twice its speed": lambda elapsed, rng: [2 * elapsed] * 3,
    "a burst, in several requests": lambda elapsed, rng: [0] * 3,
    "shuffled": lambda elapsed, rng: [-rng.randrange(DAY) for _ in range(3)],
    "the last twenty minutes, again and again": lambda elapsed, rng: [
        elapsed - n * 3 * MINUTE for n in range(7)
    ],
}


@pytest.mark.parametrize("backfill", BACKFILLS)
def test_a_backfill_keeps_its_dates(fleet, backfill):
    rng, ends = random.Random(0), BACKFILLS[backfill]
    sent = send_live(
        fleet, lambda now: [healthy(START + BEHIND + at) for at in ends(now - START, rng)], times=6
    )
    assert_dated(fleet, sent)
    assert skews(fleet) == []


@with_incidents
def test_a_backfill_from_a_service_with_a_wrong_clock_is_still_late(fleet):
    send_live(fleet, lambda now: [healthy(now + BEHIND)])
    fleet.send(*loops(START - DAY, 12))
    assert [(each.severity, each.late) for each in incidents(fleet)] == [(Severity.WARNING, True)]


def test_an_exporter_that_sends_every_five_minutes_has_no_wrong_clock(fleet):
    sent = send_live(
        fleet, lambda now: [healthy(now - n * 50 * SECOND) for n in range(6)], times=4, every=300
    )
    assert_dated(fleet, sent)
    assert skews(fleet) == []


def test_delays_that_agree_by_chance_in_an_hourly_export_are_not_a_wrong_clock(fleet):
    minutes = iter([(50, 8), (51, 20), (50, 35)])
    sent = send_live(
        fleet, lambda now: [healthy(now - each * MINUTE) for each in next(minutes)], times=3, every=3600
    )
    assert_dated(fleet, sent)
    assert skews(fleet) == []


@pytest.mark.parametrize("minutes", [pytest.param(5, marks=pytest.mark.system), 29])
@with_incidents
def test_runs_that_a_queue_may_have_delayed_keep_their_dates_and_are_live_and_reported(fleet, minutes):
    sent = send_live(fleet, lambda now: loops(now - minutes * MINUTE, 10))
    assert_dated(fleet, sent)
    assert [(each.severity, each.late) for each in incidents(fleet)] == [(Severity.CRITICAL, False)]
    (skew,) = skews(fleet)
    assert skew.offset_seconds == -60 * minutes
    assert "held up on the way" in skew.problem
    assert "The clock of" not in visit(api_client(fleet), f"/runs/{sent[0].id}").text


def test_a_steady_backlog_in_the_spool_is_not_a_wrong_clock(fleet):
    spooled = []
    for _ in range(5):
        trace = healthy(fleet.clock.now())
        spooled.append((trace, fleet.record(trace)))
        fleet.advance(10)
    fleet.advance(2 * 3600)
    for _, record in spooled:
        fleet.simulation.load([record])
        fleet.advance(10)
    assert_dated(fleet, [trace for trace, _ in spooled])
    assert skews(fleet) == []


def test_one_span_with_a_nonsense_time_does_not_move_the_rest_of_its_run(fleet):
    trace = Trace(at=START - 10 * SECOND).llm(seconds=10).root()
    trace.tool("fetch", start=START + 9000 * DAY)
    fleet.send(trace)
    assert (fleet.run(trace).started_at, fleet.run(trace).ended_at) == (START - 10 * SECOND, START)
