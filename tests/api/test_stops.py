import pytest

from fleetlens_api.services import stop_list
from fleetlens_core.clock import SECOND
from fleetlens_core.queries import stops
from fleetlens_core.store.errors import StoreError
from testkit.api import api_client
from testkit.traces import Trace
from tests.support.fleet import Fleet

UNKNOWN = "ab" * 16


class Agents(Fleet):
    def __init__(self, settings, store):
        super().__init__(settings, store, ("tracker", "incidents"))
        self.api = api_client(self, token="admin")

    def start(self, agent="support", rounds=1, **more):
        """Return an open run that has asked the same thing `rounds` times."""
        return self.repeat(Trace(agent, at=self.clock.now() - 60 * SECOND, **more), rounds)

    def repeat(self, trace, rounds):
        for _ in range(rounds):
            trace.llm(seconds=0.1).tool("lookup", {"order": 7}, "No such order", seconds=0.1)
        return trace

    def from_now(self, trace):
        trace.now = self.clock.now() + 1000
        return trace

    def reasons(self, *traces, api=None):
        ids = [getattr(each, "id", each) for each in traces]
        items = (api or self.api).post("/api/v1/verdicts", json={"trace_ids": ids}).json()["items"]
        assert [(each["trace_id"], each["stop"]) for each in items] == [
            (trace_id, bool(each["reason"])) for trace_id, each in zip(ids, items, strict=True)
        ]
        return [each["reason"] for each in items]

    def get(self, path):
        return self.api.get(f"/api/v1/{path}").json()

    def incident(self):
        self.advance(10, every=5)
        (incident,) = self.get("incidents")["items"]
        return incident["id"]


@pytest.fixture
def agents(open_store):
    return lambda **settings: Agents(*open_store(**settings))


def obey(trace):
    error = "fleetlens_guard.RunStopped: Fleetlens stopped the run"
    return trace.span("fleetlens.stop", seconds=0).root(error=error)


def test_only_a_confirmed_loop_or_a_certain_ceiling_stops_a_run(agents):
    fleet = agents(ceilings={"*": {"llm_calls": 15, "cost_usd": 1}})
    suspected, looping, long = fleet.start(rounds=5), fleet.start(rounds=12), fleet.start()
    for _ in range(15):
        long.llm()
    maybe_costly = fleet.start().llm(120_000).llm(120_001).llm(120_002).llm(120_003)
    fleet.send(suspected, looping, long, maybe_costly)

    assert fleet.run(suspected).details["loop"]["looping"]
    assert fleet.run(maybe_costly).cost_usd > 1
    assert fleet.reasons(UNKNOWN, suspected, looping, long, maybe_costly) == [
        None,
        None,
        "loop",
        "ceiling",
        None,
    ]
    assert fleet.get(f"runs/{looping.id}/verdict") == {
        "trace_id": looping.id,
        "stop": True,
        "reason": "loop",
        "span_ids": [looping.root_id],
    }
    assert fleet.get(f"runs/{long.id}/verdict")["span_ids"] is None
    assert fleet.get(f"runs/{UNKNOWN}/verdict") == {
        "trace_id": UNKNOWN,
        "stop": False,
        "reason": None,
        "span_ids": None,
    }


def test_a_run_is_stopped_only_if_every_agent_that_it_may_belong_to_would_be(agents):
    fleet = agents(stopping={"research": {"loops": False}})
    unnamed, research, support = fleet.start(rounds=12), fleet.start(), fleet.start()
    for trace, name in ((research, "research"), (support, "support")):
        trace.spans.clear()
        for _ in range(12):
            trace.llm(attributes={"gen_ai.agent.name": name}).tool("lookup", {"order": 7}, "No such order")
    fleet.send(unnamed, research, support)
    assert fleet.reasons(unnamed, research, support) == [None, None, "loop"]


def test_the_verdict_is_to_go_on_again_when_the_run_moves_on_unless_a_responder_stopped_it(agents):
    fleet = agents()
    runs = free, held = fleet.start(rounds=12), fleet.start(rounds=12)
    fleet.send(*runs)
    assert fleet.reasons(free) == ["loop"]
    stop = fleet.api.post(f"/api/v1/runs/{held.id}/stop", json={"author": "Ana", "note": "<b>Enough"}).json()
    assert (stop["author"], stop["told_at"], stop["obedience"]) == ("Ana", None, "not_known")
    assert "&lt;b&gt;Enough" in fleet.api.get(f"/runs/{held.id}").text
    for trace in runs:
        for number in range(30):
            trace.llm(seconds=0.1).tool(
                f"tool{number}", {"n": number}, f"news {number}" * number, seconds=0.1
            )
    fleet.send(*runs)
    assert fleet.reasons(*runs) == fleet.reasons(*runs, api=api_client(fleet)) == [None, "responder"]
    assert fleet.get(f"runs/{free.id}/stop")["withdrawn"]


def test_a_responder_stops_a_healthy_run_from_its_page_but_not_one_that_has_ended(agents):
    fleet = agents()
    ended, running = fleet.start().root(), fleet.start()
    fleet.send(ended)
    fleet.advance(120)
    fleet.send(running)
    assert fleet.reasons(running) == [None]
    assert "Stop the run" in fleet.api.get(f"/runs/{running.id}").text
    page = fleet.api.post(f"/runs/{running.id}/stop").text
    assert "Its agent has not asked yet" in page
    assert "Stop the run" not in page + fleet.api.get(f"/runs/{ended.id}").text
    assert fleet.reasons(running) == ["responder"]
    assert [fleet.api.post(f"/api/v1/runs/{each}/stop").status_code for each in (ended.id, UNKNOWN)] == [
        409,
        404,
    ]
    assert fleet.api.get(f"/api/v1/runs/{ended.id}/stop").status_code == 404


def test_an_incident_counts_what_its_stopped_runs_then_did(agents):
    fleet = agents(stopping={"*": {"loops": False}})
    runs = guarded, polling, swallows, silent, unguarded, quick = [fleet.start(rounds=12) for _ in range(6)]
    healthy = fleet.start()
    fleet.send(*runs, healthy)
    incident = fleet.incident()
    assert fleet.get(f"incidents/{incident}")["stops"] is None
    assert "Stop 6 open runs" in fleet.api.get(f"/incidents/{incident}").text

    fleet.api.post(f"/incidents/{incident}", data={"action": "stop", "author": "Ana"}).raise_for_status()
    assert fleet.api.post(f"/api/v1/incidents/{incident}/stop").json() == {
        "stopped": 0,
        "partial": False,
        "only_own": False,
    }
    assert fleet.reasons(guarded, polling, swallows, silent, healthy) == [*["responder"] * 4, None]
    assert fleet.get(f"incidents/{incident}")["stops"]["not_known"] == 6

    for trace in runs:
        fleet.from_now(trace)
    obey(fleet.repeat(guarded, 5))
    fleet.repeat(polling, 1).root()
    fleet.repeat(swallows.span("fleetlens.stop", seconds=0), 4).root()
    fleet.repeat(unguarded, 4)
    fleet.advance(2)
    fleet.send(*runs[:-1], quick.root())
    fleet.advance(3600, every=1800)

    assert [fleet.get(f"runs/{each.id}/stop")["obedience"] for each in runs] == [
        *("obeyed", "obeyed", "went_on", "not_known", "never_asked", "ended_first")
    ]
    found = fleet.get(f"incidents/{incident}")
    counts = {"obeyed": 2, "went_on": 1, "not_known": 1, "never_asked": 1, "ended_first": 1}
    assert found["stops"] == {"runs": 6, "partial": False, **counts}
    assert [(each["kind"], each["author"]) for each in found["actions"]] == [("stop", "Ana")]
    assert "<dt>Obeyed</dt><dd>2" in fleet.api.get(f"/incidents/{incident}").text


def test_a_run_that_obeyed_is_neither_a_failure_nor_a_success(agents):
    fleet = agents()
    trace = obey(fleet.start(rounds=12))
    fleet.send(trace)
    fleet.advance(120, every=60)
    run = fleet.get(f"runs/{trace.id}")
    assert (run["stopped"], run["outcome"], run["failure"], run["symptoms"]) == (True, None, None, None)
    assert fleet.run(trace).errors == []
    assert [each["kind"] for each in fleet.get("incidents")["items"]] == run["finding_kinds"] == ["loop"]


def test_a_limited_token_neither_hears_of_nor_makes_another_teams_stop(agents, tokens, tmp_path):
    for team in ("acme", "globex"):
        (tmp_path / team).write_text(team)
        scopes = ["read", "respond"]
        tokens["tokens"].append({"file": tmp_path / team, "scopes": scopes, "where": {"tenant": [team]}})
    fleet = agents(access=tokens)
    runs = ours, theirs = [
        fleet.start(rounds=12, resource={"tenant.id": each}) for each in ("acme", "globex")
    ]
    fleet.send(*runs)
    incident = fleet.incident()
    assert fleet.reasons(ours) == ["loop"]

    fleet.api.headers["Authorization"] = "Bearer acme"
    assert fleet.reasons(*runs) == ["loop", None]
    assert fleet.get(f"incidents/{incident}")["stops"]["runs"] == 1
    assert fleet.api.post(f"/api/v1/runs/{theirs.id}/stop").status_code == 404
    assert fleet.api.post(f"/api/v1/incidents/{incident}/stop").json()["stopped"] == 1
    assert fleet.api.post(f"/api/v1/runs/{ours.id}/stop").json()["reason"] == "responder"

    fleet.api.headers["Authorization"] = "Bearer globex"
    stop = fleet.get(f"runs/{theirs.id}/stop")
    assert (stop["reason"], stop["told_at"]) == ("loop", None)
    fleet.api.headers["Authorization"] = "Bearer verdict"
    assert fleet.reasons(*runs) == ["responder", "loop"]
    assert fleet.api.get(f"/api/v1/runs/{ours.id}/stop").status_code == 403


def test_a_limited_agent_hears_of_a_stop_unless_the_run_is_wholly_another_teams(agents, tokens, tmp_path):
    for name, scope in (("agent", "verdict"), ("reader", "read")):
        (tmp_path / name).write_text(name)
        tokens["tokens"].append({"file": tmp_path / name, "scopes": [scope], "where": {"tenant": ["acme"]}})
    fleet = agents(access=tokens)
    acme, globex = {"tenant.id": "acme"}, {"tenant.id": "globex"}
    unnamed, theirs = fleet.start(rounds=12), fleet.start(rounds=12, resource=globex)
    shared = fleet.repeat(fleet.start(resource=globex).llm(attributes=acme), 12)
    named_later, joined_later = fleet.start(), fleet.start(resource=globex)
    runs = unnamed, shared, theirs, named_later, joined_later
    fleet.send(*runs)
    for trace in (named_later, joined_later):
        fleet.api.post(f"/api/v1/runs/{trace.id}/stop").raise_for_status()

    fleet.api.headers["Authorization"] = "Bearer reader"
    assert fleet.reasons(*runs) == [None] * 5
    fleet.api.headers["Authorization"] = "Bearer agent"
    assert fleet.reasons(*runs) == ["loop", "loop", None, "responder", None]
    fleet.send(named_later.llm(attributes=acme), joined_later.llm(attributes=acme))
    fleet.advance(1)
    assert fleet.reasons(*runs) == ["loop", "loop", None, "responder", "responder"]


def test_an_agent_that_only_its_root_span_will_name_hears_of_its_stop(agents, tokens, tmp_path):
    (tmp_path / "agent").write_text("agent")
    limited = {"file": tmp_path / "agent", "scopes": ["verdict"], "where": {"agent": ["planner"]}}
    tokens["tokens"].append(limited)
    fleet = agents(access=tokens)
    unnamed, theirs = fleet.start("planner", rounds=12), fleet.start("billing", rounds=12).root()
    fleet.send(unnamed, theirs)
    assert fleet.reasons(unnamed, theirs) == ["loop", "loop"]
    fleet.api.headers["Authorization"] = "Bearer agent"
    assert fleet.reasons(unnamed, theirs) == ["loop", None]


def test_a_loop_in_a_batch_is_stopped_and_judged_apart_from_the_rest(agents):
    fleet = agents()
    obeys, ignores = runs = [fleet.start(rounds=0) for _ in range(2)]
    ticket = "cd" * 8

    def stuck(trace, rounds):
        for _ in range(rounds):
            trace.llm(parent=ticket, seconds=0.1).tool("lookup", {"n": 7}, "None", parent=ticket, seconds=0.1)
        return trace

    fleet.send(stuck(obeys, 12), stuck(ignores, 12))
    assert [fleet.get(f"runs/{each.id}/verdict")["span_ids"] for each in runs] == [[ticket]] * 2
    for trace in runs:
        fleet.from_now(trace).span("fleetlens.stop", seconds=0, parent=ticket)
    stuck(ignores, 5)
    for trace in runs:
        trace.span("ticket", span_id=ticket, seconds=0)
        for number in range(8):
            trace.llm(seconds=0.1).tool(f"tool{number}", {"n": number}, f"news {number}", seconds=0.1)
        trace.root()
    fleet.advance(5)
    fleet.send(*runs)
    assert [fleet.get(f"runs/{each.id}/stop")["obedience"] for each in runs] == ["obeyed", "went_on"]
    fleet.advance(120, every=60)
    assert fleet.get(f"runs/{obeys.id}")["outcome"] == "ok"


def test_a_run_that_goes_on_with_only_tools_has_not_obeyed_and_keeps_its_outcome(agents):
    fleet = agents()
    marked, unmarked = runs = fleet.start(), fleet.start()
    fleet.send(*runs)
    for trace in runs:
        fleet.api.post(f"/api/v1/runs/{trace.id}/stop")
    assert fleet.reasons(*runs) == ["responder"] * 2
    fleet.from_now(marked).span("fleetlens.stop", seconds=0)
    for trace in (marked, fleet.from_now(unmarked)):
        for number in range(5):
            trace.tool("delete_row", {"n": number}, "ok", seconds=0.1)
        trace.root(error="gave up")
    fleet.advance(2)
    fleet.send(*runs)
    assert [fleet.get(f"runs/{each.id}/stop")["obedience"] for each in runs] == ["went_on"] * 2
    fleet.advance(120, every=60)
    run = fleet.get(f"runs/{marked.id}")
    assert (run["stopped"], run["outcome"]) == (False, "failed")


def test_an_incident_does_not_count_a_run_that_had_ended_before_its_stop(agents):
    fleet = agents()
    fleet.send(fleet.start(rounds=12).root())
    incident = fleet.incident()
    assert fleet.get(f"incidents/{incident}")["stops"] is None
    fleet.send(fleet.start(rounds=12))
    assert fleet.get(f"incidents/{fleet.incident()}")["stops"]["runs"] == 1


def test_an_agent_hears_of_its_stop_even_if_that_cannot_be_recorded_yet(agents, monkeypatch):
    def refuse(*_):
        raise StoreError("The disk is full.")

    fleet = agents()
    trace = fleet.start(rounds=12)
    fleet.send(trace)
    with monkeypatch.context() as patched:
        patched.setattr(stops, "insert_stop_events", refuse)
        assert fleet.reasons(trace) == ["loop"]
    fleet.advance(1)
    fleet.reasons(UNKNOWN)
    assert fleet.get(f"runs/{trace.id}/stop")["told_at"]


def test_the_oldest_stop_is_forgotten_when_there_are_too_many(agents, monkeypatch):
    monkeypatch.setattr(stop_list, "MAX_STOPS", 2)
    fleet = agents()
    runs = [fleet.start(rounds=12) for _ in range(3)]
    for trace in runs:
        fleet.send(trace)
        fleet.reasons(UNKNOWN)
    assert fleet.reasons(*runs) == [None, "loop", "loop"]


def test_a_bad_request_is_refused_and_an_unreadable_store_is_not_taken_for_no_stops(api, monkeypatch):
    def refuse(*_):
        raise StoreError("ClickHouse is down.")

    for body in ({"trace_ids": ["nonsense"]}, {"trace_ids": [UNKNOWN] * 10_001}, None):
        assert api.post("/api/v1/verdicts", json=body).json()["error"]["code"] == "invalid"
    monkeypatch.setattr(stops, "latest_changes", refuse)
    assert [api.get(f"/api/v1/runs/{UNKNOWN}/verdict").status_code for _ in range(2)] == [503, 503]
