import random

import pytest

from fleetlens_analytics.cohorts.scan.job import CohortScan
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.run import Outcome, State
from fleetlens_core.queries.acceptances import request_acceptance
from fleetlens_core.store.errors import StoreError
from testkit.traces import START
from tests.support.summaries import scored, summary, write

EU = {"region": "eu"}


class Scanned:
    """A fleet of one run every three seconds, in three regions, of which 85% succeed."""

    def __init__(self, settings, store):
        self.settings, self.store = settings, store
        self.random = random.Random(1)
        self.at = START
        self.restart()

    def restart(self):
        self.job = CohortScan(self.settings, self.store)

    def runs(self, minutes, eu=0.85):
        runs = []
        for _ in range(minutes * 20):
            self.at += 3 * SECOND
            region = self.random.choice(["eu", "us", "ap"])
            success = self.random.random() < (eu if region == "eu" else 0.85)
            runs.append(summary(self.at, {"region": region}, score=success))
        return runs

    def send(self, runs):
        write(self.store, runs)
        self.tick()
        return runs

    def tick(self):
        while self.job.tick():
            pass

    def findings(self):
        return self.store.select(Finding, "FROM findings FINAL ORDER BY detected_at")


@pytest.fixture
def scanned(open_store):
    scanned = Scanned(*open_store())
    scanned.send(scanned.runs(60))
    return scanned


def test_a_backlog_delivered_at_once_is_checked_minute_by_minute(scanned):
    scanned.send(scanned.runs(70, eu=0.4))
    [finding] = scanned.findings()
    assert (finding.kind, finding.metric, finding.cohort) == ("cohort_regression", "score:success", EU)
    assert START + HOUR < finding.detected_at < START + HOUR + 25 * MINUTE
    assert abs(finding.onset - START - HOUR) < 5 * MINUTE
    assert finding.dimensions == {"agent": "support", **EU}
    assert finding.owners == {"agent": ["support"]}


def test_runs_that_are_delivered_again_and_again_count_once(scanned):
    unlucky = [summary(scanned.at + n * SECOND, EU, score=0) for n in range(6)]
    for _ in range(6):
        for run in unlucky:
            run.version += 1
        scanned.send(unlucky + scanned.runs(1))
    scanned.restart()
    scanned.send(unlucky + scanned.runs(1))
    assert scanned.findings() == []


def test_open_runs_and_other_traces_are_not_counted(scanned):
    opened = [summary(scanned.at + n * SECOND, EU, score=0, state=State.OPEN) for n in range(100)]
    others = [summary(scanned.at + n * SECOND, EU, score=0, is_run=False) for n in range(100)]
    scanned.send(opened + others + scanned.runs(10))
    assert scanned.findings() == []


@pytest.mark.parametrize(("restarts", "eu"), [(2, 0.4), pytest.param(6, 0.55, marks=pytest.mark.system)])
def test_evidence_from_before_a_restart_still_counts(scanned, open_store, restarts, eu):
    steady = Scanned(*open_store())
    steady.send(steady.runs(60))
    for fleet in steady, scanned:
        for _ in range(restarts):
            fleet.send(fleet.runs(10, eu=eu))
            scanned.restart()
    assert [f.cohort for f in scanned.findings()] == [f.cohort for f in steady.findings()] == [EU]
    assert abs(scanned.findings()[0].detected_at - steady.findings()[0].detected_at) <= 10 * MINUTE


def test_a_finding_survives_a_restart_and_an_idle_cohort_and_ends_on_recovery(scanned):
    scanned.send(scanned.runs(25, eu=0.4))
    [found] = scanned.findings()
    scanned.restart()
    scanned.at += DAY
    scanned.send([run for run in scanned.runs(30) if run.dimensions["region"] != "eu"])
    assert [(f.id, f.status) for f in scanned.findings()] == [(found.id, "active")]
    scanned.send(scanned.runs(60))
    assert [(f.id, f.evidence["resolution"]) for f in scanned.findings()] == [(found.id, "recovered")]


def test_an_accepted_level_is_the_expected_level_from_then_on(scanned):
    scanned.send(scanned.runs(60, eu=0.5))
    request_acceptance(scanned.store, scanned.findings()[0].id)
    scanned.tick()
    scanned.send(scanned.runs(60, eu=0.5))
    scanned.restart()
    scanned.send(scanned.runs(30, eu=0.5))
    assert [(f.status, f.evidence["resolution"]) for f in scanned.findings()] == [("resolved", "accepted")]
    scanned.send(scanned.runs(25, eu=0.1))
    assert scanned.findings()[1].evidence["expected"] == pytest.approx(0.5, abs=0.06)


def test_scores_that_come_late_are_counted_when_they_come(scanned):
    runs = scanned.runs(25, eu=0.3)
    values = [run.scores["success"] for run in runs]
    for run in runs:
        run.scores, run.score_details = {}, []
    scanned.send(runs)
    scanned.store.clock.move_to(graded := scanned.at + 2 * HOUR)
    for run, value in zip(runs, values, strict=True):
        scored(run, value, graded).version += 1
    scanned.send(runs)
    assert [(f.cohort, f.detected_at) for f in scanned.findings()] == [(EU, graded)]


@pytest.mark.parametrize("error", [20 * HOUR, -400 * DAY])
def test_a_sender_with_a_wrong_clock_does_not_disturb_the_others(scanned, error):
    arrived = {"first_seen": scanned.at, "last_seen": scanned.at, "first_closed": scanned.at}
    scanned.send([summary(scanned.at + error, {"agent": "other"}, score=1, **arrived)])
    scanned.send(scanned.runs(25, eu=0.4))
    [finding] = scanned.findings()
    assert finding.cohort == EU
    assert finding.detected_at < START + HOUR + 25 * MINUTE


def test_runs_that_failed_because_of_a_bad_node_do_not_lower_a_score(open_store):
    scanned = Scanned(*open_store())
    runs = scanned.runs(100)
    for place, run in enumerate(runs):
        run.dimensions |= {"node": f"n{place % 4}", "model": "small" if place % 4 < 2 else "large"}
        if place > 1200 and place % 8 == 0:
            scored(run, 0, run.ended_at).outcome = Outcome.FAILED
            run.measures = {"environment_failure": 1}
    scanned.send(runs)
    assert scanned.findings() == []


def test_a_finding_whose_insert_failed_is_written_by_the_next_tick(scanned, monkeypatch):
    def refuse(*_):
        raise StoreError("down")

    write(scanned.store, scanned.runs(25, eu=0.4))
    with monkeypatch.context() as patched:
        patched.setattr(scanned.store, "insert", refuse)
        with pytest.raises(StoreError):
            scanned.tick()
    scanned.tick()
    assert [finding.cohort for finding in scanned.findings()] == [EU]
