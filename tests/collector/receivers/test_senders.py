import ssl
from contextlib import suppress

import grpc
import httpx
import pytest
import trustme
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.score import Source
from testkit.traces import Trace
from tests.support.requests import logs_request, rich_request

BODIES = {
    "traces": rich_request().SerializeToString(),
    "logs": logs_request(Trace(), "gen_ai.evaluation.result").SerializeToString(),
}
BODY = BODIES["traces"]


@pytest.fixture
def guarded(open_receivers, monkeypatch):
    """Each token is the name of its scope."""
    scopes = ("ingest", "score", "read", "admin")
    for scope in scopes:
        monkeypatch.setenv(f"TOKEN_{scope}", scope)
    return open_receivers(access={"tokens": [{"scopes": [s], "env": f"TOKEN_{s}"} for s in scopes]})


def test_every_token_is_tried_on_every_signal_in_both_protocols(guarded):
    accepted = {
        ("ingest", "traces"): Source.AGENT,
        ("ingest", "logs"): Source.AGENT,
        ("score", "logs"): Source.GRADER,
        ("admin", "traces"): Source.AGENT,
        ("admin", "logs"): Source.GRADER,
    }
    for token in (None, "wrong", "read", "ingest", "score", "admin"):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        for signal, body in BODIES.items():
            status = guarded.post(body, signal, **headers).status_code
            if (token, signal) in accepted:
                assert status == 200
                guarded.method(signal)(body, metadata=list(headers.items()))
            else:
                code = guarded.refusal(body, signal, metadata=list(headers.items())).code().name
                known = token in ("read", "score")
                assert (status, code) == ((403, "PERMISSION_DENIED") if known else (401, "UNAUTHENTICATED"))
    assert [record.source for record in guarded.spooled()] == [s for s in accepted.values() for _ in range(2)]


def test_a_grader_can_send_only_scores(guarded):
    request = logs_request(Trace(), "gen_ai.user.message", "gen_ai.evaluation.result")
    reply = guarded.post(request.SerializeToString(), "logs", authorization="Bearer score")
    assert ExportLogsServiceResponse.FromString(reply.content).partial_success.rejected_log_records == 1
    del request.resource_logs[0].scope_logs[0].log_records[0]
    assert [record.payload for record in guarded.spooled()] == [request.SerializeToString()]


def test_without_tokens_scores_are_the_agents(receivers):
    receivers.post(BODIES["logs"], "logs")
    assert [record.source for record in receivers.spooled()] == [Source.AGENT]


def test_an_open_port_refuses_foreign_hosts_and_origins(open_receivers):
    receivers = open_receivers(access={"allowed_hosts": ["fleetlens.internal"]})
    for headers in ({"host": "evil.example"}, {"origin": "https://evil.example"}, {"origin": "null"}):
        assert receivers.post(BODY, **headers).status_code == 403
    error = receivers.refusal(BODY, options=[("grpc.default_authority", "evil.example")])
    assert "access.allowed_hosts" in error.details()
    assert receivers.spooled() == []
    assert receivers.post(BODY, host="fleetlens.internal:4318").status_code == 200


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_serves_both_ports_and_can_require_a_client_certificate(open_receivers, tmp_path, mutual):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    tls = {"cert_file": tmp_path / "server.pem", "key_file": tmp_path / "server.pem"}
    receivers = open_receivers(
        access={"tls": {**tls, "client_ca_file": tmp_path / "ca.pem" if mutual else None}}
    )

    def accepted(certificate):
        context, pair = ssl.create_default_context(cafile=tmp_path / "ca.pem"), ()
        if certificate:
            certificate.configure_cert(context)
            pair = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
        before = len(receivers.spooled())
        url = f"https://127.0.0.1:{receivers.collector.http_port}/v1/traces"
        headers = {"content-type": "application/x-protobuf"}
        with suppress(httpx.TransportError):
            httpx.post(url, content=BODY, headers=headers, verify=context, trust_env=False)
        with suppress(grpc.RpcError):
            receivers.method(credentials=grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *pair))(
                BODY
            )
        return len(receivers.spooled()) - before

    assert accepted(authority.issue_cert("agent")) == 2
    assert accepted(None) == accepted(trustme.CA().issue_cert("stranger")) == (0 if mutual else 2)
    assert receivers.refusal(BODY).code() is grpc.StatusCode.UNAVAILABLE


def test_a_bad_certificate_stops_the_start_with_its_path(open_receivers, tmp_path):
    (path := tmp_path / "server.pem").write_text("not a certificate")
    with pytest.raises(FleetlensError, match=r"server\.pem must be a PEM"):
        open_receivers(access={"tls": {"cert_file": path, "key_file": path}})
