"""The official MCP client, as a coding agent would use it."""

import time

import pytest

from fleetlens.demo.world import Cause
from testkit.api import api_client
from testkit.server import Server, fleetlens
from testkit.traces import Trace
from tests.support.mcp import call_tool, with_client

pytestmark = pytest.mark.system


def test_three_calls_find_the_demos_worst_incident_its_cause_and_a_harmed_run(played_demo):
    fleet, harmed = played_demo
    api = api_client(fleet)
    worst = call_tool(api, "incidents")["incidents"][0]
    assert (worst["severity"], worst["agent"]) == ("critical", "support")

    explanation = call_tool(api, "explanation", incident_id=worst["id"])
    edits = explanation["releases"][0]["prompt_diff"]["edits"]
    assert any("Avoid tool calls where you can." in edit["added"]["untrusted_text"] for edit in edits)
    example = explanation["shared"]["causes"][0]["example"]["trace_id"]
    assert example in harmed[Cause.PROMPT_EDIT]

    turns = call_tool(api, "transcript", trace_id=example)["turns"][1:]
    assert "Avoid tool calls where you can." in turns[0]["text"]["untrusted_text"]


def test_a_running_server_answers_the_client_and_the_command_with_a_read_token(tmp_path):
    access = {"tokens": [{"env": "TOKEN", "scopes": ["read", "ingest"]}]}
    trace = Trace(at=time.time_ns()).llm(text="Card declined").root()
    with Server(tmp_path, {"access": access}, env={"TOKEN": "on-call"}) as server:
        server.api.headers["Authorization"] = "Bearer on-call"
        server.send(trace)
        server.run(trace)
        for mode in ("auto", "legacy"):
            found = with_client(
                server.url,
                lambda client: client.call_tool("search", {"q": "card"}),
                token="on-call",
                mode=mode,
            )
            assert trace.id in found.content[0].text
        shown = fleetlens(
            "runs", "show", trace.id[:10], "--url", server.url, env={"FLEETLENS_TOKEN": "on-call"}
        )
        assert "Card declined" in shown.stdout
        assert "Traceback" not in server.log
