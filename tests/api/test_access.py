"""Tokens, scopes, allowed hosts, cross-origin writes and the limit on request bodies."""

import re

import pytest
from fastapi.routing import iter_route_contexts
from starlette.responses import PlainTextResponse

from fleetlens_api.access import MAX_BODY_BYTES
from fleetlens_core import watched_files
from testkit.api import api_client
from testkit.server import eventually

EVERYONE = {None, "wrong", "ingest", "score", "read", "respond", "verdict", "admin"}
SCORES = "/api/v1/scores"


def allowed(method, path):
    """Return the tokens that may make the request, as the table in docs/guides/security.md lists them."""
    if path in ("/healthz", "/readyz", "/docs", "/openapi.json", "/sign-in", "/sign-out", "/static/{name}"):
        return EVERYONE
    if (method, path) == ("POST", SCORES):
        return {"ingest", "score", "admin"}
    if method == "POST" and path.endswith("/runs/{trace_id}/score"):
        return {"respond", "score", "admin"}
    if path.endswith(("/verdict", "/verdicts")):
        return {"verdict", "read", "admin"}
    if path == "/api/v1/actions" or (method, path) == ("POST", "/api/v1/erasures"):
        return {"admin"}
    return {"read", "admin"} if method in ("GET", "HEAD") or path == "/mcp" else {"respond", "admin"}


def test_every_route_admits_exactly_its_scopes(open_store, tokens):
    api = api_client(*open_store(access=tokens))
    routes = [(m, route.path) for route in iter_route_contexts(api.app.routes) for m in route.methods]
    assert {("GET", "/api/v1/runs"), ("POST", "/api/v1/erasures"), ("GET", "/metrics")} < set(routes)
    for method, path in routes:
        for token in EVERYONE:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            url = re.sub(r"{.*?}", "a" * 32, path)
            status = api.request(method, url, headers=headers, follow_redirects=False).status_code
            if token in allowed(method, path):
                assert status not in (401, 403) and status < 500, (method, path, token)  # noqa: PT018
            else:
                assert status == (401 if token in (None, "wrong") else 403), (method, path, token)


def test_a_mount_that_is_added_later_also_needs_a_token(open_store, tokens):
    api = api_client(*open_store(access=tokens))
    api.app.mount("/extra", PlainTextResponse("private"))
    refusal = api.get("/extra/page")
    assert (refusal.status_code, refusal.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert api.get("/extra/page", headers={"Authorization": "bearer read"}).text == "private"


def test_a_port_without_tokens_accepts_only_allowed_hosts(open_store):
    api = api_client(*open_store(access={"allowed_hosts": ["lens.test"]}, public_url="https://public.test"))
    for host, status in {
        "127.0.0.1:8420": 200,
        "[::1]:8420": 200,
        "LENS.test": 200,
        "public.test": 200,
        "other.test": 403,
        "localhost.other.test": 403,
    }.items():
        assert api.get("/healthz", headers={"Host": host}).status_code == status, host


def test_a_page_from_another_origin_cannot_write(api):
    for headers, status in [
        ({}, 200),
        ({"Origin": "http://localhost"}, 200),
        ({"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ]:
        assert api.post(SCORES, json=[], headers=headers).status_code == status, headers


def test_a_large_body_is_refused_with_or_without_a_stated_length(api):
    for content in (b" " * (MAX_BODY_BYTES + 1), iter([b" " * MAX_BODY_BYTES, b"[]"])):
        response = api.post(SCORES, content=content, headers={"Content-Type": "application/json"})
        assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")


def test_replacing_a_token_signs_out_the_browsers_that_used_it(open_store, tmp_path, monkeypatch):
    monkeypatch.setattr(watched_files, "CHECK_SECONDS", 0.05)
    (path := tmp_path / "token").write_text("a1" * 16)
    api = api_client(*open_store(access={"tokens": [{"scopes": ["read"], "file": path}]}))
    api.post("/sign-in", data={"token": "a1" * 16, "next": "/metrics"})
    assert api.get("/metrics").status_code == 200
    path.write_text("b2" * 16)
    eventually(lambda: api.get("/metrics", follow_redirects=False).status_code == 401, seconds=15)
    assert api.get("/metrics", headers={"Authorization": f"Bearer {'a1' * 16}"}).status_code == 401
    api.post("/sign-in", data={"token": "b2" * 16, "next": "/metrics"})
    assert api.get("/metrics").status_code == 200


@pytest.mark.parametrize(("allowed_hosts", "foreign"), [([], 200), (["lens.test"], 403)])
def test_a_port_on_the_network_checks_the_host_once_names_are_listed(open_store, allowed_hosts, foreign):
    access = {"allow_anonymous": True, "allowed_hosts": allowed_hosts}
    api = api_client(*open_store(host="0.0.0.0", access=access))

    def statuses(*hosts):
        return {api.get("/metrics", headers={"Host": host}).status_code for host in hosts}

    assert statuses("lens.test:8420", "localhost", "192.0.2.7:8420", "[2001:db8::7]:8420") == {200}
    assert statuses("fleetlens:8420", "fleetlens.tracing.svc", "fleetlens.tracing.svc.cluster.local.") == {
        200
    }
    assert statuses("other.test", "other.test.", "192.0.2.7.other.test", "a.svc.other.test") == {foreign}
