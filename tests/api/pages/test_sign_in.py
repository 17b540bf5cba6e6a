import pytest

from fleetlens_api.cookies import COOKIE_LIFETIME, COOKIE_NAME
from fleetlens_api.sign_in.failures import FAILURES_PER_MINUTE
from fleetlens_core.clock import MINUTE
from testkit.api import api_client
from tests.support.pages import AS_BROWSER, visit

PIN = f"/runs/{'a' * 32}/pin"


@pytest.fixture
def browser(open_store, tokens):
    settings, store = open_store(access=tokens)
    client = api_client(settings, store)
    client.follow_redirects, client.settings, client.store = False, settings, store
    return client


def sign_in(client, token, headers=None, **fields):
    return client.post("/sign-in", data={"token": token, **fields}, headers=headers)


def test_a_link_leads_through_signing_in_to_its_page(browser):
    form = visit(browser, browser.get("/runs?kind=loop", headers=AS_BROWSER).headers["location"])
    [wanted] = [field["value"] for _, field in form.tags if field.get("name") == "next"]
    response = sign_in(browser, "read", next=wanted)
    assert response.headers["location"] == "/runs?kind=loop"
    assert {"HttpOnly", "SameSite=lax"} < set(response.headers["set-cookie"].split("; "))
    assert "read" not in browser.cookies[COOKIE_NAME]
    assert "No run matches" in visit(browser, wanted).text

    browser.post("/sign-out")
    assert browser.get("/runs").status_code == 401


def test_a_cookie_has_the_scopes_of_its_token_and_is_refused_from_another_origin(browser):
    for token in ("wrong", "ingest", "score"):
        assert (sign_in(browser, token).status_code, dict(browser.cookies)) == (401, {})
    sign_in(browser, "read")
    assert browser.post(PIN).status_code == 403
    sign_in(browser, "admin")
    assert browser.post(PIN).status_code == 303
    assert browser.post(PIN, headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
    assert sign_in(browser, "admin", {"Origin": "http://other.test"}).status_code == 403


def test_a_cookie_works_on_any_replica_until_it_expires_or_its_token_is_replaced(browser, tmp_path):
    cookie = sign_in(browser, "read").cookies[COOKIE_NAME]

    def status(value):
        replica = api_client(browser.settings, browser.store)
        return replica.get("/coverage", headers={"Cookie": f"{COOKIE_NAME}={value}"}).status_code

    assert (status(cookie), status(f"9{cookie}"), status("read")) == (200, 401, 401)
    (tmp_path / "read").write_text("rotated")
    assert status(cookie) == 401
    browser.store.clock.move_to(browser.store.clock.now() + COOKIE_LIFETIME)
    assert browser.get("/coverage").status_code == 401


def test_signing_in_never_leads_to_another_site(browser):
    for address in ("https://other.test", "//other.test", "/\\other.test", "/\t/other.test"):
        assert sign_in(browser, "read", next=address).headers["location"] == "/"


def test_the_cookie_is_secure_where_the_browser_came_by_https(browser):
    behind_proxy = {"Origin": "https://lens.test", "Sec-Fetch-Site": "same-origin"}
    assert "Secure" in sign_in(browser, "read", behind_proxy).headers["set-cookie"]


def test_signing_out_ends_that_session_on_every_replica_and_no_other(browser):
    replica = api_client(browser.settings, browser.store)
    other, copied = (sign_in(browser, "read").cookies[COOKIE_NAME] for _ in range(2))

    def status(cookie):
        return replica.get("/api/v1/silences", headers={"Cookie": f"{COOKIE_NAME}={cookie}"}).status_code

    assert status(copied) == 200
    browser.post("/sign-out")
    assert (status(copied), status(f"{copied}="), status(other)) == (401, 401, 200)


def test_a_session_that_cannot_be_checked_gets_nothing_but_outlasts_the_fault(browser):
    browser.store.command("RENAME TABLE sign_outs TO away")
    cookie = {"Cookie": f"{COOKIE_NAME}={sign_in(browser, 'read').cookies[COOKIE_NAME]}"}
    assert "need not sign in again" in visit(browser, "/runs", status=503).text
    assert browser.get("/static/pages.css").status_code == 200
    assert browser.get("/metrics", headers={"Authorization": "Bearer read"}).status_code == 200

    response = browser.post("/sign-out")
    assert (response.status_code, dict(browser.cookies)) == (503, {})
    assert "did not record it" in response.text
    browser.store.command("RENAME TABLE away TO sign_outs")
    assert browser.get("/api/v1/silences", headers=cookie).status_code == 200


def test_guessing_is_limited_but_cannot_lock_out_a_token_that_is_too_long_to_guess(browser, tmp_path):
    (tmp_path / "admin").write_text(long := "0123456789abcdef" * 2)
    client = api_client(browser.settings, browser.store)
    client.follow_redirects = False
    assert {sign_in(client, "wrong" * 8).status_code for _ in range(FAILURES_PER_MINUTE)} == {401}
    for token in ("wrong" * 8, "read"):
        response = sign_in(client, token)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "60")
    assert sign_in(client, long).status_code == 303
    browser.store.clock.move_to(browser.store.clock.now() + MINUTE)
    assert sign_in(client, "read").status_code == 303
