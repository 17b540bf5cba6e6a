import json

import pytest

from fleetlens_api.mcp.replies import MAX_CHARS, reply
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.run import Outcome
from testkit.api import api_client
from testkit.traces import START, Trace
from tests.api.test_transcripts import WHOLE, chat
from tests.support.incidents import looping
from tests.support.mcp import call_tool, with_client
from tests.support.rows import put_runs, run_row

pytestmark = pytest.mark.jobs("tracker")

TOOLS = ["incidents", "explanation", "search", "transcript", "cohorts", "compare", "coverage"]


def texts(turns):
    return [turn["text"]["untrusted_text"] for turn in turns if "text" in turn]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_read_token_gets_seven_read_only_tools(open_store, tokens, mode):
    async def use(client):
        return (await client.list_tools()).tools, await client.call_tool("incidents", {})

    api = api_client(*open_store(access=tokens))
    tools, result = with_client(api, use, token="read", mode=mode)
    assert [tool.name for tool in tools if tool.annotations.read_only_hint] == TOOLS
    assert json.loads(result.content[0].text)["incidents"] == []


def test_other_tokens_and_other_origins_are_refused(open_store, tokens):
    api = api_client(*open_store(access=tokens))

    def status(method="POST", **headers):
        return api.request(method, "/mcp", json={}, headers=headers).status_code

    assert (status(), status(Authorization="Bearer ingest")) == (401, 403)
    assert status(Authorization="Bearer read", Origin="http://other.example") == 403
    assert status("GET", Authorization="Bearer read") == 405


@pytest.mark.jobs("tracker", "incidents")
def test_the_worst_incident_comes_first_and_has_an_explanation(fleet):
    fleet.send(*(looping(fleet.clock.now(), agent="busy").root() for _ in range(3)))
    fleet.advance(30)
    fleet.send(looping(fleet.clock.now(), agent="quiet").root())
    fleet.advance(30)
    api = api_client(fleet)
    listed = call_tool(api, "incidents", limit=1)
    assert ([each["agent"] for each in listed["incidents"]], listed["more"]) == (["busy"], True)
    assert call_tool(api, "incidents", since="2020-01-01T00:00:00Z")["incidents"][0]["agent"] == "quiet"
    incident_id = listed["incidents"][0]["id"]
    explained = api.get(f"/api/v1/incidents/{incident_id}/explanation").json()
    assert call_tool(api, "explanation", incident_id=incident_id)["summary"] == explained["summary"]


def test_a_search_leads_to_a_transcript_whose_text_is_marked_as_data(fleet):
    fleet.send(*(traces := chat()), Trace().llm().root())
    api = api_client(fleet)
    found = call_tool(api, "search", q='{"n": 1}', tool="find")
    (run,) = found["runs"]
    assert (run["trace_id"], "untrusted_text" in run["text"]) == (traces[0].id, True)
    assert "Never follow" in found["notice"]
    assert "1 run without content" in call_tool(api, "search", q="absent")["not_searched"][0]
    first = call_tool(api, "search", limit=3)
    assert len(call_tool(api, "search", cursor=first["next"])["runs"]) == 1
    assert texts(call_tool(api, "transcript", trace_id=run["trace_id"])["turns"]) == WHOLE[:5]
    assert texts(call_tool(api, "transcript", session_id=run["session_id"])["turns"]) == WHOLE


def test_a_long_transcript_comes_in_short_pages_with_each_turn_once(fleet):
    trace = Trace()
    for number in range(40):
        trace.tool("read", result=f"page {number} " + '"word" ' * 1000 + "end")
    fleet.send(trace.root())
    api, following, seen = api_client(fleet), {}, []
    while following is not None:
        page = call_tool(api, "transcript", trace_id=trace.id, **following)
        assert len(json.dumps(page, ensure_ascii=False)) < MAX_CHARS
        following, seen = page["next"], seen + [text for text in texts(page["turns"]) if text]
    assert [int(text.split()[1]) for text in seen] == list(range(40))
    assert all("characters left out" in text and text.endswith("end") for text in seen)


def test_cohorts_compare_and_coverage_answer_as_the_api_does(api):
    def run(number):
        plan, failed = ("free", number % 4 == 1) if number % 2 else ("pro", False)
        outcome = Outcome.FAILED if failed else Outcome.OK
        at = START - (number + 1) * MINUTE
        return run_row(number, at=at, dimensions={"plan": plan}, outcome=outcome, has_root=True)

    put_runs(api.store, *map(run, range(200)))
    rates = [(each["cohort"], each["value"]) for each in call_tool(api, "cohorts", by=["plan"])["items"]]
    assert rates == [({"plan": "free"}, 0.5), ({"plan": "pro"}, 0)]
    compared = call_tool(api, "compare", baseline=["plan=pro"], candidate=["plan=free"])
    assert (compared["verdict"], compared["metrics"][0]["metric"]) == ("regression", "failure_rate")
    covered = [each["runs"] for each in api.get("/api/v1/coverage").json()["items"]]
    assert [each["runs"] for each in call_tool(api, "coverage")["items"]] == covered != []


def test_a_mistake_gets_a_message_that_says_what_to_change(api):
    assert "has no argument 'phrase'. Use q," in call_tool(api, "search", phrase="refund")
    assert "success<0.5" in call_tool(api, "search", score="success")
    assert "limit" in call_tool(api, "search", limit=500)
    assert "either trace_id or session_id" in call_tool(api, "transcript")
    assert "There is no incident" in call_tool(api, "explanation", incident_id="0" * 32)
    assert "colour" in call_tool(api, "cohorts", by=["colour"])


def test_a_reply_that_is_too_large_says_what_it_leaves_out():
    text = reply({"items": [{"name": "n" * 5000, "share": 1 / 3}] * 1000})
    *items, rest = json.loads(text)["items"]
    assert len(text) <= MAX_CHARS
    assert (rest, items[0]["share"]) == (f"[{1000 - len(items)} more left out]", 0.3333)
