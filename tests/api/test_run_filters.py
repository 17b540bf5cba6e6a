import pytest

from testkit.api import api_client, every_item
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker")

RUNS = "/api/v1/runs"
USER_ATTRIBUTES = (
    "user.id",
    "enduser.id",
    "langfuse.user.id",
    "traceloop.association.properties.user_id",
    "ai.telemetry.metadata.userId",
)


def listed(api, **params):
    return {run["trace_id"] for run in every_item(api, RUNS, **params)}


def test_a_user_is_read_in_every_convention(open_fleet):
    fleet = open_fleet(attributes={"user_id": "app.customer"})
    traces = {
        key: Trace().llm(attributes={key: f"{key} 1"}).root() for key in (*USER_ATTRIBUTES, "app.customer")
    }
    fleet.send(
        *traces.values(), numbered := Trace().llm().root({"user.id": 7}), nobody := Trace().llm().root()
    )
    api = api_client(fleet)
    for key, trace in traces.items():
        assert listed(api, user_id=f"{key} 1") == {trace.id}
    users = [api.get(f"{RUNS}/{trace.id}").json()["user_id"] for trace in (numbered, nobody)]
    assert users == ["7", None]


def test_a_redacted_user_is_found_and_erased_by_the_original_id(open_fleet):
    fleet = open_fleet(redaction={"emails": True})
    ann, bob = (Trace().llm(text="Hi").root({"user.id": f"{name}@example.com"}) for name in ("ann", "bob"))
    fleet.send(ann, bob)
    fleet.finish()
    api = api_client(fleet)
    (run,) = every_item(api, RUNS, user_id="ann@example.com")
    assert (run["trace_id"], "ann" in run["user_id"]) == (ann.id, False)
    assert listed(api, user_id=run["user_id"]) == {ann.id}
    assert api.post("/api/v1/erasures", json={"user_id": "ann@example.com"}).json()["traces"] == 1
    assert listed(api) == listed(api, q="hi") == {bob.id}


def test_runs_are_filtered_by_tool_error_score_pin_and_loop(open_fleet):
    fleet = open_fleet(scores={"stars": {"min": 1, "max": 5}})
    recovered = Trace().tool("pay", error="no key", attributes={"error.type": "builtins.KeyError"}).llm()
    slow = Trace().llm(error="Request timed out").root(scores={"stars": 2})
    fine = Trace().tool("read").root(scores={"stars": 4.5})
    looping = Trace()
    for _ in range(12):
        looping.llm().tool("read_job", {"job": 1}, "no such job")
    fleet.send(recovered.root(), slow, fine, looping)
    api = api_client(fleet)
    api.post("/api/v1/scores", json={"trace_id": fine.id, "name": "verdict", "label": "Pass"})
    api.post(f"/api/v1/traces/{slow.id}/pin")
    fleet.advance(5)
    cases = [
        ({"tool": ["pay", "read"]}, [recovered, fine]),
        ({"error": "keyerror"}, [recovered]),
        ({"error": "timeout"}, [slow]),
        ({"error": "any"}, [recovered, slow]),
        ({"score": "stars<3"}, [slow]),
        ({"score": ["stars >= 2", "verdict=pass"]}, [fine]),
        ({"pinned": True}, [slow]),
        ({"pinned": False, "looping": False}, [recovered, fine]),
        ({"looping": True}, [looping]),
        ({"trace_prefix": fine.id[:10].upper()}, [fine]),
        ({"q": "no such job", "tool": "read_job", "pinned": False, "looping": True}, [looping]),
    ]
    for params, traces in cases:
        assert listed(api, **params) == {trace.id for trace in traces}, params
    for mistake in ("stars", "stars<low", "<3", "stars<nan"):
        assert "success<0.5" in api.get(RUNS, params={"score": mistake}).json()["error"]["message"]
    fleet.send(looping.root())
    fleet.finish()
    assert listed(api, looping=True) == set()
