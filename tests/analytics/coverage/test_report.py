import pytest

from fleetlens_analytics.runs.gaps import Gap
from testkit.api import api_client
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker")

SEEN = {"gen_ai.response.model": "gpt-4o-2024-08-06", "gen_ai.usage.cache_read.input_tokens": 0}


def run(agent, *, score=1, content=True, **call):
    trace = Trace(agent=agent, service=agent)
    for page in range(2):
        trace.llm(**{"text": "On it." if content else None, "attributes": SEEN, **call})
        trace.tool("list", *(({"page": page}, f"page {page}") if content else ()))
    return trace.root(scores=None if score is None else {"q": score})


def test_each_agent_is_told_its_own_blind_spots_and_the_fix(fleet):
    dropped, sampled = run("dropped"), run("sampled")
    dropped.spans[0].dropped_attributes_count = 3
    sampled.llm(text="Lost.", attributes=SEEN, parent="ee" * 8)
    fleet.send(
        run("whole"),
        run("whole", score=None),
        run("uncounted", tokens_in=None),
        run("silent", content=False),
        run("private", model="mine", attributes={**SEEN, "gen_ai.response.model": "mine"}),
        run("unscored", score=None),
        run("stars", score=4),
        Trace(service="lone").llm(text="Hi.", attributes=SEEN, parent=""),
        dropped,
        sampled,
    )
    fleet.advance(3600)
    client = api_client(fleet)
    items = client.get("/api/v1/coverage").json()["items"]
    spots = {item["agent"]: {spot["gap"]: spot for spot in item["blind_spots"]} for item in items}
    assert {agent: set(found) for agent, found in spots.items()} == {
        "whole": set(),
        "uncounted": {Gap.NO_TOKEN_COUNTS},
        "silent": {Gap.NO_TOOL_CONTENT, Gap.NO_REPLY_CONTENT},
        "private": {Gap.UNKNOWN_WINDOW, Gap.UNKNOWN_PRICE},
        "unscored": {Gap.NO_SCORES},
        "stars": {Gap.UNKNOWN_SCORE_SCALE},
        "lone": {Gap.ONE_TRACE_PER_CALL, Gap.NO_SCORES},
        "dropped": {Gap.DROPPED_ATTRIBUTES},
        "sampled": {Gap.ORPHANS},
    }
    window = spots["private"]["unknown_window"]
    assert (window["blinds"], window["fix"]) == (["context_risk"], "Set models.mine.context_window.")
    assert spots["dropped"]["dropped_attributes"]["example"] == dropped.id
    only = client.get("/api/v1/coverage", params={"agent": "whole"}).json()
    assert [(each["agent"], each["runs"], each["blind_spots"]) for each in only["items"]] == [
        ("whole", 2, [])
    ]
    assert client.get("/api/v1/coverage", params={"since": "2027-01-01T00:00:00Z"}).json()["items"] == []


def test_half_recorded_tools_and_calls_are_gaps(fleet):
    no_results = Trace(agent="no_results").llm(text="On it.", attributes=SEEN).tool("list", {"page": 1})
    fleet.send(no_results.root(scores={"q": 1}), run("no_output", tokens_out=None))
    fleet.advance(60)
    items = api_client(fleet).get("/api/v1/coverage").json()["items"]
    spots = {item["agent"]: {spot["gap"]: spot["blinds"] for spot in item["blind_spots"]} for item in items}
    assert spots == {
        "no_output": {Gap.NO_OUTPUT_TOKENS: []},
        "no_results": {Gap.NO_TOOL_RESULTS: ["loop", "false_completion"]},
    }


def test_a_service_with_no_recognised_span_is_listed_unless_an_agent_uses_it(fleet):
    agent, database = run("agent"), Trace(service="database").span("SELECT", {}, parent="")
    in_run = Trace(service="database").span("SELECT", {}, parent=agent.spans[0].span_id.hex())
    in_run.spans[0].trace_id = agent.spans[0].trace_id
    unknown = Trace(service="home-made").span("ask model", {"my.model": "m"}, parent="")
    fleet.send(agent, in_run, database, unknown)
    fleet.advance(60)
    client = api_client(fleet)
    services = client.get("/api/v1/coverage").json()["unrecognised_services"]
    assert [(each["service"], each["traces"], each["example"]) for each in services] == [
        ("home-made", 1, unknown.id)
    ]
    assert "home-made" in client.get("/coverage").text


@pytest.mark.parametrize("store_content", [True, False])
def test_a_mapping_that_matches_no_span_is_reported(open_fleet, store_content):
    fleet = open_fleet(
        dimensions={"plan": "app.plan", "team": "app.taem", "tenant": "app.tenant"},
        attributes={"user_id": "app.user", "output": "app.reply", "input_tokens": "app.tokens"},
        scores={"fair": {"attribute": "app.fair"}, "kind": {"attribute": "app.knid"}},
        redaction={"store_content": store_content},
    )
    sent = {"app.plan": "pro", "app.team": "a", "tenant.id": "t", "app.user": "u", "app.reply": "Hi"}
    fleet.send(Trace().llm(attributes=sent | {"app.fair": 1, "app.kind": 1}).root())
    fleet.advance(60)
    client = api_client(fleet)
    unused = {each["setting"] for each in client.get("/api/v1/coverage").json()["unused_mappings"]}
    # Without content, an attribute that is read may not be stored, so only dimensions can be checked.
    removed = ["attributes.input_tokens", "scores.kind.attribute"] if store_content else []
    assert unused == {"dimensions.team", "dimensions.tenant", *removed}
    assert "app.taem" in client.get("/coverage").text


def test_the_fix_names_the_switch_of_the_instrumentation_that_left_the_gap(fleet):
    request = run("silent", content=False).request()
    request.resource_spans[0].scope_spans[0].scope.name = "agent_framework"
    fleet.send(request.SerializeToString())
    fleet.advance(60)
    [item] = api_client(fleet).get("/api/v1/coverage").json()["items"]
    assert {
        (spot["fix"].split(" To have")[0], *spot["instrumentations"]) for spot in item["blind_spots"]
    } == {("Set ENABLE_SENSITIVE_DATA=true.", "agent_framework")}


@pytest.mark.parametrize("store_content", [True, False])
def test_a_mapping_into_a_frameworks_metadata_is_not_reported(open_fleet, store_content):
    fleet = open_fleet(
        dimensions={"region": "metadata.site", "tenant": "metadata.shop"},
        attributes={"user_id": "metadata.customer"},
        redaction={"store_content": store_content},
    )
    sent = {f"traceloop.association.properties.{name}": "a" for name in ("site", "customer")}
    fleet.send(trace := Trace().llm(attributes=sent).root())
    fleet.advance(60)
    assert fleet.run(trace).dimensions["region"] == "a"
    assert fleet.run(trace).user_id
    unused = api_client(fleet).get("/api/v1/coverage").json()["unused_mappings"]
    assert [each["setting"] for each in unused] == ["dimensions.tenant"]
