import base64
import json
import time
from urllib.parse import parse_qsl, urlsplit

import pytest
from joserfc import jwt
from joserfc.jwk import OctKey

from fleetlens_api import cookies
from fleetlens_api.sign_in.failures import FAILURES_PER_MINUTE
from fleetlens_api.sign_in.sessions import Session
from fleetlens_core import watched_files
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings
from fleetlens_core.settings.load import load_settings
from testkit.api import api_client
from testkit.traces import Trace
from tests.support.fleet import Fleet
from tests.support.openid import CLIENT_ID, CLIENT_SECRET, MockProvider, begin, browser_for, new_key, sign_on
from tests.support.pages import Page, visit

CALLBACK = "/sign-in/callback"
GROUPS = [
    {"name": "search", "scopes": ["read", "respond"], "where": {"agent": ["search"]}},
    {"name": "billing", "scopes": ["read"], "where": {"agent": ["billing"]}},
    {"name": "platform", "scopes": ["admin"]},
]


@pytest.fixture
def provider():
    with MockProvider() as provider:
        provider.claims["groups"] = ["platform"]
        yield provider


@pytest.fixture
def values(provider, tokens):
    sign_on = {"issuer": provider.url, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
    return {"access": tokens, "public_url": "https://lens.test/", "sign_on": {**sign_on, "groups": GROUPS}}


@pytest.fixture
def replica(store, values):
    """`replica(of=browser, **sign_on)` gives a browser at a new replica, with a copy of another's cookies."""

    def start(of=None, **changes):
        settings = Settings.model_validate({**values, "sign_on": values["sign_on"] | changes})
        browser = browser_for(settings, store)
        browser.cookies.update(of.cookies if of else {})
        return browser

    return start


def is_signed_in(browser):
    return {200: True, 401: False}[browser.get("/api/v1/silences").status_code]


def wait(store, duration):
    store.clock.move_to(store.clock.now() + duration)


def assert_refused(browser, response, status, reason):
    assert (response.status_code, is_signed_in(browser)) == (status, False)
    assert reason in Page(response).text


def test_a_sign_on_begins_on_one_replica_and_ends_on_another(replica, provider):
    first = replica()
    form = visit(first, first.get("/runs?kind=loop").headers["location"])
    start = first.get(next(each for each in form.links if "/start" in each), headers={"Host": "lens.test"})
    asked = dict(parse_qsl(urlsplit(start.headers["location"]).query))
    assert (asked["redirect_uri"], asked["code_challenge_method"]) == (f"https://lens.test{CALLBACK}", "S256")

    second = replica(of=first)
    response = second.get(CALLBACK, params=provider.approve(start.headers["location"]))
    assert response.headers["location"] == "/runs?kind=loop"
    for cookie in (start.headers["set-cookie"], response.headers.get_list("set-cookie")[0]):
        assert {"HttpOnly", "SameSite=lax", "Secure"} < set(cookie.split("; "))
    assert "ada@example.com" in visit(replica(of=second), "/runs").text


def test_two_tabs_can_sign_on_at_once(replica, provider):
    browser = replica()
    answers = {path: begin(browser, provider, path) for path in ("/runs", "/incidents")}
    for path, answer in answers.items():
        assert browser.get(CALLBACK, params=answer).headers["location"] == path


def test_signing_on_never_leads_to_another_site(replica, provider):
    browser = replica()
    for address in ("https://other.test", "//other.test", "/\\other.test", "/" + "a" * 5000):
        assert sign_on(browser, provider, address).headers["location"] == "/"


@pytest.mark.parametrize(
    ("claims", "reason"),
    [
        ({"nonce": "another"}, "Invalid claim: 'nonce'"),
        ({"nonce": None}, "Missing claim: 'nonce'"),
        ({"aud": "another"}, "Invalid claim: 'aud'"),
        ({"iss": "https://other.test"}, "Invalid claim: 'iss'"),
        ({"exp": int(time.time()) - 90}, "expired"),
    ],
)
def test_an_id_token_with_a_wrong_claim_is_refused(replica, provider, claims, reason):
    browser = replica()
    assert_refused(browser, sign_on(browser, provider, **claims), 401, reason)


def test_an_id_token_that_the_providers_key_did_not_sign_is_refused(replica, provider):
    def unsigned(claims):
        parts = (base64.urlsafe_b64encode(json.dumps(each).encode()) for each in ({"alg": "none"}, claims))
        return b".".join([*parts, b""]).decode().replace("=", "")

    def with_the_public_key(claims):
        public = OctKey.import_key(json.dumps(provider.key.as_dict(private=False)))
        return jwt.encode({"alg": "HS256", "kid": "first"}, claims, public)

    browser = replica()
    provider.signing_key = new_key()
    assert_refused(browser, sign_on(browser, provider), 401, "bad_signature")
    for provider.sign, reason in ((unsigned, "unsupported_algorithm"), (with_the_public_key, "invalid_key")):
        assert_refused(browser, sign_on(browser, provider), 401, reason)


def test_a_state_works_only_in_its_own_browser_and_in_time(replica, provider, store):
    browser, other = replica(), replica()
    answer, answer_for_other = begin(browser, provider), begin(other, provider)
    for query in ({**answer, "state": "wrong"}, {"code": answer["code"]}, answer_for_other):
        assert_refused(browser, browser.get(CALLBACK, params=query), 401, "state is not known")
    wait(store, 15 * MINUTE)
    assert_refused(browser, browser.get(CALLBACK, params=answer), 401, "has expired")
    assert "/token" not in provider.paths


def test_a_code_works_once_and_only_for_the_attempt_that_asked_for_it(replica, provider):
    browser, other = replica(), replica()
    stolen = {**begin(other, provider), "code": begin(browser, provider)["code"]}
    assert_refused(other, other.get(CALLBACK, params=stolen), 401, "invalid_grant")
    answer = begin(browser, provider)
    copy = replica(of=browser)
    assert browser.get(CALLBACK, params=answer).status_code == 303
    assert_refused(copy, copy.get(CALLBACK, params=answer), 401, "invalid_grant")


def test_another_issuer_and_the_providers_own_refusal_are_named(replica, provider):
    browser = replica()
    mixed_up = {**begin(browser, provider), "iss": "https://other.test"}
    assert_refused(browser, browser.get(CALLBACK, params=mixed_up), 401, "another issuer")
    denied = {"state": begin(browser, provider)["state"], "error": "denied", "error_description": "<b>No"}
    assert_refused(browser, browser.get(CALLBACK, params=denied), 401, "denied: <b>No")
    provider.metadata["issuer"] = "https://other.test"
    assert_refused(browser, replica().get("/sign-in/start"), 503, "mismatching_issuer")


def test_a_new_key_works_at_once_and_a_withdrawn_key_does_not(replica, provider):
    browser, old = replica(), provider.key
    for kid in ("first", "second", "second"):
        assert sign_on(browser, provider).status_code == 303
        provider.key = new_key(kid)
    provider.signing_key = old
    assert sign_on(browser, provider).status_code == 401


def test_groups_and_the_name_may_come_only_from_userinfo_about_the_same_person(replica, provider):
    browser = replica(groups_claim="roles", name_claim="name")
    provider.userinfo = {"roles": "billing", "name": "Ada King", "sub": "someone else"}
    assert_refused(browser, sign_on(browser, provider), 401, "sub does not match")
    del provider.userinfo["sub"]
    sign_on(browser, provider)
    assert "Ada King" in (text := visit(browser, "/account").text)
    assert "billing (in use): read, for agent billing" in text


@pytest.mark.parametrize(
    ("groups", "reason"), [(["sales"], "Your groups: sales."), (None, 'no "groups" claim')]
)
def test_a_person_in_no_listed_group_is_told_why(replica, provider, groups, reason):
    browser = replica()
    assert_refused(browser, sign_on(browser, provider, groups=groups), 403, reason)


def test_only_listed_groups_must_fit_in_the_cookie(replica, provider):
    names = [f"{number:036}" for number in range(200)]
    assert sign_on(replica(), provider, groups=[*names, "search"]).status_code == 303
    browser = replica(groups=[{"name": name, "scopes": ["read"]} for name in names])
    assert_refused(browser, sign_on(browser, provider), 403, "more than fit in a cookie")


def test_a_person_is_limited_like_a_token_and_acts_under_their_own_name(open_store, values, provider):
    fleet = Fleet(*open_store(**values), jobs=["tracker"])
    search, billing = (Trace(agent=agent).llm().root() for agent in ("search", "billing"))
    fleet.send(search, billing)
    browser = browser_for(fleet.settings, fleet.store)

    def seen():
        return [each["agent"] for each in browser.get("/api/v1/runs").json()["items"]]

    sign_on(browser, provider, groups=["billing", "search"])
    assert (seen(), browser.post(f"/runs/{search.id}/pin").status_code) == (["search"], 303)
    [action] = api_client(fleet, token="admin").get("/api/v1/actions").json()["items"]
    assert action["author"] == "ada@example.com"

    assert browser.post("/account", data={"group": "platform"}).status_code == 403
    hidden = f"/runs/{billing.id}"
    form = visit(browser, next(each for each in visit(browser, hidden, 404).links if "?next" in each))
    [wanted] = [field["value"] for _, field in form.tags if field.get("name") == "next"]
    assert browser.post("/account", data={"group": "billing", "next": wanted}).headers["location"] == hidden
    assert (seen(), browser.post(f"/runs/{billing.id}/pin").status_code) == (["billing"], 403)


def test_changed_settings_apply_to_a_session_that_has_begun(replica, provider):
    sign_on(browser := replica(), provider)
    assert browser.get("/api/v1/actions").status_code == 200
    demoted = replica(of=browser, groups=[{"name": "platform", "scopes": ["read"]}])
    assert demoted.get("/api/v1/actions").status_code == 403
    assert not is_signed_in(replica(of=browser, groups=GROUPS[:2]))
    assert not is_signed_in(replica(of=browser, session_secret="another-key-for-the-cookies"))


def test_a_session_ends_after_its_lifetime_even_if_the_group_was_switched(replica, provider, store):
    sign_on(browser := replica(), provider, groups=["search", "billing"])
    wait(store, 11 * HOUR)
    browser.post("/account", data={"group": "billing"})
    assert (is_signed_in(browser), is_signed_in(replica(of=browser, session_lifetime="1h"))) == (True, False)
    wait(store, HOUR)
    assert not is_signed_in(browser)


def test_signing_out_ends_every_copy_of_that_session_and_no_other(replica, provider):
    browser, other = replica(), replica()
    for each in (browser, other):
        sign_on(each, provider, groups=["search", "billing"])
    copy = replica(of=browser)
    assert is_signed_in(copy)
    browser.post("/account", data={"group": "billing"})
    browser.post("/sign-out")
    assert [is_signed_in(each) for each in (browser, copy, other)] == [False, False, True]


def test_a_token_cannot_sign_a_persons_cookie(replica, store):
    forged = cookies.sign(Session("id", store.clock.now(), "ada@example.com", ("platform",)), "read")
    browser = replica()
    browser.cookies.set(cookies.COOKIE_NAME, forged)
    assert browser.get("/api/v1/actions").status_code == 403
    assert "ada@example.com" not in visit(browser, "/runs").text


def test_while_the_provider_is_down_tokens_and_sessions_work_and_it_is_not_flooded(replica, provider, store):
    sign_on(earlier := replica(), provider)
    provider.down, provider.paths = True, []
    browser = replica()
    assert is_signed_in(replica(of=earlier))
    for _ in range(3):
        assert_refused(browser, browser.get("/sign-in/start"), 503, "The provider answered 503")
    assert len(provider.paths) == 1
    assert browser.post("/sign-in", data={"token": "read"}).status_code == 303
    provider.down = False
    wait(store, MINUTE)
    assert sign_on(browser, provider).status_code == 303


def test_a_provider_with_broken_metadata_or_a_closed_port_gives_a_page(replica, provider):
    provider.metadata["authorization_endpoint"] = None
    assert_refused(browser := replica(), browser.get("/sign-in/start"), 503, "cannot be understood")
    provider.__exit__()
    assert_refused(browser := replica(), browser.get("/sign-in/start"), 503, "cannot be reached")


def test_a_renewed_client_secret_is_sent_in_the_way_that_the_provider_accepts(
    replica, provider, tmp_path, monkeypatch
):
    monkeypatch.setattr(watched_files, "CHECK_SECONDS", 0)
    provider.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    (path := tmp_path / "secret").write_text("old")
    browser = replica(client_secret={"file": path}, session_secret="a-key-for-the-cookies")
    assert_refused(browser, sign_on(browser, provider), 401, "invalid_client")
    path.write_text(CLIENT_SECRET)
    assert sign_on(browser, provider).status_code == 303


def test_failed_callbacks_are_limited_but_do_not_lock_out_a_known_browser(replica, provider, store):
    sign_on(browser := replica(), provider)
    on_call = list(browser.cookies.jar)
    browser.cookies.clear()
    wrong_states = [browser.get(CALLBACK).status_code for _ in range(FAILURES_PER_MINUTE + 1)]
    provider.paths.clear()
    wrong_codes = [
        browser.get(CALLBACK, params={**begin(browser, provider), "code": "wrong"}).status_code
        for _ in range(FAILURES_PER_MINUTE + 1)
    ]
    assert wrong_states == wrong_codes == [401] * FAILURES_PER_MINUTE + [429]
    assert len(provider.paths) == FAILURES_PER_MINUTE
    for cookie in on_call:
        browser.cookies.jar.set_cookie(cookie)
    assert sign_on(browser, provider).status_code == 303


@pytest.mark.parametrize(
    ("change", "sign_on_change", "message"),
    [
        ({"access": {}}, {}, "sign_on needs access.tokens"),
        ({"access": {"allow_anonymous": True}}, {}, "sign_on needs access.tokens"),
        ({"public_url": None}, {}, "needs a public_url"),
        ({"public_url": "https://lens.test/lens"}, {}, "without a path"),
        ({}, {"issuer": "http://login.test"}, "must be an https:// URL"),
        ({}, {"issuer": "https://login.test/.well-known/openid-configuration"}, "give only the issuer"),
        ({}, {"groups": [{"name": "a", "scopes": ["respond"]}]}, "must include read"),
        ({}, {"groups": GROUPS * 2}, "listed twice"),
        ({}, {"session_lifetime": "8d"}, "session_lifetime"),
    ],
)
def test_settings_that_are_unsafe_or_cannot_work_are_refused(values, change, sign_on_change, message):
    with pytest.raises(FleetlensError, match=message):
        load_settings(None, {**values, **change, "sign_on": values["sign_on"] | sign_on_change}, {})


def test_only_the_api_role_needs_usable_secrets(replica, values, store):
    with pytest.raises(FleetlensError, match="too short"):
        replica(client_secret="short")
    values["sign_on"]["client_secret"] = {"env": "NOT_SET"}
    with pytest.raises(FleetlensError, match=r"sign_on\.client_secret: NOT_SET is missing"):
        replica()
    collector = api_client(Settings.model_validate({**values, "roles": ["collector"]}), store)
    assert collector.get("/healthz").status_code == 200
