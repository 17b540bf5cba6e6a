"""Chromium signs in through npm's `oidc-provider`, to two API replicas behind a proxy.

A real provider does not forge tokens. Those are in tests/api/sign_in/test_sign_on.py.
"""

import itertools
import re
import subprocess
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from testkit.clickhouse import front
from testkit.server import Server
from tests.support.exporters import with_node_modules
from tests.system import test_pages

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]
browser = test_pages.browser

SECRET = "a secret with + / : % and & in it"
GROUPS = [
    {"name": "search", "scopes": ["read", "respond"], "where": {"agent": ["search"]}},
    {"name": "billing", "scopes": ["read"], "where": {"agent": ["billing"]}},
]


class Proxy(ThreadingHTTPServer):
    """Sends each request to the next of `replicas`. A sign-on always begins and ends on different ones."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Forward)
        self.url, self.replicas, self.turns = f"http://127.0.0.1:{self.server_port}", [], itertools.count()


class Forward(BaseHTTPRequestHandler):
    def do_GET(self):
        fixed = {"/sign-in/start": 0, "/sign-in/callback": 1}
        replica = self.server.replicas[fixed.get(urlsplit(self.path).path, next(self.server.turns) % 2)]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = [(name, value) for name, value in self.headers.items() if name.lower() != "host"]
        # Sent as a bare request, so that the client adds no cookies of its own.
        reply = replica.api.send(
            httpx.Request(self.command, replica.url + self.path, headers=headers, content=body)
        )
        self.send_response_only(reply.status_code)
        for name, value in reply.headers.multi_items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.content)

    def do_POST(self):
        self.do_GET()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sign_on")
    script = with_node_modules(Path(__file__).with_name("sign_on") / "provider.mjs")
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy())
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        stack.callback(proxy.shutdown)
        command = ["node", script, f"{proxy.url}/sign-in/callback", SECRET]
        provider = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(provider.kill)
        settings = {
            "roles": ["api"],
            "public_url": proxy.url,
            "clickhouse": {"url": stack.enter_context(front(directory / "clickhouse"))},
            "access": {"tokens": [{"scopes": ["read"], "env": "READ_TOKEN"}]},
            "sign_on": {
                "issuer": next(line.split()[1] for line in provider.stdout if line.startswith("issuer ")),
                "client_id": "fleetlens",
                "client_secret": {"env": "CLIENT_SECRET"},
                "request_scopes": ["email", "groups"],
                "groups": GROUPS,
            },
        }
        variables = {"READ_TOKEN": "reader", "CLIENT_SECRET": SECRET}
        proxy.replicas += [
            stack.enter_context(Server(directory / name, settings, env=variables)) for name in "ab"
        ]
        yield proxy
        assert not any("Traceback" in replica.log for replica in proxy.replicas)


@pytest.fixture
def page(browser):
    hosts = set()
    with browser.new_context(viewport=test_pages.PHONE) as context:
        context.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        yield context.new_page()
    assert hosts <= {"127.0.0.1", "localhost"}


def log_in_at_provider(page, user):
    page.get_by_label("User").fill(user)
    page.get_by_role("button", name="Continue").click()


def statuses_with(site, cookies):
    """Return what each replica answers to a copy of a browser's cookies."""
    header = {"Cookie": "; ".join(f"{each['name']}={each['value']}" for each in cookies)}
    urls = [f"{replica.url}/api/v1/runs" for replica in site.replicas]
    return [httpx.get(url, headers=header, timeout=60, trust_env=False).status_code for url in urls]


def assert_signing_out_ends_a_copy(page, site):
    copied = page.context.cookies(site.url)
    assert statuses_with(site, copied) == [200, 200]
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    assert statuses_with(site, copied) == [401, 401]


def test_a_link_leads_through_the_provider_to_its_page_and_signing_out_ends_a_copied_cookie(page, site):
    page.goto(f"{site.url}/runs?kind=loop")
    page.get_by_role("link", name="single sign-on").click()
    log_in_at_provider(page, "ada")
    expect(page).to_have_url(f"{site.url}/runs?kind=loop")
    expect(page.locator("#limits")).to_contain_text("agent search")
    test_pages.expect_nothing_cut_off(page)

    page.get_by_role("link", name="ada@example.com").click()
    page.get_by_role("button", name="Switch to billing").click()
    expect(page.locator("#limits")).to_contain_text("agent billing")
    assert_signing_out_ends_a_copy(page, site)


def test_a_token_still_signs_in_and_out(page, site):
    page.goto(f"{site.url}/runs")
    page.get_by_label("Token").fill("reader")
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{site.url}/runs")
    assert_signing_out_ends_a_copy(page, site)


@pytest.mark.parametrize(
    ("altered", "user", "reason"),
    [
        ("state", "ada", "its state is not known"),
        ("nonce", "ada", "Invalid claim: 'nonce'"),
        ("code_challenge", "ada", "invalid_grant"),
        ("nothing", "eve", "none of your groups has access"),
    ],
)
def test_an_altered_sign_on_or_a_person_without_access_is_refused(page, site, altered, user, reason):
    url = page.request.get(f"{site.url}/sign-in/start", max_redirects=0).headers["location"]
    page.goto(re.sub(rf"\b{altered}=[^&]+", f"{altered}={'x' * 43}", url))
    log_in_at_provider(page, user)
    expect(page.get_by_role("alert")).to_contain_text(reason)
    assert statuses_with(site, page.context.cookies(site.url)) == [401, 401]
