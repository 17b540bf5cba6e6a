"""Tokens with `where` or `bytes_per_second`."""

import json

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from fleetlens_collector.otlp.parse import Parsed
from fleetlens_collector.receivers.allowance import Allowance
from fleetlens_collector.receivers.claims import Claims
from fleetlens_collector.receivers.replies import RefusalError
from fleetlens_collector.record import Signal
from fleetlens_core.clock import SECOND, SimulatedClock
from fleetlens_core.conventions.events import DETAILS_EVENT
from fleetlens_core.settings import Settings
from testkit.traces import START, Trace, key_values
from tests.support.requests import logs_request, spans_in

CLAIMS = Claims(Settings(dimensions={"tenant": "customer"}))
LIMITS = {"tenant": {"acme", "7"}, "agent": {"support"}, "service": {"shop"}}


def kept(request):
    parsed = Parsed(request.SerializeToString(), len(spans_in(request)))
    return [span.name for span in spans_in(CLAIMS.keep_own(Signal.TRACES, parsed, LIMITS).payload)]


@pytest.fixture
def guarded(open_receivers, monkeypatch):
    tokens = {"acme": {"where": {"tenant": ["acme"]}}, "slow": {"bytes_per_second": 1}, "free": {}}
    for name in tokens:
        monkeypatch.setenv(f"TOKEN_{name}", name)
    listed = [{"name": n, "scopes": ["ingest"], "env": f"TOKEN_{n}", **more} for n, more in tokens.items()]
    return open_receivers(access={"tokens": listed})


@pytest.mark.parametrize(
    ("attributes", "accepted"),
    [
        ({}, True),
        ({"tenant.id": "acme", "gen_ai.agent.name": "support"}, True),
        ({"tenant.id": 7}, True),
        ({"deployment.environment.name": "any"}, True),
        ({"tenant.id": "globex"}, False),
        ({"tenant.id": 8}, False),
        ({"customer": "globex", "tenant.id": "acme"}, False),
        ({"metadata": json.dumps({"tenant": "globex"})}, False),
        ({"gen_ai.agent.name": "billing"}, False),
        ({"service.name": "bank"}, False),
        ({"fleetlens.sender.agent": "billing"}, False),
    ],
)
def test_a_span_is_refused_if_it_names_a_value_that_is_not_allowed(attributes, accepted):
    trace = Trace().span("before").span("tried", attributes).span("after")
    assert kept(trace.request()) == ["before", *["tried"] * accepted, "after"]


def test_a_resource_or_an_event_can_also_name_another_team():
    request = Trace(resource={"tenant.id": "globex"}).span("in resource", {"tenant.id": "acme"}).request()
    trace = Trace().span("plain").span("in event")
    trace.spans[1].events.add(name=DETAILS_EVENT, attributes=key_values({"tenant.id": "globex"}))
    request.MergeFrom(trace.request())
    assert kept(request) == ["plain"]


def test_only_a_tokens_single_value_is_added_to_a_resource_that_names_none():
    request = Trace(resource={"deployment.environment": ""}).span("plain").request()
    limits = {**LIMITS, "environment": {"production"}}
    payload = CLAIMS.keep_own(Signal.TRACES, Parsed(request.SerializeToString(), 1), limits).payload
    attributes = type(request).FromString(payload).resource_spans[0].resource.attributes
    assert [(each.key, each.value.string_value) for each in attributes] == [
        ("service.name", "shop"),
        ("fleetlens.sender.agent", "support"),
        ("deployment.environment.name", "production"),
    ]
    assert kept(Trace(resource={"fleetlens.sender.agent": "billing"}).span("forged").request()) == []


def test_the_sender_is_told_how_many_spans_were_refused_and_why(guarded):
    body = Trace().span("own").span("theirs", {"tenant.id": "globex"}).request().SerializeToString()
    over_grpc = guarded.method()(body, metadata=[("authorization", "Bearer acme")])
    for reply in (guarded.post(body, authorization="Bearer acme").content, over_grpc):
        partial = ExportTraceServiceResponse.FromString(reply).partial_success
        assert partial.rejected_spans == 1
        assert "does not allow: 1. The first has the tenant 'globex'." in partial.error_message
    guarded.post(body, authorization="Bearer free")
    spooled = [(each.items, [span.name for span in spans_in(each.payload)]) for each in guarded.spooled()]
    assert spooled == [(1, ["own"]), (1, ["own"]), (2, ["own", "theirs"])]


def test_a_score_that_names_another_team_is_refused(guarded):
    request = logs_request(Trace(), *["gen_ai.evaluation.result"] * 2)
    records = request.resource_logs[0].scope_logs[0].log_records
    records[0].attributes.extend(key_values({"tenant.id": "globex"}))
    reply = guarded.post(request.SerializeToString(), "logs", authorization="Bearer acme")
    assert ExportLogsServiceResponse.FromString(reply.content).partial_success.rejected_log_records == 1
    del records[0]
    request.resource_logs[0].resource.attributes.extend(key_values({"tenant.id": "acme"}))
    assert [each.payload for each in guarded.spooled()] == [request.SerializeToString()]


def test_a_token_over_its_rate_is_asked_to_retry_and_others_are_not(guarded):
    body = Trace().llm().root().request().SerializeToString()
    replies = [guarded.post(body, authorization=f"Bearer {name}") for name in ("slow", "slow", "free")]
    assert [each.status_code for each in replies] == [200, 503, 200]
    assert replies[1].headers["retry-after"]
    refusal = guarded.refusal(body, metadata=[("authorization", "Bearer slow")])
    assert (refusal.code().name, "bytes_per_second" in refusal.details()) == ("UNAVAILABLE", True)
    assert len(guarded.spooled()) == 2


def test_an_allowance_is_earned_back_and_a_failed_write_costs_nothing():
    clock = SimulatedClock(START)
    allowance = Allowance("team", 100, clock)
    with pytest.raises(OSError, match="full"), allowance.spending(5000):
        raise OSError("full")
    with allowance.spending(1500):  # 500 more than the bucket holds
        pass
    clock.move_to(START + 4 * SECOND)
    with pytest.raises(RefusalError):
        allowance.check()
    clock.move_to(START + 6 * SECOND)
    allowance.check()
