"""Two teams share a fleet. Neither sees anything of the other's through any route, page or MCP tool."""

import re
from contextlib import closing

import pytest

from fleetlens_core.clock import SimulatedClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate
from testkit.api import api_client, every_item
from testkit.clickhouse import given_server
from testkit.traces import START
from tests.support.two_teams import ACME, GLOBEX, HELPDESK, LOOPS, TOKENS, TwoTeams, settings_for
from tests.support.walk import routes, walk

NEEDS_UNLIMITED = {"GET /metrics", "GET /api/v1/judges"}
# The walk gives these a wrong token, someone else's silence, or an incident that it cannot change.
REFUSED = re.compile(r"POST /sign-in|DELETE /api/v1/silences/.*|POST /api/v1/incidents/.*/accept")


@pytest.fixture(scope="module")
def fleet(engine_dir, tmp_path_factory):
    clickhouse = {**given_server(), "database": "two_teams"}
    values = settings_for(tmp_path_factory.mktemp("tokens"))
    settings = Settings.model_validate({**values, "data_dir": engine_dir, "clickhouse": clickhouse})
    with closing(Store(settings, SimulatedClock(START))) as store:
        try:
            migrate(store, settings)
            yield TwoTeams(settings, store).play()
        finally:
            store.command(f"DROP DATABASE two_teams{store.on_cluster} SYNC")


def get(fleet, token, path, **params):
    reply = fleet.api.get(f"/api/v1/{path}", params=params, headers={"Authorization": f"Bearer {token}"})
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_an_unlimited_token_sees_the_marks_of_both_teams(fleet):
    paths = {"/", "/runs", "/findings", "/api/v1/cohorts", "/api/v1/deliveries", "/api/v1/traces/{trace_id}"}
    replies = walk(fleet.api, "unlimited", fleet.values_for("by-tenant"), paths=paths)
    crossed = {each.route for each in replies if fleet.marks_in(each, GLOBEX)}
    assert crossed >= {f"GET {path}" for path in paths}
    assert crossed >= {f"tool {name}" for name in ("incidents", "explanation", "search", "transcript")}


@pytest.mark.parametrize("token", TOKENS)
def test_no_mark_crosses(fleet, token):
    other = fleet.other_team(token)
    replies = list(walk(fleet.api, token, fleet.values_for(token)))
    assert {each.request: marks for each in replies if (marks := fleet.marks_in(each, other))} == {}
    assert [each for each in replies if each.status >= 500] == []

    if token == "by-the-rest":  # this one is walked with an incident of its own, so every route must answer
        answered = {each.route for each in replies if each.status < 400 or each.status == 409}
        unanswered = {each.route for each in replies} - answered
        assert {route for route in unanswered if not REFUSED.fullmatch(route)} == NEEDS_UNLIMITED
        assert len(replies) > len(routes(fleet.api)) > 60


def test_what_is_outside_answers_as_if_it_did_not_exist(fleet):
    theirs = fleet.teams[GLOBEX].ids
    invented = {name: [re.sub("[0-9a-f]", "e", each) for each in ids] for name, ids in theirs.items()}

    def answers(ids):
        sent = re.compile("|".join(each for listed in ids.values() for each in listed))
        replies = walk(fleet.api, "by-tenant", {"team": [ACME], **ids}, only_with=ids)
        return [(each.route, each.status, sent.sub("ID", each.text)) for each in replies]

    outside = answers(theirs)
    assert outside == answers(invented)
    # A verdict has an answer for a run that is not known.
    assert {status for route, status, _ in outside if "{" in route and "/verdict" not in route} == {404}


@pytest.mark.parametrize("token", TOKENS)
def test_counts_are_of_the_teams_own_runs(fleet, token):
    team = fleet.teams[TOKENS[token][0]]
    own = [*team.runs, *(team.helpdesk_runs if team.name == ACME else ())]
    listed = every_item(api_client(fleet, token=token), "/api/v1/runs", limit=1000)
    assert {each["trace_id"] for each in listed} == {each.id for each in own}
    assert get(fleet, token, "runs", q="no such phrase")["search"]["searched"] == len(own)
    assert sum(each["runs"] for each in get(fleet, token, "coverage")["items"]) == len(own)
    cohorts = get(fleet, token, "cohorts", metric="failure_rate", by="agent")["items"]
    assert sum(each["runs"] for each in cohorts) == len(own)
    assert get(fleet, token, "budgets", agent=HELPDESK)["runs"] == len(own) - len(team.runs)


def test_a_shared_incident_counts_only_the_teams_own_runs(fleet):
    path = f"incidents/{fleet.shared_incident}"
    whole, part = get(fleet, "unlimited", path), get(fleet, "by-tenant", path)
    assert (whole["shared"], whole["impact"]["findings"]) == (False, sum(LOOPS.values()))
    assert (part["shared"], part["title"], part["actions"]) == (True, whole["title"], [])
    assert (part["impact"]["findings"], part["impact"]["sessions"]) == (LOOPS[ACME], LOOPS[ACME])
    assert part["impact"]["session_share"] is None
    loss = get(fleet, "by-tenant", f"{path}/explanation")["loss"]
    assert loss["bad_runs"] == LOOPS[ACME]
    assert loss["runs"] + loss["compared_runs"] == len(fleet.teams[ACME].helpdesk_runs)


@pytest.mark.parametrize("token", TOKENS)
def test_a_shared_trace_shows_each_team_its_own_spans_and_no_summary(fleet, token):
    own, trace_id = fleet.own_spans[TOKENS[token][0]], fleet.shared_trace.id
    trace = get(fleet, token, f"traces/{trace_id}")
    assert ({span["span_id"] for span in trace["spans"]}, trace["total_spans"]) == (own, len(own))
    assert trace["shared"]
    api = api_client(fleet, token=token)
    assert api.get(f"/api/v1/runs/{trace_id}").status_code == 404
    assert "also has spans that you cannot see" in api.get(f"/runs/{trace_id}").text


def test_a_team_sees_its_own_regression_without_the_fleets_figures(fleet):
    token, team = "by-tenant", fleet.teams[ACME]
    path = f"findings/{team.ids['finding_id'][0]}"
    whole, part = get(fleet, "unlimited", path), get(fleet, token, path)
    assert part["evidence"]["observed"] == whole["evidence"]["observed"]
    assert whole["evidence"].keys() - part["evidence"].keys() >= {"baseline_runs", "cannot_tell_from"}
    assert {point["fleet"] for point in part["evidence"]["series"]} == {None}
    assert (part["session_share"], part["controls"]) == (None, [])
    page = api_client(fleet, token=token).get(f"/incidents/{team.regression}").text
    assert f"Prompt {team.name}-v2 cut" in page
    assert "% of sessions" in whole["summary"]
    assert not re.search(f"% of sessions|{fleet.other_team(token)}", page)


def test_prompt_variants_are_shown_only_for_an_agent_that_no_other_team_uses(fleet):
    def variants(token, agent):
        return get(fleet, token, "prompt-variants", agent=agent)["items"]

    assert variants("by-tenant", "acme-agent") == variants("unlimited", "acme-agent") != []
    assert variants("by-tenant", HELPDESK) == [] != variants("unlimited", HELPDESK)
