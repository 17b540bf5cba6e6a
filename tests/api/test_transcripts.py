import json

import pytest

from fleetlens_api.services import transcripts
from fleetlens_core.clock import MINUTE
from testkit.api import api_client
from testkit.traces import START, Trace

pytestmark = pytest.mark.jobs("tracker")

SESSION = "/api/v1/sessions/transcript"
CALL = {
    "role": "assistant",
    "parts": [{"type": "tool_call", "id": "c", "name": "find", "arguments": {"n": 1}}],
}
RESULT = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "Result: lost"}]}
WHOLE = ["Be brief.", "Where is it?", '{"n": 1}', "lost", "Refund?", "yes", "Sure?", "yes", "Done."]


def said(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def chat(*, with_history=True):
    """Return the three runs of one session. The user says "yes" twice."""
    system, history, traces = said("system", "Be brief."), [], []
    for number, (asked, answer) in enumerate(
        [("Where is it?", "Refund?"), ("yes", "Sure?"), ("yes", "Done.")]
    ):
        trace = Trace(at=START + number * MINUTE)
        history = [*(history if with_history else []), said("user", asked)]
        if not number:
            sent = {"gen_ai.input.messages": [system, *history], "gen_ai.output.messages": [CALL]}
            trace.llm(attributes={key: json.dumps(value) for key, value in sent.items()})
            trace.tool("find", {"n": 1}, "lost")
            history += [CALL, RESULT]
        trace.llm(text=answer, attributes={"gen_ai.input.messages": json.dumps([system, *history])})
        history.append(said("assistant", answer))
        traces.append(trace.root({"session.id": "a/b"}))
    return traces


def texts(*runs):
    return [turn["text"] for run in runs for turn in run["turns"]]


def test_a_runs_transcript_has_each_turn_once_or_says_why_not(fleet):
    first, silent = chat()[0], Trace().llm().root()
    fleet.send(first, silent)
    api = api_client(fleet)
    transcript = api.get(f"/api/v1/runs/{first.id}/transcript").json()
    roles = [turn["role"] for turn in transcript["turns"]]
    assert roles == ["system", "user", "tool_call", "tool_result", "assistant"]
    assert (texts(transcript), transcript["note"]) == (WHOLE[:5], None)
    assert "not recorded" in api.get(f"/api/v1/runs/{silent.id}/transcript").json()["note"]
    fleet.store.delete("hot_spans", "1", None)
    for trace_id in (first.id, "1" * 32):
        reply = api.get(f"/api/v1/runs/{trace_id}/transcript")
        assert (reply.status_code, "expired" in reply.text) == (404, True)


@pytest.mark.parametrize("with_history", [True, False])
def test_a_session_is_one_conversation_in_order_of_start(fleet, monkeypatch, with_history):
    for trace in reversed(chat(with_history=with_history)):
        fleet.send(trace)
    api = api_client(fleet)
    assert texts(*api.get(SESSION, params={"session_id": "a/b"}).json()["runs"]) == WHOLE
    assert api.get(SESSION, params={"session_id": "other"}).status_code == 404

    monkeypatch.setattr(transcripts, "RUNS_PER_PAGE", 2)
    first = api.get(SESSION, params={"session_id": "a/b"}).json()
    second = api.get(SESSION, params={"session_id": "a/b", "offset": first["next_offset"]}).json()
    assert (texts(*first["runs"], *second["runs"]), second["next_offset"]) == (WHOLE, None)


def test_the_history_in_a_later_run_fills_in_for_a_run_whose_spans_are_gone(fleet):
    fleet.send(*(traces := chat()))
    fleet.store.delete("hot_spans", "trace_id = {id:String}", {"id": traces[1].id})
    runs = api_client(fleet).get(SESSION, params={"session_id": "a/b"}).json()["runs"]
    assert [bool(run["note"]) for run in runs] == [False, True, False]
    assert texts(*runs) == WHOLE
