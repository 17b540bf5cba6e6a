import json

import pytest

from fleetlens.replay.files import read_paths
from fleetlens_collector.record import Record
from testkit.api import api_client
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker")

MISSING = "ab" * 8


def path(trace, rest=""):
    return f"/api/v1/traces/{trace.id}{rest}"


def orphans(body):
    return {span["span_id"]: span["orphan"] for span in body["spans"] if span["orphan"] is not False}


def test_orphans_are_marked_once_the_trace_closes_and_grouped_by_missing_parent(fleet):
    api, trace = api_client(fleet), Trace().llm()
    lost = sorted([trace.tool("a", parent=MISSING).last_id, trace.tool("b", parent=MISSING).last_id])
    own_parent = trace.span("knot", span_id="cd" * 8, parent="cd" * 8).last_id
    fleet.send(trace.root())
    assert orphans(api.get(path(trace)).json()) == dict.fromkeys([*lost, own_parent])
    fleet.finish()
    body = api.get(path(trace)).json()
    assert orphans(body) == dict.fromkeys([*lost, own_parent], True)
    assert api.get(f"/api/v1/runs/{trace.id}").json()["orphans"] == 3
    assert body["missing_parents"] == [
        {"span_id": MISSING, "children": lost},
        {"span_id": own_parent, "children": [own_parent]},
    ]


def test_a_remote_parent_is_missing_unless_the_service_is_an_entry_point(open_fleet):
    fleet = open_fleet(sampling={"entry_points": ["gateway"]})
    traces = [Trace(service=service).llm(parent=MISSING) for service in ("gateway", "worker")]
    for trace in traces:
        trace.spans[0].flags = 0x300
    fleet.send(*traces)
    fleet.finish()
    api = api_client(fleet)
    assert [api.get(path(trace)).json()["spans"][0]["orphan"] for trace in traces] == [False, True]


def test_pages_hold_each_span_once_with_its_attributes_as_sent(fleet):
    attributes = {"n": 2**60, "x": 0.5, "ok": True, "text": "<b>'--", "list": [1, 2], "map": {"a": "b"}}
    api, trace = api_client(fleet), Trace()
    for _ in range(9):
        trace.span("work", attributes)
    fleet.send(trace.root(), trace)
    spans, params = [], {"limit": 5}
    for _ in range(2):
        body = api.get(path(trace), params=params).json()
        spans += body["spans"]
        params["cursor"] = body["next"]
    assert (body["next"], body["total_spans"]) == (None, 10)
    assert [span["span_id"] for span in spans] == sorted(span.span_id.hex() for span in trace.spans)
    assert [span["attributes"] for span in spans if span["name"] == "work"] == [attributes] * 9
    assert not any(span["orphan"] is not False for span in spans)


@pytest.mark.jobs("tracker", "sampler")
def test_a_pin_keeps_a_trace_while_it_is_hot_and_is_refused_afterwards(open_fleet):
    fleet = open_fleet(sampling={"baseline_rate": 0})
    api, traces = api_client(fleet), [Trace().llm().root() for _ in range(40)]
    fleet.send(*traces)
    fleet.advance(120, every=60)
    listed = api.get("/api/v1/runs").json()["items"]
    dropped_ids = {run["trace_id"] for run in listed if run["kept"] is False}
    pinned, dropped, *_ = [trace for trace in traces if trace.id in dropped_ids]
    early = Trace().llm().root()
    assert api.post(path(pinned, "/pin")).json()["received"] is True
    assert api.post(path(early, "/pin")).json()["received"] is False
    assert api.get(path(dropped)).status_code == 200
    fleet.send(early)
    fleet.advance(120, every=60)
    fleet.advance(8 * 3600, every=2 * 3600)
    for trace in (pinned, early):
        assert api.get(f"/api/v1/runs/{trace.id}").json()["keep_reason"] == "pinned"
        assert api.get(path(trace)).json()["total_spans"] == 2
    gone, late = api.get(path(dropped)), api.post(path(dropped, "/pin"))
    assert (gone.status_code, late.status_code) == (404, 409)
    assert "dropped by sampling" in gone.json()["error"]["message"]
    assert "too late" in late.json()["error"]["message"]


def test_an_export_gives_the_same_spans_and_scores_when_read_again(open_fleet, tmp_path):
    source, target = open_fleet(), open_fleet()
    trace = Trace().llm(attributes={"raw": b"\xff", "odd": float("inf")}).tool("search", {"q": 1}).root()
    trace.spans[0].links.add(trace_id=b"\x01" * 16, span_id=b"\x02" * 8)
    source.send(trace)
    api = api_client(source)
    api.post("/api/v1/scores", json={"trace_id": trace.id, "name": "quality", "value": 0.25})
    file = tmp_path / "export.jsonl"
    file.write_bytes(api.get(path(trace, "/export")).content)
    first_line = json.loads(file.read_text().splitlines()[0])
    assert first_line["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["traceId"] == trace.id
    warnings = []
    parts = read_paths([file], target.settings.limits, warn=warnings.append, progress=lambda *_: None)
    now = target.clock.now()
    target.simulation.load(
        [Record(signal=signal, payload=p.payload, items=p.items, received_at=now) for signal, p in parts]
    )
    target.advance(2)
    assert not warnings
    assert api_client(target).get(path(trace)).json()["spans"] == api.get(path(trace)).json()["spans"]
    assert target.run(trace).scores == {"quality": 0.25}


@pytest.mark.jobs("tracker", "incidents")
def test_a_looping_run_says_so_while_open_and_its_incident_exports_it(fleet):
    api, trace = api_client(fleet), Trace()
    for turn in range(10):
        trace.llm(1000 + turn).tool("search", {"q": "returns"}, "nothing found")
    fleet.send(trace)
    fleet.advance(20, every=10)
    run = api.get(f"/api/v1/runs/{trace.id}").json()
    assert (run["state"], run["loop"]["looping"], run["context"]["status"]) == ("open", True, "ok")
    (incident,) = api.get("/api/v1/incidents").json()["items"]
    assert api.get(f"/api/v1/incidents/{incident['id']}/export").text.count(trace.id) == 20
