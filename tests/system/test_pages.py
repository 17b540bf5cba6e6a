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
PHONE = {"width": 390, "height": 844}
# Lists what is wider than its box. Only the heat map may scroll sideways.
CUT_OFF = """[...document.querySelectorAll("html, nav, .card, .scroll:not(:has(.heat))")]
    .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.innerText.slice(0, 80))"""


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


@pytest.fixture(scope="module")
def alerts():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def demo(alerts, tmp_path_factory):
    settings = {"alerts": {"destinations": [{"type": "webhook", "url": alerts.url}]}}
    with Server(tmp_path_factory.mktemp("demo"), settings, command="demo") as server:
        yield server


def demo_incident(demo, kind, **wanted):
    def probe():
        found = demo.api.get("/api/v1/incidents", params={"kind": kind}).json()["items"]
        return next((each for each in found if wanted.items() <= each.items() and each["examples"]), None)

    return eventually(probe, seconds=600, every=3)


def expect_nothing_cut_off(page):
    assert page.evaluate(CUT_OFF) == [], page.url


def test_on_a_phone_an_alert_leads_to_its_cause_and_a_phrase_to_its_conversation(page, demo, alerts):
    def alert(kind):
        sent = (request.json["data"] for request in list(alerts.requests))
        return next((each for each in sent if (each["kind"], each["agent"]) == (kind, "support")), None)

    page.set_viewport_size(PHONE)
    regression = eventually(lambda: alert("cohort_regression"), seconds=600, every=3)
    page.goto(regression["url"])
    expect(page.locator("h1")).to_contain_text("Prompt")
    expect(page.locator("#cause h3").first).to_be_in_viewport()
    expect(page.locator("#changed ins").first).to_contain_text("Avoid tool calls where you can.")
    expect_nothing_cut_off(page)
    refusals = page.locator("#cause .notice", has=page.get_by_role("heading", name="refuses"))
    refusals.get_by_role("link", name="See an example").first.click()
    expect(page.locator(".stats")).to_contain_text("Refusal")
    expect(page.locator("#panel")).to_contain_text("Avoid tool calls where you can.")
    expect_nothing_cut_off(page)

    demo_incident(demo, "loop", subject="check_stock")
    page.get_by_label("Search runs").fill("no WAREHOUSE lists")
    page.keyboard.press("Enter")
    expect(page.locator(".hits mark").first).to_have_text("No warehouse lists")
    expect_nothing_cut_off(page)
    page.get_by_role("link", name="Read the conversation").first.click()
    expect(page.locator("mark#found")).to_be_in_viewport()
    turns = page.locator(".conversation", has=page.locator("#found")).locator("h4")
    expect(turns).to_contain_text(["User", "Calls check_stock", "Result of check_stock"])
    expect_nothing_cut_off(page)

    for path in ("", "incidents", "findings", "cohorts", "prompts", "runs", "coverage", "judges", "docs"):
        page.goto(f"{demo.url}/{path}")
        expect_nothing_cut_off(page)


def test_from_the_demos_incident_to_the_step_and_back_to_acknowledge_it(page, demo):
    loop = demo_incident(demo, "loop", subject="check_stock")
    page.goto(demo.url)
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
    actions = demo.api.get(f"/api/v1/incidents/{loop['id']}").json()["actions"]
    assert [(each["kind"], each["author"]) for each in actions] == [("acknowledge", "Kim")]

    regression = demo_incident(demo, "cohort_regression", agent="support", severity="critical")
    assert "prompt_variant" in regression["cohort"]
    page.goto(f"{demo.url}/incidents/{regression['id']}")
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
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.get_by_role("button", name="Copy").click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        assert f"ENDPOINT={server.http_url}\n" in page.evaluate("navigator.clipboard.readText()")
        page.locator("#settings").select_text()
        expect(page.locator("footer")).not_to_have_text(page.locator("footer").inner_text())
        assert "OTEL_SERVICE_NAME" in page.evaluate("getSelection().toString()")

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
        for button, then in (("Pin", "Unpin"), ("Unpin", "Pin")):
            page.get_by_role("button", name=button, exact=True).click()
            expect(page.get_by_role("button", name=then, exact=True)).to_be_visible()

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
