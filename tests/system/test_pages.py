"""The pages in a real Chromium, served by the real commands."""

import shutil
import subprocess
import time
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from fleetlens_core.clock import SECOND
from testkit.server import Server, eventually
from testkit.traces import Trace
from tests.support.incidents import looping
from tests.support.receiver import Receiver

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
PATIENCE_MS = 60_000  # only stops a hang


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        subprocess.run(["apt-get", "update"], check=True)
        subprocess.run(["apt-get", "install", "-y", "--no-install-recommends", "chromium"], check=True)
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def page(browser):
    """Fails the test on a console error, which a breach of the policy is, or a request to another host."""
    faults, hosts = [], set()
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        yield page
    assert (faults, hosts) == ([], {"127.0.0.1"})


def test_from_the_demos_incident_to_the_step_and_back_to_acknowledge_it(page, tmp_path):
    with Server(tmp_path, command="demo") as server:

        def incident(kind, **wanted):
            found = server.api.get("/api/v1/incidents", params={"kind": kind}).json()["items"]
            return next((each for each in found if wanted.items() <= each.items() and each["examples"]), None)

        loop = eventually(lambda: incident("loop", subject="check_stock"), seconds=600, every=3)
        page.goto(server.url)
        page.get_by_role("link", name=loop["title"]).click()
        page.get_by_role("link", name="Open an example").click()
        opened, panel = page.locator(".row[aria-current]"), page.locator("#panel")
        expect(opened).to_contain_text("round 1")
        expect(panel.get_by_text("No warehouse lists item").first).to_be_in_viewport()

        page.keyboard.press("j")
        expect(panel.locator("h2")).to_contain_text("chat")
        expect(panel).to_contain_text("Calls check_stock")
        assert page.url.endswith(f"span={opened.get_attribute('data-span')}")

        page.get_by_role("link", name=loop["title"]).click()
        page.get_by_label("Your name").fill("Kim")
        page.get_by_label("Your name").press("Enter")  # must not press a button
        page.get_by_role("button", name="Acknowledge").click()
        expect(page.locator("#status")).to_contain_text("Acknowledged")
        actions = server.api.get(f"/api/v1/incidents/{loop['id']}").json()["actions"]
        assert [(each["kind"], each["author"]) for each in actions] == [("acknowledge", "Kim")]

        regression = eventually(
            lambda: incident("cohort_regression", agent="support", severity="critical"), seconds=600, every=3
        )
        assert "prompt_variant" in regression["cohort"]
        page.goto(f"{server.url}/incidents/{regression['id']}")
        expect(page.locator(".chart .band").first).to_be_visible()
        expect(page.get_by_text("Avoid tool calls where you can.").first).to_be_visible()
        page.get_by_role("link", name="Explore the cohorts").first.click()
        page.get_by_role("button", name="Compare on the same work").click()
        expect(page.locator("h1")).to_contain_text("against")
        for name in ("Incidents", "Findings", "Cohorts", "Runs", "Coverage"):
            page.get_by_role("navigation", name="Pages").get_by_role("link", name=name).click()
            expect(page.locator("h1")).to_have_text(name)
            agent = "coding" if name == "Cohorts" else "support"  # Cohorts opens on a score
            expect(page.locator("main .card", has_text=agent).first).to_be_visible()


def test_from_a_flood_summary_to_an_incident_where_each_double_click_acts_once(page, tmp_path):
    with Receiver() as receiver:
        settings = {"alerts": {"destinations": [{"type": "webhook", "url": receiver.url}]}}
        with Server(tmp_path, settings) as server:
            traces = [looping(time.time_ns(), agent=f"worker-{n}").root() for n in range(20)]
            server.send(b"".join(trace.request().SerializeToString() for trace in traces))
            eventually(lambda: len(receiver.requests) == 6)
            page.goto(f"{server.url}/incidents/{receiver.requests[-1].json['data']['id']}")
            expect(page.locator("h1")).to_contain_text("15 more incidents")
            page.locator("#counted tbody a").first.click()

            notes = []
            for button in ("Silence for", "Acknowledge", "End the silence", "Close", "Add the note"):
                notes.append(f"Pressed {button}")
                page.get_by_label("Note").fill(notes[-1])
                page.get_by_role("button", name=button).dblclick()
                expect(page.locator(".history .note")).to_have_text(notes)
            page.get_by_role("link", name="a flood summary").click()
            expect(page.locator("h1")).to_contain_text("15 more incidents")


def test_a_long_run_with_markup_in_its_names_is_read_after_signing_in(page, tmp_path):
    trace = Trace(at=time.time_ns() - 200 * SECOND)
    for number in range(4999):
        trace.llm(1000 + number, seconds=0.01)
        trace.tool("fetch", {"page": number}, f"page {number}", seconds=0.01)
    trace.span(MARKUP, {MARKUP: MARKUP}, error=MARKUP, start=trace.now + 1).root(error="failed")
    settings = {"access": {"tokens": [{"env": "TOKEN", "scopes": ["admin"]}]}, "sampling": {"settle": "1s"}}
    with Server(tmp_path, settings, env={"TOKEN": "on-call"}) as server:
        server.api.headers["Authorization"] = "Bearer on-call"
        page.goto(server.url)
        page.get_by_label("Token").fill("on-call")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Connect an agent")).to_be_visible()
        assert page.evaluate("document.cookie") == ""

        server.send(trace)
        server.run(trace, spans=10_000, state="complete")
        expect(page.get_by_role("heading", name="Open incidents")).to_be_visible()  # with no reload

        page.keyboard.press("/")
        page.keyboard.type(f"{trace.id}\n")
        page.get_by_label("Spans to show").select_option("failed")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator(".row")).to_have_count(2)
        expect(page.locator("#panel h2")).to_have_text(MARKUP)

        page.goto(f"{server.url}/runs/{trace.id}", wait_until="load")
        page.get_by_role("navigation", name="The whole trace").locator(".failed").last.click()
        page.locator(".row", has_text="onerror").click()
        for key, name in (("ArrowUp", "execute_tool fetch"), ("ArrowDown", MARKUP)):
            page.keyboard.press(key)
            expect(page.locator("#panel h2")).to_have_text(name)
        expect(page.locator(".row[aria-current] .text")).to_have_text(MARKUP)
        expect(page.locator("main img, main script")).to_have_count(0)
        assert page.title() != "ran"

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
