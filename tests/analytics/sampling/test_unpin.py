"""Undoing a pin."""

import pytest

from fleetlens_core.queries.findings import publish_findings
from fleetlens_core.queries.pins import PINNED_TRACES
from testkit.api import api_client
from testkit.traces import Trace
from tests.support.rows import finding_row

pytestmark = pytest.mark.jobs("tracker", "sampler")


@pytest.fixture
def fleet(open_fleet):
    return open_fleet(sampling={"baseline_rate": 0, "first_runs": 0})


def request(fleet, method, *traces):
    api = api_client(fleet)
    answers = [api.request(method, f"/api/v1/traces/{trace.id}/pin").json() for trace in traces]
    fleet.advance(5)
    return answers


def reasons(fleet, *traces):
    return [verdict.reason if verdict.kept else None for verdict in map(fleet.verdict, traces)]


def test_an_unpinned_trace_is_decided_as_if_it_had_never_been_pinned(fleet):
    plain, example, again = (Trace().llm().root() for _ in range(3))
    fails_later, early = Trace().llm(), Trace().llm().root()
    traces = plain, example, again, fails_later
    fleet.send(*traces)
    fleet.advance(40)
    request(fleet, "POST", *traces, early)
    publish_findings(fleet.store, [finding_row(1, cohort={"agent": "support"}, examples=[example.id])])
    fleet.advance(5)
    assert reasons(fleet, *traces) == ["pinned"] * 4

    assert not any(answer["pinned"] for answer in request(fleet, "DELETE", *traces, early))
    assert reasons(fleet, *traces) == [None, "cohort_example", None, None]

    request(fleet, "POST", again)
    fleet.restart()
    fleet.send(fails_later.root(error="failed"), early)
    fleet.advance(120, every=60)
    fleet.advance(8 * 3600, every=2 * 3600)
    assert reasons(fleet, *traces, early) == [None, "cohort_example", "pinned", "failed", None]
    stored = {trace_id for (trace_id,) in fleet.store.rows("SELECT trace_id FROM spans")}
    assert stored == {example.id, again.id, fails_later.id}
    assert fleet.store.rows(PINNED_TRACES) == [(again.id,)]

    assert request(fleet, "DELETE", again)[0]["final"] is True
    assert api_client(fleet).get(f"/api/v1/traces/{again.id}").json()["total_spans"] == 2


def test_unpinning_gives_the_random_sample_its_weights_back(open_fleet):
    fleet = open_fleet(sampling={"baseline_rate": 0.5, "first_runs": 0})
    traces = [Trace().llm().root() for _ in range(8)]
    fleet.send(*traces)
    fleet.advance(40)
    weights = "SELECT trace_id, weight FROM verdicts FINAL ORDER BY trace_id"
    before = fleet.store.rows(weights)
    request(fleet, "POST", *traces)
    assert {weight for _, weight in fleet.store.rows(weights)} == {1}
    request(fleet, "DELETE", *traces)
    assert fleet.store.rows(weights) == before
