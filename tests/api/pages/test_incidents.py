import re

import pytest

from fleetlens_core.clock import MINUTE, rfc3339
from fleetlens_core.model.kinds import FINDING_KINDS, Kind
from fleetlens_core.model.run import Outcome
from fleetlens_core.model.verdict import Reason, Verdict
from fleetlens_core.queries.acceptances import accepted_among
from testkit.api import api_client
from testkit.traces import START
from tests.support.incidents import OnCall
from tests.support.pages import AS_BROWSER, Page, visit
from tests.support.rows import put_runs, run_row

SERIES = [
    {"at": rfc3339(START - 10 * MINUTE), "runs": 0, "fleet": 0.86}
    | dict.fromkeys(("observed", "expected", "low", "high")),
    {
        "at": rfc3339(START),
        "runs": 40,
        "observed": 0.6,
        "expected": 0.85,
        "low": 0.8,
        "high": 0.9,
        "fleet": 0.8,
    },
]
SCAN_FIELDS = {
    "metric": "score:quality",
    "effect": 0.25,
    "session_share": 0.4,
    "onset": START,
    "evidence": {"observed": 0.6, "expected": 0.85, "runs": 40, "cannot_tell_from": [], "series": SERIES},
}
COHORT_FIELDS = {
    Kind.COHORT_REGRESSION: {"cohort": {"prompt_version": "v2"}, **SCAN_FIELDS},
    Kind.SUSPICIOUS_IMPROVEMENT: {"cohort": {}, **SCAN_FIELDS},
    Kind.ENVIRONMENT_FAULT: {
        "cohort": {"tool": "sandbox"},
        "metric": "environment_failure_rate",
        "evidence": {"observed": 0.5, "expected": 0.01, "errors": {"timeout": 20}},
    },
}


@pytest.fixture
def on_call(open_store):
    on_call = OnCall(open_store)
    on_call.client = api_client(on_call)
    return on_call


@pytest.mark.parametrize(
    "kinds",
    [(Kind.LOOP, Kind.ENVIRONMENT_FAULT), pytest.param(FINDING_KINDS, marks=pytest.mark.system)],
    ids=["a run's and a cohort's", "all"],
)
def test_each_kind_has_an_incident_page_whose_links_work(on_call, kinds):
    on_call.healthy(5, outcome=Outcome.OK)
    # With one subject, a warning would wait in the incident of its later stage.
    fields = {Kind.CONTEXT_RISK: {"subject": "another model"}, **COHORT_FIELDS}
    on_call.publish([on_call.finding(kind, **fields.get(kind, {})) for kind in kinds])
    on_call.advance(5)
    incidents = on_call.incidents()
    assert {incident.kind for incident in incidents} == set(kinds) - {Kind.DRIFT}
    for incident in incidents:
        page = visit(on_call.client, f"/incidents/{incident.id}")
        assert incident.title in page.text
        assert page.having("chart")
        for link in set(page.links) if incident.kind in COHORT_FIELDS else ():
            if link.startswith(("/cohorts?", "/runs?", "/findings/")):
                visit(on_call.client, link)


def test_a_cohort_is_drawn_against_its_band_and_the_fleet(on_call):
    on_call.find(1, "cohort_regression", **COHORT_FIELDS[Kind.COHORT_REGRESSION])
    page = visit(on_call.client, f"/incidents/{on_call.incidents()[0].id}")
    for shown in ("Onset", "85% (80% to 90%)", "Fleet average: 80%", "prompt_version=v2: 60%, 40 runs"):
        assert shown in page.text
    assert "60% against 85% expected Runs in the cohort 40" in page.text
    finding_page = visit(on_call.client, next(link for link in page.links if link.startswith("/findings/")))
    assert "Observed 60%" in finding_page.text
    assert finding_page.having("chart")


def test_the_form_acknowledges_and_closes_an_incident_and_the_next_occurrence_shows_the_note(on_call):
    on_call.find(3)
    path = f"/incidents/{on_call.incidents()[0].id}"

    def act(action, **fields):
        reply = on_call.client.post(path, data={"action": action, **fields}, follow_redirects=False)
        assert (reply.status_code, reply.headers["location"]) == (303, path)
        return on_call.client.get(f"/api/v1{path}").json()

    assert act("acknowledge", author="Kim", note="")["status"] == "acknowledged"
    assert act("close", note="Rolled <b>back</b>")["status"] == "closed"
    assert "Acknowledged by Kim" in visit(on_call.client, path).text

    on_call.advance(7200)
    on_call.find(3)
    text = visit(on_call.client, f"/incidents/{on_call.incidents()[-1].id}").text
    assert "Rolled <b>back</b>" in text.partition("Earlier occurrences")[2]


def test_an_action_that_comes_too_late_keeps_its_note_on_the_incidents_page(on_call):
    on_call.find(3)
    [incident] = on_call.incidents()
    path = f"/incidents/{incident.id}"
    on_call.client.post(path, data={"action": "close"})
    form = {"action": "acknowledge", "note": "Looking at it", "author": "Kim"}
    response = on_call.client.post(path, data=form, headers=AS_BROWSER)
    page = Page(response)
    assert response.status_code == 409
    for shown in (incident.title, "Looking at it", "This incident has ended."):
        assert shown in page.text
    assert any(attributes.get("value") == "Kim" for _, attributes in page.tags)


def test_a_list_of_incidents_keeps_counts_and_shares_in_separate_columns(on_call):
    on_call.find(3)
    assert re.search(r"Sessions Share Wasted .* Open 3 \S+ ", visit(on_call.client, "/incidents").text)


def test_the_fleet_page_puts_an_old_severe_incident_before_many_new_minor_ones(on_call):
    on_call.find(1, "cohort_regression", **COHORT_FIELDS[Kind.COHORT_REGRESSION])
    [severe] = on_call.incidents()
    on_call.publish([on_call.finding("prefix_break", agent=f"agent-{n}") for n in range(16)])
    on_call.advance(5)
    page = visit(on_call.client, "/")
    assert next(link for link in page.links if link.startswith("/incidents/")) == f"/incidents/{severe.id}"
    assert "More are open" in page.text


def test_accepting_a_level_asks_the_scan_for_the_incidents_findings(on_call):
    [finding] = on_call.find(1, "cohort_regression", **COHORT_FIELDS[Kind.COHORT_REGRESSION])
    response = on_call.client.post(f"/incidents/{on_call.incidents()[0].id}", data={"action": "accept"})
    assert response.status_code == 200
    assert accepted_among(on_call.store, {finding.id}) == [finding.id]


def test_the_example_to_open_is_not_one_that_was_dropped(on_call):
    dropped, other = runs = [run_row(number) for number in range(2)]
    put_runs(on_call.store, *runs)
    verdict = Verdict(trace_id=dropped.trace_id, first_seen=START, kept=False, reason=Reason.BASELINE)
    on_call.store.insert("verdicts", [verdict])
    examples = [run.trace_id for run in runs]
    on_call.find(1, "cohort_regression", examples=examples, **COHORT_FIELDS[Kind.COHORT_REGRESSION])
    page = visit(on_call.client, f"/incidents/{on_call.incidents()[0].id}")
    assert page.having("primary")[0]["href"].startswith(f"/runs/{other.trace_id}")
    assert "All runs of agent=support, prompt_version=v2" in page.text
