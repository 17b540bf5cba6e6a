import logging
import random

import pytest
import trustme
from prometheus_client import REGISTRY

from fleetlens_analytics.sampling.forwarding.job import Forwarder
from fleetlens_collector.loader import Loader
from fleetlens_core.clock import SECOND
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.verdict import Pin
from fleetlens_core.queries.pins import publish_pins
from fleetlens_core.settings import Settings
from fleetlens_core.settings.load import load_settings
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import new_batch_id
from testkit.backend import Backend, spans_of
from testkit.traces import Trace
from tests.support.otlp import by_span

pytestmark = pytest.mark.jobs("tracker", "sampler")

both_protocols = pytest.mark.parametrize("backend", ["grpc", "http"], indirect=True)


@pytest.fixture
def backend(request):
    with Backend(getattr(request, "param", "http")) as backend:
        yield backend


@pytest.fixture
def fleet(open_fleet):
    return open_fleet(sampling={"baseline_rate": 0})


def destination(backend, **values):
    return {"endpoint": backend.endpoint, "protocol": backend.protocol, **values}


def start(fleet, *destinations):
    """Start a forwarder outside the fleet, so that a test can restart it and count its attempts."""
    forwarder = Forwarder(Settings(forwarding={"destinations": destinations}), fleet.store)
    forwarder.tick()
    return forwarder


def drain(forwarder):
    while forwarder.tick():
        pass


def close(fleet, *traces):
    fleet.send(*traces)
    fleet.advance(40)


def failed(calls=1, **attributes):
    trace = Trace()
    for _ in range(calls):
        trace.llm(attributes=attributes)
    return trace.root(error="it broke")


def ids(spans):
    return sorted(span.span_id for span in spans)


def metric(name, **labels):
    return REGISTRY.get_sample_value(name, labels) or 0


@both_protocols
def test_a_kept_trace_arrives_as_it_was_sent_and_a_dropped_one_does_not(fleet, backend):
    forwarder = start(fleet, destination(backend, headers={"X-Api-Key": "hush"}))
    before = metric("fleetlens_spans_total", stage="forwarded")
    kept = failed(2, nested={"a": [1, 2.0, b"\xff"]})
    close(fleet, kept, Trace().span("not an agent's", parent=""))
    drain(forwarder)
    for span in kept.spans:
        span.trace_state = "ot=th:0"
    assert by_span(*backend.requests) == by_span(kept.request())
    assert backend.headers["x-api-key"] == "hush"
    assert metric("fleetlens_spans_total", stage="forwarded") == before + 3


def test_a_late_span_is_sent_alone_even_after_a_restart(fleet, backend):
    forwarder = start(fleet, destination(backend))
    trace = failed(3)
    close(fleet, trace)
    drain(forwarder)
    close(fleet, trace.tool("late"))
    drain(start(fleet, destination(backend)))
    assert [len(spans_of(request)) for request in backend.requests] == [4, 1]
    assert ids(backend.spans) == ids(trace.spans)


def load_only_steps(fleet, batch_id, request):
    fleet.store.command("ALTER TABLE hot_spans ADD CONSTRAINT broken CHECK inserted_at < 0")
    with pytest.raises(StoreError):
        Loader(fleet.settings, fleet.store).load(batch_id, [fleet.record(request)])
    fleet.store.command("ALTER TABLE hot_spans DROP CONSTRAINT broken")


def test_a_span_whose_collector_died_half_way_follows_its_trace(fleet, backend):
    forwarder = start(fleet, destination(backend))
    trace = failed(2)
    fleet.send(trace.request(trace.spans[:1]))
    stuck = new_batch_id(fleet.clock.now()), trace.request(trace.spans[1:2])
    load_only_steps(fleet, *stuck)
    fleet.advance(2)
    fleet.send(trace.request(trace.spans[2:]))
    fleet.restart()
    fleet.advance(80, every=40)
    drain(forwarder)
    assert (fleet.verdict(trace).spans, len(backend.spans)) == (3, 2)

    Loader(fleet.settings, fleet.store).load(stuck[0], [fleet.record(stuck[1])])
    fleet.advance(40)
    drain(forwarder)
    assert ids(backend.spans) == ids(trace.spans)


def test_a_trace_from_a_batch_that_was_halved_is_forwarded_whole(fleet, backend):
    forwarder = start(fleet, destination(backend))
    trace = failed(3)
    first_half, whole, second_half = sorted(new_batch_id(fleet.clock.now()) for _ in range(3))
    load_only_steps(fleet, whole, trace)
    for batch_id, spans in ((first_half, trace.spans[:2]), (second_half, trace.spans[2:])):
        Loader(fleet.settings, fleet.store).load(batch_id, [fleet.record(trace.request(spans))])
    fleet.advance(2)
    fleet.restart()
    fleet.advance(40)
    drain(forwarder)
    assert ids(backend.spans) == ids(trace.spans)


@pytest.mark.parametrize(
    ("backend", "status"), [("grpc", 401), ("grpc", 429), ("http", 500)], indirect=["backend"]
)
def test_an_outage_loses_nothing_and_logs_no_secret(fleet, backend, status, caplog):
    caplog.set_level(logging.INFO)
    forwarder = start(fleet, destination(backend, headers={"authorization": "Bearer hush"}))
    close(fleet, trace := failed())
    backend.status = lambda request: status
    for _ in range(20):
        drain(forwarder)
        fleet.clock.move_to(fleet.clock.now() + SECOND)
    assert backend.attempts == 5  # after 0, 1, 3, 7 and 15 seconds
    assert metric("fleetlens_lag_seconds", stage="forwarder:default") >= 15
    assert "Cannot forward to default" in caplog.text
    assert "hush" not in caplog.text
    backend.status = lambda request: 200
    fleet.clock.move_to(fleet.clock.now() + 30 * SECOND)
    drain(forwarder)
    assert ids(backend.spans) == ids(trace.spans)


def test_a_destination_that_is_down_does_not_delay_others_and_catches_up_after_the_sweep(fleet, backend):
    with Backend("grpc") as other:
        destinations = destination(backend), destination(other, name="other")
        forwarder = start(fleet, *destinations)
        backend.status = lambda request: 503
        close(fleet, trace := failed())
        drain(forwarder)
        assert ids(other.spans) == ids(trace.spans)
        fleet.advance(8 * 3600, every=4 * 3600)
        drain(forwarder)
        assert fleet.store.scalar("SELECT count() FROM hot_spans") == 0
        backend.status = lambda request: 200
        drain(start(fleet, *destinations))
        assert ids(backend.spans) == ids(other.spans) == ids(trace.spans)


def test_a_new_destination_is_not_sent_the_history(fleet, backend):
    close(fleet, failed())
    fleet.advance(600)
    forwarder = start(fleet, destination(backend))
    close(fleet, recent := failed())
    drain(forwarder)
    assert ids(backend.spans) == ids(recent.spans)


def test_the_servers_delay_is_honoured(fleet, backend):
    forwarder = start(fleet, destination(backend))
    close(fleet, failed())
    backend.status, backend.retry_after = lambda request: 429, 20
    for _ in range(3):
        drain(forwarder)
        fleet.clock.move_to(fleet.clock.now() + 15 * SECOND)
    assert backend.attempts == 2


def test_requests_stay_within_their_limit(fleet, backend):
    forwarder = start(fleet, destination(backend, request_bytes=4000))
    close(fleet, *(traces := [failed(20, text="x" * 500) for _ in range(2)]))
    drain(forwarder)
    assert max(request.ByteSize() for request in backend.requests) <= 4000
    assert ids(backend.spans) == ids(span for trace in traces for span in trace.spans)


@both_protocols
def test_permanently_rejected_spans_are_counted_and_the_others_still_arrive(fleet, backend):
    forwarder = start(fleet, destination(backend))
    before = metric("fleetlens_forwarding_rejected_spans_total", destination="default")
    good, invalid, large = failed(2), failed(poison=True), failed(2).span("large", {"text": "x" * 9000})
    backend.status = lambda request: (
        413 if request.ByteSize() > 5000 else 400 if "poison" in str(request) else 200
    )
    close(fleet, good, invalid, large)
    drain(forwarder)
    assert set(ids(good.spans + large.spans[:-1])) <= set(ids(backend.spans))
    lost = 9 - len(backend.spans)
    assert 2 <= lost <= 3
    assert metric("fleetlens_forwarding_rejected_spans_total", destination="default") == before + lost


def test_spans_are_retried_if_the_server_calls_every_request_invalid(fleet, backend):
    forwarder = start(fleet, destination(backend))
    close(fleet, trace := failed())
    backend.status = lambda request: 400
    drain(forwarder)
    backend.status = lambda request: 200
    drain(start(fleet, destination(backend)))
    assert ids(backend.spans) == ids(trace.spans)


@both_protocols
def test_a_partial_success_is_counted_and_not_sent_again(fleet, backend):
    forwarder = start(fleet, destination(backend))
    before = metric("fleetlens_forwarding_rejected_spans_total", destination="default")
    close(fleet, failed())
    backend.rejects = 1
    drain(forwarder)
    drain(start(fleet, destination(backend)))
    assert backend.attempts == 1
    assert metric("fleetlens_forwarding_rejected_spans_total", destination="default") == before + 1


@pytest.mark.parametrize("by_session", [False, True])
def test_the_threshold_is_recorded_only_where_the_traces_own_randomness_decided(
    open_fleet, backend, by_session
):
    fleet = open_fleet(sampling={"baseline_rate": 0.25, "by_session": by_session})
    forwarder = start(fleet, destination(backend))
    rng = random.Random(1)
    traces = [Trace(rng=rng).llm().root({"gen_ai.conversation.id": f"s{n}"}) for n in range(80)]
    for span in (span for trace in traces for span in trace.spans):
        span.trace_state = "vendor=x,ot=th:0"
    close(fleet, *traces)
    drain(forwarder)
    sampled = {id for (id,) in fleet.store.rows("SELECT trace_id FROM verdicts WHERE reason = 'baseline'")}
    states = {span.trace_state for span in backend.spans if span.trace_id.hex() in sampled}
    assert states == {"vendor=x" if by_session else "ot=th:c,vendor=x"}


def test_a_missing_parent_gets_one_marked_placeholder_and_may_still_arrive(fleet, backend):
    forwarder = start(fleet, destination(backend, placeholders=True))
    trace = Trace().llm().llm().root()
    fleet.send(trace.request(trace.spans[:2]))
    fleet.advance(3600, every=1200)
    drain(forwarder)
    drain(forwarder := start(fleet, destination(backend, placeholders=True)))
    *_, placeholder = backend.spans
    assert ids(backend.spans) == ids(trace.spans)
    assert [(each.key, each.value.bool_value) for each in placeholder.attributes] == [
        ("fleetlens.placeholder", True)
    ]
    assert (placeholder.start_time_unix_nano, placeholder.end_time_unix_nano) == (trace.started, trace.now)
    close(fleet, trace.request(trace.spans[2:]))
    drain(forwarder)
    assert [span.name for span in backend.spans[2:]] == ["(missing span)", "invoke_agent support"]


def test_a_pinned_open_trace_is_sent_without_placeholders(fleet, backend):
    forwarder = start(fleet, destination(backend, placeholders=True))
    fleet.send(trace := Trace().llm())
    publish_pins(fleet.store, [Pin(trace_id=trace.id)])
    fleet.advance(60, every=30)
    drain(forwarder)
    assert ids(backend.spans) == ids(trace.spans)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_tls_checks_the_server_and_shows_the_clients_certificate(fleet, protocol, tmp_path):
    authority = trustme.CA()
    client = authority.issue_cert("fleetlens")
    pems = {
        "ca_file": authority.cert_pem,
        "cert_file": client.cert_chain_pems[0],
        "key_file": client.private_key_pem,
    }
    files = {name: tmp_path / name for name in pems}
    for name, pem in pems.items():
        pem.write_to_path(files[name])
    with Backend(protocol, tls=authority) as backend:
        forwarder = start(fleet, destination(backend, **{**files, "ca_file": None}))
        close(fleet, trace := failed())
        drain(forwarder)
        assert backend.attempts == 0
        drain(start(fleet, destination(backend, **files)))
        assert ids(backend.spans) == ids(trace.spans)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"endpoint": "collector:4317"}, "must be a URL"),
        ({"endpoint": "https://ann:hush@collector"}, "give secrets as headers"),
        ({"endpoint": "http://collector/v1/traces"}, "set protocol: http"),
        ({"endpoint": "https://collector", "ca_file": __file__}, "as PEM"),
        ({"endpoint": "http://collector", "headers": {"key": "hush\nhush"}}, "one line of ASCII"),
        ({"endpoint": "http://collector", "headers_env": {"key": "NOT_SET_ANYWHERE"}}, "NOT_SET_ANYWHERE"),
        ({"endpoint": "http://localhost:4317"}, "own OTLP port"),
    ],
)
def test_a_bad_destination_stops_start_up_and_shows_no_secret(values, cause):
    with pytest.raises(FleetlensError, match=cause) as raised:
        Forwarder(load_settings(flags={"forwarding": {"destinations": [values]}}, environment={}), None)
    assert "hush" not in str(raised.value)
