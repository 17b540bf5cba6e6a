import os
import ssl
import time

import grpc
import httpx
import pytest
import trustme
from prometheus_client import REGISTRY

from testkit.server import eventually
from tests.support.requests import rich_request

BODY = rich_request().SerializeToString()
OLD, NEW = "a1" * 16, "b2" * 16
CHECK_SECONDS = 0.05


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    monkeypatch.setattr("fleetlens_core.watched_files.CHECK_SECONDS", CHECK_SECONDS)


def write(path, content):
    """Write a file with an old modification time, so that it does not look half written."""
    path.write_bytes(content)
    os.utime(path, (0, 0))


def failed(path):
    return REGISTRY.get_sample_value("fleetlens_credentials_reload_failed", {"file": str(path)})


def status(receivers, token):
    return receivers.post(BODY, authorization=f"Bearer {token}".strip()).status_code


def test_a_replaced_token_works_on_both_ports_and_the_old_one_does_not(open_receivers, tmp_path):
    (path := tmp_path / "token").write_text(OLD)
    (other := tmp_path / "other").write_text("other")
    receivers = open_receivers(access={"tokens": [{"scopes": ["ingest"], "file": f} for f in (other, path)]})
    other.unlink()  # one bad file must not hold up the others
    path.write_text(NEW)
    eventually(lambda: status(receivers, NEW) == 200, seconds=15, every=0.05)
    assert (status(receivers, OLD), status(receivers, "other")) == (401, 200)
    assert receivers.method()(BODY, metadata=[("authorization", f"Bearer {NEW}")]) == b""
    refusal = receivers.refusal(BODY, metadata=[("authorization", f"Bearer {OLD}")])
    assert refusal.code() is grpc.StatusCode.UNAUTHENTICATED


def test_a_bad_token_file_keeps_the_earlier_token_and_admits_nobody_else(open_receivers, tmp_path):
    contents = [b"", NEW[:3].encode(), OLD[:20].encode(), bytes(32), b"\xff" * 32]
    paths = [tmp_path / f"token-{number}" for number in range(len(contents))]
    for number, path in enumerate(paths):
        path.write_text(f"{OLD}{number}")
    receivers = open_receivers(access={"tokens": [{"scopes": ["ingest"], "file": path} for path in paths]})
    for path, content in zip(paths, contents, strict=True):
        write(path, content)
    time.sleep(2 * CHECK_SECONDS)
    assert {status(receivers, token) for token in ("", NEW[:3], OLD[:20])} == {401}
    assert {status(receivers, f"{OLD}{number}") for number in range(len(paths))} == {200}
    assert {failed(path) for path in paths} == {1}


def test_a_renewed_certificate_is_served_once_its_key_is_there_too(open_receivers, tmp_path):
    cert_file, key_file, ca_file = (tmp_path / name for name in ("cert", "key", "ca"))
    old, new = trustme.CA(), trustme.CA()
    first, second = old.issue_cert("127.0.0.1"), new.issue_cert("127.0.0.1")
    write(cert_file, first.cert_chain_pems[0].bytes())
    write(key_file, first.private_key_pem.bytes())
    write(ca_file, old.cert_pem.bytes())
    receivers = open_receivers(
        access={"tls": {"cert_file": cert_file, "key_file": key_file, "client_ca_file": ca_file}}
    )

    def ports_that_accept(trusted, signer):
        client, context = signer.issue_cert("agent"), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusted.configure_trust(context)
        client.configure_cert(context)
        pair = client.private_key_pem.bytes(), client.cert_chain_pems[0].bytes()
        export = receivers.method(credentials=grpc.ssl_channel_credentials(trusted.cert_pem.bytes(), *pair))
        by_grpc = export.future(BODY, timeout=30).code() is grpc.StatusCode.OK
        try:
            httpx.get(f"https://127.0.0.1:{receivers.collector.http_port}", verify=context, trust_env=False)
        except httpx.TransportError:
            return int(by_grpc)
        return by_grpc + 1

    write(cert_file, second.cert_chain_pems[0].bytes())
    time.sleep(2 * CHECK_SECONDS)
    assert ports_that_accept(old, old) == 2
    write(key_file, second.private_key_pem.bytes())
    write(ca_file, new.cert_pem.bytes())
    eventually(lambda: ports_that_accept(new, new) == 2, seconds=15, every=0.05)
    assert ports_that_accept(new, old) == 0
    assert failed(cert_file) == 0
