"""The cohort scan holds runs back until their variants are known."""

import polars as pl
import pytest

from fleetlens_analytics.cohorts.scan.prompt_variants import UNANSWERED, WaitingRuns
from fleetlens_core.clock import HOUR, SECOND
from fleetlens_core.model.kinds import Kind
from tests.analytics.variants.test_job import OLD, RNG, make


def passed(waiting, second, **ends):
    """Add unanswered runs, given as trace id and end. Return the ids that the scan gets."""
    columns = {"trace_id": list(ends), "ended_at": list(ends.values()), "inserted_at": second, UNANSWERED: 1}
    return list(waiting.pass_on(pl.DataFrame(columns), second * SECOND)["trace_id"])


def test_a_backfill_that_goes_on_holds_a_live_run_for_two_minutes():
    waiting = WaitingRuns()
    assert passed(waiting, 0, live=1000) == passed(waiting, 100, old=1) == []
    assert passed(waiting, 120, older=0) == ["live"]


def test_a_revision_does_not_start_the_wait_again():
    waiting = WaitingRuns()
    assert [passed(waiting, second, run=1) for second in (0, 100, 120)] == [[], [], ["run"]]


@pytest.mark.system
@pytest.mark.jobs("tracker", "cohorts")
@pytest.mark.parametrize("seconds", [60, 120])
def test_a_restart_loses_no_finding_in_waiting_runs(fleet, seconds):
    RNG.seed(3)
    start = fleet.clock.now()
    fleet.clock.move_to(start + 9 * HOUR)
    scores = (RNG.random() < (0.2 if 400 < n < 600 else 0.9) for n in range(1000))
    fleet.send(*(make(start + n * 30 * SECOND, OLD, score=each) for n, each in enumerate(scores)))
    fleet.advance(seconds, every=20)
    assert not fleet.findings(Kind.COHORT_REGRESSION)
    fleet.restart()
    fleet.advance(400, every=100)
    assert len(fleet.findings(Kind.COHORT_REGRESSION)) == 1
