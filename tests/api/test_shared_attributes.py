"""Traces whose spans share a large resource or scope, which must not be copied for each span."""

import json

import pytest

from fleetlens_core.queries.spans import read_spans
from testkit.api import api_client
from testkit.traces import Trace, key_values

pytestmark = pytest.mark.jobs("tracker")

LARGE = "x y " * 25_000
SPANS = 1000
REMOTE_PARENT = 0x300


@pytest.fixture(params=["resource", pytest.param("scope", marks=pytest.mark.system)])
def shared(request, open_fleet):
    """One copy for each span would exceed the limit on a query's memory."""
    fleet, trace = open_fleet(queries={"memory": 64 * 2**20}), Trace()
    for _ in range(SPANS - 1):
        trace.llm(seconds=0.001).spans[-1].flags = REMOTE_PARENT
    sent = trace.root().request()
    resource = sent.resource_spans[0]
    owner = resource.resource if request.param == "resource" else resource.scope_spans[0].scope
    owner.attributes.extend(key_values({"large": LARGE}))
    fleet.send(sent)
    return fleet, trace


def test_the_api_serves_the_trace_in_pages_of_bounded_size(shared):
    fleet, trace = shared
    client, params, served = api_client(fleet), {}, []
    while params.get("cursor", "") is not None:
        reply = client.get(f"/api/v1/traces/{trace.id}", params=params).raise_for_status()
        assert len(reply.content) < 50 * 2**20
        page = reply.json()
        assert all({**s["resource"], **s["scope"]["attributes"]}["large"] == LARGE for s in page["spans"])
        served += [span["span_id"] for span in page["spans"]]
        params["cursor"] = page["next"]
    assert served == sorted(span.span_id.hex() for span in trace.spans)


def test_the_run_page_and_the_export_have_the_whole_trace(shared):
    fleet, trace = shared
    client = api_client(fleet)
    assert client.get(f"/runs/{trace.id}").status_code == 200
    lines = client.get(f"/api/v1/traces/{trace.id}/export").raise_for_status().text.splitlines()
    assert all(line.count(LARGE) == 1 for line in lines)
    scopes = [json.loads(line)["resourceSpans"][0]["scopeSpans"][0] for line in lines]
    assert sum(len(scope["spans"]) for scope in scopes) == SPANS


def test_each_span_keeps_its_own_schema_urls_and_long_ones_are_cut(fleet):
    trace = Trace().span("short").span("long")
    short, long = (trace.request([span]) for span in trace.spans)
    for request, resource_url, scope_url in ((short, "a", "b"), (long, LARGE, "a")):
        request.resource_spans[0].schema_url = resource_url
        request.resource_spans[0].scope_spans[0].schema_url = scope_url
    fleet.send(short, long)
    urls = {
        s.name: (s.resource_schema_url, s.scope_schema_url)
        for s in read_spans(fleet.store, trace.id, limit=2)
    }
    assert urls == {"short": ("a", "b"), "long": (LARGE[:1024] + "…[cut from 100000 bytes]", "a")}
