"""What a caller may change, and whose name is recorded."""

import pytest

from fleetlens_core.clock import SECOND
from fleetlens_core.model.run import Run
from fleetlens_core.queries.scores import grader_scores
from testkit.api import api_client, every_item
from testkit.traces import Trace
from tests.support.incidents import UNSENT, looping, outbox

pytestmark = pytest.mark.jobs("tracker", "incidents", "erasure")

TOKENS = {
    "acme": {"name": "Acme on call", "scopes": ["admin"], "where": {"tenant": ["acme"]}},
    "support": {"name": "Support", "scopes": ["read", "respond"], "where": {"agent": ["support"]}},
    "admin": {"name": "Platform", "scopes": ["admin"]},
    "unnamed": {"scopes": ["respond"]},
}


@pytest.fixture
def fleet(open_fleet, tmp_path):
    """It has a client for each token, as `fleet.acme`."""
    for text in TOKENS:
        (tmp_path / text).write_text(text)
    tokens = [{**token, "file": tmp_path / text} for text, token in TOKENS.items()]
    fleet = open_fleet(access={"tokens": tokens}, alerts={"destinations": [UNSENT]})
    for text in TOKENS:
        setattr(fleet, text, api_client(fleet, token=text))
    return fleet


def loop(fleet, tenant, ago=0):
    """Send a run of the agent that both tenants use. Return the path of the newest incident."""
    fleet.send(looping(fleet.clock.now() - ago * SECOND).root({"tenant.id": tenant}))
    return f"/api/v1/incidents/{every_item(fleet.admin, '/api/v1/incidents')[0]['id']}"


def test_a_teams_silence_stops_covering_an_incident_that_another_team_joins(fleet):
    incident = loop(fleet, "acme")
    assert fleet.acme.post(f"{incident}/silence", json={"duration": "1h"}).status_code == 201
    fleet.advance(20)
    assert outbox(fleet.store) == []

    assert loop(fleet, "globex") == incident
    fleet.advance(20)
    assert [each.event for each in outbox(fleet.store)] == ["opened"]
    for action in ("acknowledge", "close", "accept", "silence"):
        refusal = fleet.acme.post(
            f"{incident}/{action}", json={"duration": "1h"} if action == "silence" else {}
        )
        assert (refusal.status_code, "outside your limits" in refusal.text) == (403, True)
    assert fleet.admin.get(incident).json()["status"] == "open"


@pytest.mark.parametrize(("tenant", "stays_own"), [("acme", True), ("globex", False), (None, False)])
def test_an_open_run_that_has_not_named_its_tenant_makes_no_incident_shared(fleet, tenant, stays_own):
    incident = loop(fleet, "acme")
    fleet.acme.post(f"{incident}/silence", json={"duration": "1h"})
    unnamed = looping(fleet.clock.now())
    fleet.send(unnamed)
    fleet.advance(10)
    seen = fleet.acme.post(f"{incident}/acknowledge").json()
    assert (seen["status"], seen["shared"], seen["in_part"]) == ("acknowledged", False, True)
    assert unnamed.id not in fleet.acme.get(incident).text
    assert "have not said whose" in fleet.acme.get(incident.removeprefix("/api/v1")).text
    fleet.advance(10)
    assert outbox(fleet.store) == []

    fleet.send(unnamed.root({"tenant.id": tenant}))
    fleet.advance(20)
    assert fleet.acme.get(incident).json()["shared"] is not stays_own
    assert [each.event for each in outbox(fleet.store)] == ([] if stays_own else ["opened"])
    (listed,) = every_item(fleet.admin, "/api/v1/incidents", status="acknowledged" if stays_own else "open")
    assert listed["status"] == ("acknowledged" if stays_own else "open")


def test_a_run_that_turns_out_to_be_another_teams_leaves_the_incident_that_a_team_closed(fleet):
    incident, unnamed = loop(fleet, "acme"), looping(fleet.clock.now())
    fleet.send(unnamed)
    assert fleet.acme.post(f"{incident}/close").json()["status"] == "closed"
    fleet.advance(10)
    fleet.send(unnamed.root({"tenant.id": "globex"}))
    (theirs,) = every_item(fleet.admin, "/api/v1/incidents", status="open")
    assert fleet.acme.get(f"/api/v1/incidents/{theirs['id']}").status_code == 404


def test_stopping_a_shared_incident_stops_only_the_callers_runs_and_says_so(fleet):
    runs = [looping(fleet.clock.now()).span("work", {"tenant.id": each}) for each in ("acme", "globex")]
    fleet.send(*runs)
    (incident,) = (f"/incidents/{each['id']}" for each in every_item(fleet.acme, "/api/v1/incidents"))
    assert "Stop your 1 open run" in fleet.acme.get(incident).text
    reply = fleet.acme.post(f"/api/v1{incident}/stop").json()
    assert (reply["stopped"], reply["only_own"]) == (1, True)
    authors = [fleet.admin.get(f"/api/v1/runs/{run.id}/stop").json().get("author") for run in runs]
    assert authors == ["Acme on call", None]
    again = fleet.acme.post(f"/api/v1{incident}/stop")
    assert (again.status_code, "outside your limits" in again.text) == (409, True)


def test_a_limited_score_may_come_before_its_run_and_never_counts_for_another_teams(fleet):
    own, theirs, late = runs = [Trace().llm().root({"tenant.id": t}) for t in ("acme", "globex", "acme")]
    fleet.send(own, theirs)
    for run in runs:
        reply = fleet.acme.post("/api/v1/scores", json={"trace_id": run.id, "name": "ok", "value": 0})
        assert (reply.status_code, reply.json()["accepted"]) == (200, 1)
    fleet.send(late)
    fleet.advance(150, every=50)
    assert [fleet.run(each).scores for each in runs] == [{"ok": 0}, {}, {"ok": 0}]
    assert [len(grader_scores(fleet.store, each.id, 10)) for each in runs] == [1, 0, 1]


def test_a_limited_erasure_says_how_many_runs_without_owners_it_left(fleet):
    now = fleet.clock.now()
    old = [Run(trace_id=t, first_seen=now, is_run=True, dimensions={"tenant": t}) for t in ("acme", "globex")]
    fleet.store.insert("summaries", old)
    own, theirs = (fleet.acme.post("/api/v1/erasures", json={"tenant": t}).json() for t in ("acme", "globex"))
    assert (own["traces"], own["skipped"], "not erased" in own["warning"]) == (0, 1, True)
    assert (theirs["skipped"], theirs["warning"]) == (0, None)
    for page in ("/", "/runs", "/incidents"):
        assert ["shared_services" in each.get(page).text for each in (fleet.acme, fleet.admin)] == [
            True,
            False,
        ]


def test_closing_an_incident_does_not_swallow_another_teams_finding_that_was_on_its_way(fleet):
    incident = loop(fleet, "acme")
    assert fleet.acme.post(f"{incident}/close", json={"note": "Acme's secret"}).json()["status"] == "closed"
    assert loop(fleet, "acme", ago=10) == incident
    theirs = loop(fleet, "globex", ago=20)
    assert fleet.admin.get(theirs).json()["status"] == "open"
    assert fleet.acme.get(theirs).status_code == 404

    fleet.admin.post(f"{theirs}/close", json={"note": "Globex's secret"})
    fleet.advance(60)
    again = loop(fleet, "acme")
    assert fleet.admin.get(again).json()["occurrence"] == 3
    seen = fleet.acme.get(again).json()
    assert (seen["occurrence"], [each["actions"][0]["note"] for each in seen["earlier"]]) == (
        2,
        ["Acme's secret"],
    )


def test_a_limited_caller_can_make_only_silences_that_name_their_own_agent(fleet):
    def silence(client, **matching):
        return client.post("/api/v1/silences", json={"duration": "1h", **matching})

    refused = ({}, {"kind": "loop"}, {"agent": "billing"}, {"environment": "production"})
    assert {silence(fleet.support, **each).status_code for each in refused} == {403}
    assert silence(fleet.acme, agent="support").status_code == 403
    own, wider = silence(fleet.support, agent="support").json(), silence(fleet.admin).json()
    assert fleet.acme.delete(f"/api/v1/silences/{own['id']}").status_code == 404
    assert fleet.support.delete(f"/api/v1/silences/{wider['id']}").status_code == 403
    assert fleet.support.delete(f"/api/v1/silences/{own['id']}").status_code == 200
    assert [each["id"] for each in every_item(fleet.admin, "/api/v1/silences")] == [wider["id"]]


def test_a_limited_erasure_reaches_only_the_teams_own_runs_in_every_round(fleet):
    at, session = fleet.clock.now() - 60 * SECOND, {"gen_ai.conversation.id": "same"}
    own, theirs, late = (
        Trace(at=at).llm().root({"tenant.id": t, **session}) for t in ("acme", "globex", "globex")
    )
    fleet.send(own, theirs)
    assert fleet.acme.post("/api/v1/erasures", json={"trace_id": theirs.id}).status_code == 404
    assert fleet.acme.post("/api/v1/erasures", json={"tenant": "globex"}).json()["traces"] == 0
    assert fleet.acme.post("/api/v1/erasures", json={"session_id": "same"}).json()["traces"] == 1
    fleet.send(late)
    fleet.advance(40)
    assert {each.trace_id for each in fleet.runs()} == {theirs.id, late.id}


def test_actions_record_the_tokens_name_and_admins_can_list_them(fleet):
    incident = loop(fleet, "acme")
    page = incident.removeprefix("/api/v1")
    fleet.acme.post(f"{incident}/acknowledge", json={"author": "Someone else"})
    fleet.advance(1)
    fleet.support.post(page, data={"action": "note", "note": "Seen."})
    fleet.advance(1)
    fleet.unnamed.post(f"{incident}/close", json={"author": "Ada"})
    assert fleet.admin.post(f"{incident}/acknowledge").status_code == 409

    authors = [each["author"] for each in fleet.admin.get(incident).json()["actions"]]
    assert authors == ["Acme on call", "Support", "Ada"]
    logged = [
        ("token unnamed", "close_incident", f"{incident}/close"),
        ("Support", "act_on_incident:note", page),
        ("Acme on call", "acknowledge_incident", f"{incident}/acknowledge"),
    ]

    def listed(client, **query):
        found = every_item(client, "/api/v1/actions", limit=2, **query)
        return [(each["author"], each["action"], each["path"]) for each in found]

    assert listed(fleet.admin) == logged
    assert listed(fleet.admin, author="Support") == logged[1:2]
    assert listed(fleet.acme) == logged[2:]

    # A form's mistake is shown on its page, which a token without `read` must not get.
    mistake = fleet.unnamed.post(page, data={"action": "wrong"}, headers={"Accept": "text/html"})
    assert (mistake.status_code, "looping" in mistake.text) == (422, False)
