import asyncio
import re

from testkit.api import api_client
from tests.support.rows import put_runs, run_row

JSON = {"Content-Type": "application/json"}


def test_every_error_has_one_format(api):
    api.store.command("DROP TABLE findings")
    for response, status, code in [
        (api.get("/nowhere"), 404, "not_found"),
        (api.put("/api/v1/runs"), 405, "method_not_allowed"),
        (api.get("/api/v1/runs/xyz"), 422, "invalid"),
        (api.post("/api/v1/scores", content=b"{", headers=JSON), 422, "invalid"),
        (api.post("/api/v1/scores", content=b'{"\\ud800": NaN}', headers=JSON), 422, "invalid"),
        (api.post("/api/v1/scores", content=b"[" * 100_000, headers=JSON), 400, "bad_request"),
        (api.get("/api/v1/findings"), 503, "unavailable"),
    ]:
        assert (response.status_code, response.json()["error"]["code"]) == (status, code)
        assert response.json()["error"].keys() == {"code", "message"}
        assert "SELECT" not in response.text


def test_a_query_over_its_limit_says_what_to_do(open_store):
    settings, store = open_store(queries={"memory": "1kB"})
    put_runs(store, *(run_row(n, name="x" * 10_000) for n in range(1000)))
    response = api_client(settings, store).get("/api/v1/runs", params={"limit": 1000})
    assert (response.status_code, response.json()["error"]["code"]) == (422, "over_limit")
    assert "queries.memory" in response.text


def test_a_request_that_waits_too_long_is_told_to_retry_and_probes_still_answer(open_store):
    api = api_client(*open_store(queries={"timeout": "1s"}))
    api.app.state.request_limit = asyncio.Semaphore(1)
    assert [api.get(f"/api/v1/findings/{each}").status_code for each in "ab"] == [404, 404]
    api.app.state.request_limit = asyncio.Semaphore(0)
    refusal = api.get("/api/v1/runs")
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "2")
    assert api.get("/readyz").status_code == 200


def test_without_the_api_role_there_are_only_the_health_routes(open_store):
    api = api_client(*open_store(roles=["collector"]), ready=lambda: "The spool is full.")
    paths = ("/healthz", "/readyz", "/metrics", "/docs", "/api/v1/runs")
    assert [api.get(path).status_code for path in paths] == [200, 503, 200, 404, 404]
    assert api.get("/readyz").json()["error"]["message"] == "The spool is full."
    assert "# TYPE" in api.get("/metrics").text


def test_the_reference_shows_every_route_and_loads_nothing(api):
    page = api.get("/docs")
    assert all(path in page.text for path in api.get("/openapi.json").json()["paths"])
    assert not re.search(r"<script|<link|src=", page.text)
    assert set(re.findall(r'href="#(.*?)"', page.text)) <= set(re.findall(r'id="(.*?)"', page.text))
    assert page.headers["Content-Security-Policy"].startswith("default-src 'none'")
