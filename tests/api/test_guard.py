import re

from fastapi.routing import iter_route_contexts
from starlette.responses import PlainTextResponse

from fleetlens_api.access import MAX_BODY_BYTES
from testkit.api import api_client

EVERYONE = {None, "wrong", "ingest", "score", "read", "admin"}
SCORES = "/api/v1/scores"


def allowed(method, path):
    """The table in docs/guides/security.md."""
    if path in ("/healthz", "/readyz", "/docs", "/openapi.json", "/sign-in", "/sign-out", "/static/{name}"):
        return EVERYONE
    if (method, path) == ("POST", SCORES):
        return {"ingest", "score", "admin"}
    return {"read", "admin"} if method in ("GET", "HEAD") else {"admin"}


def test_every_route_admits_exactly_its_scopes(open_store, tokens):
    api = api_client(*open_store(access=tokens))
    routes = [(m, route.path) for route in iter_route_contexts(api.app.routes) for m in route.methods]
    assert {("GET", "/api/v1/runs"), ("POST", "/api/v1/erasures"), ("GET", "/metrics")} < set(routes)
    for method, path in routes:
        for token in EVERYONE:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            status = api.request(method, re.sub(r"{.*?}", "a" * 32, path), headers=headers).status_code
            if token in allowed(method, path):
                assert status not in (401, 403) and status < 500, (method, path, token)  # noqa: PT018
            else:
                assert status == (401 if token in (None, "wrong") else 403), (method, path, token)


def test_a_mount_added_later_is_guarded_without_asking(open_store, tokens):
    api = api_client(*open_store(access=tokens))
    api.app.mount("/extra", PlainTextResponse("private"))
    refusal = api.get("/extra/page")
    assert (refusal.status_code, refusal.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert api.get("/extra/page", headers={"Authorization": "bearer read"}).text == "private"


def test_an_open_port_answers_only_to_its_own_names(open_store):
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


def test_a_body_is_bounded_with_or_without_a_stated_length(api):
    for content in (b" " * (MAX_BODY_BYTES + 1), iter([b" " * MAX_BODY_BYTES, b"[]"])):
        response = api.post(SCORES, content=content, headers={"Content-Type": "application/json"})
        assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")
