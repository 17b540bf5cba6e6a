"""The Run page: which span it opens, its waterfall, and its context charts."""

import re

import pytest

from fleetlens_api.models.findings import finding_model
from fleetlens_api.models.runs import MAX_REASON_LENGTH
from fleetlens_api.pages import waterfall
from fleetlens_api.pages.formats import finding_label
from fleetlens_core.clock import SECOND
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.note import COPY, Note
from fleetlens_core.store.feeds import Stream, write_batch
from testkit.api import api_client
from testkit.traces import START, Trace
from tests.support.fleet import Fleet
from tests.support.pages import AS_BROWSER, Page, visit
from tests.support.rows import finding_row

pytestmark = pytest.mark.jobs("tracker")

MARKUP = '<img src="x" onerror="alert(1)">'


def client_after_loading(fleet, *traces):
    fleet.clock.move_to(max(trace.now for trace in traces))
    fleet.send(*traces)
    fleet.advance(3600)
    return api_client(fleet)


@pytest.mark.jobs("tracker", "sampler")
def test_a_run_opens_where_it_went_wrong(fleet):
    looping = Trace().llm().tool("plan", {}, "ok")
    rounds = [looping.llm().tool("search", {"q": "refund"}, "no results").last_id for _ in range(40)]
    failing = Trace().tool("fetch", error="recovered").llm().tool("pay", error="card declined")
    failure = failing.last_id
    healthy = Trace().llm().tool("fetch").llm(text="It left the depot.")
    answer = healthy.last_id
    client = client_after_loading(fleet, looping.root(), failing.root(error="failed"), healthy.root())

    page = visit(client, f"/runs/{looping.id}")
    assert page.open_span == rounds[0]
    assert [row["data-span"] for row in page.having("round")] == rounds[:15] + rounds[-15:]
    for shown in ("round 15", "round 26", "round 40", '{ "q": "refund" }', "no results"):
        assert shown in page.text
    assert "It has a finding." in page.text
    page = visit(client, f"/runs/{failing.id}")
    assert (page.open_span, "card declined" in page.text) == (failure, True)
    page = visit(client, f"/runs/{healthy.id}")
    assert (page.open_span, "It left the depot." in page.text) == (answer, True)
    assert "room for" not in page.text  # the run has ended, so there is no forecast
    assert visit(client, f"/runs/{healthy.id}?path=any").open_span == answer
    assert "has no span" in visit(client, f"/runs/{healthy.id}", span="f" * 16).text


@pytest.mark.jobs("tracker", "incidents")
def test_an_informational_finding_does_not_hide_the_span_that_the_reader_came_for(fleet):
    failing, wrong = Trace().llm().tool("pay", error="timed out"), Trace().llm().llm(text="It is lost.")
    failure, answer = failing.last_id, wrong.last_id
    client = client_after_loading(fleet, failing.root(error="failed"), wrong.root())
    first = {each.id: each.spans[0].span_id.hex() for each in (failing, wrong)}

    def find(number, kind, trace=None, **fields):
        place = {"trace_id": trace.id, "span_id": first[trace.id]} if trace else {}
        found = finding_row(number, kind=Kind(kind), detected_at=fleet.clock.now(), **place, **fields)
        write_batch(fleet.store, Stream.FINDINGS, "findings", [found])

    def opened(trace, kind=None):
        incidents = client.get("/api/v1/incidents", params={"kind": kind}).json()["items"] if kind else []
        return visit(
            client, f"/runs/{trace.id}", **({"incident": incidents[0]["id"]} if kind else {})
        ).open_span

    find(1, "prefix_break", failing, informational=True)
    find(2, "prefix_break", wrong, informational=True)
    find(3, "cohort_regression", cohort={"model": "m"}, metric="score:quality")
    find(4, "environment_fault", cohort={"tool": "pay"}, metric="environment_failure_rate")
    fleet.advance(10)
    assert (opened(failing), opened(failing, "prefix_break")) == (failure, first[failing.id])
    assert (opened(wrong), opened(wrong, "cohort_regression")) == (first[wrong.id], answer)
    find(5, "context_risk", failing)
    assert (opened(failing), opened(failing, "environment_fault")) == (first[failing.id], failure)
    first[failing.id] = failure
    find(6, "context_exhausted", failing)
    assert opened(failing) == failure  # what happened comes before its forecast


def test_a_damaged_trace_shows_every_span_and_escapes_its_markup(fleet):
    trace = Trace(MARKUP).llm(text=MARKUP, model=MARKUP).span(MARKUP, {MARKUP: MARKUP}, parent="b" * 16)
    orphan = trace.last_id
    trace.span("one", span_id="1" * 16, parent="2" * 16).span("two", span_id="2" * 16, parent="1" * 16)
    trace.span("no clock", start=0).tool(MARKUP, "[" * 5000, MARKUP, error=MARKUP).root()
    client = client_after_loading(fleet, trace)

    page = visit(client, f"/runs/{trace.id}")
    rows = [row.get("data-span") for row in page.having("row")]
    assert sorted(filter(None, rows)) == sorted(span.span_id.hex() for span in trace.spans)
    assert rows[rows.index(orphan) - 1] is None
    assert f"Missing parent {'b' * 16}" in page.text
    assert "over 5 s" in page.text  # the span without a clock does not stretch the axis
    with_markup = [trace.spans[index].span_id.hex() for index in (0, 1, -2, -1)]
    panels = [visit(client, f"/runs/{trace.id}/spans/{span_id}") for span_id in with_markup]
    lists = [visit(client, path) for path in ("/", "/runs", "/cohorts", "/coverage")]
    assert all(MARKUP in each.text for each in (page, *lists))
    for each in (page, *panels, *lists):
        assert not [tag for tag in each.tags if {"onerror", "style"} & tag[1].keys()]


def test_a_long_trace_is_split_into_pages_and_opens_at_the_failed_span(fleet, monkeypatch):
    monkeypatch.setattr(waterfall, "PAGE_SIZE", 50)
    trace = Trace().llm()
    for number in range(120):
        trace.span(f"step {number}", parent=trace.last_id, error="broke" if number == 100 else None)
    client = client_after_loading(fleet, trace.root())

    page = visit(client, f"/runs/{trace.id}")
    assert page.open_span == trace.spans[101].span_id.hex()
    seen = [
        row["data-span"]
        for first in (0, 50, 100)
        for row in visit(client, f"/runs/{trace.id}", row=first).having("row")
    ]
    assert seen == [trace.root_id, *(span.span_id.hex() for span in trace.spans[:-1])]
    assert len(visit(client, f"/runs/{trace.id}", find="STEP 11").having("row")) == 11
    assert len(visit(client, f"/runs/{trace.id}", only="failed").having("row")) == 1


def test_a_live_run_shows_its_forecast_and_waits_for_its_root(fleet):
    trace = Trace(at=START - 60 * SECOND)
    for page_number in range(5):
        trace.llm(4000 + 20_000 * page_number).tool("fetch", {"page": page_number}, f"page {page_number}")
    fleet.send(trace)
    fleet.advance(10)
    page = visit(api_client(fleet), f"/runs/{trace.id}")
    for shown in (
        "Live",
        "Waiting for parent",
        "Peak 84,000 tokens",
        "of 128,000",
        "Forecast",
        "Results of fetch",
    ):
        assert shown in page.text
    assert "room for about 2 more calls" in page.text
    assert "shop Live" in page.text  # not the name of its first span


@pytest.mark.jobs("tracker", "sampler")
def test_a_run_is_still_shown_after_its_steps_and_then_its_spans_expire(fleet):
    trace = Trace().tool("fetch", {"order": 7}, "in the depot", error="late").root(error="failed")
    client = client_after_loading(fleet, trace)
    fleet.store.command("TRUNCATE TABLE steps")
    assert "in the depot" in visit(client, f"/runs/{trace.id}").text
    for table in ("hot_spans", "spans"):
        fleet.store.command(f"TRUNCATE TABLE {table}")
    assert "its spans have expired" in visit(client, f"/runs/{trace.id}").text
    assert "has not arrived" in visit(client, f"/runs/{'c' * 32}", 404).text


def run_page_text(fleet, trace):
    fleet.advance(60)
    return visit(api_client(fleet), f"/runs/{trace.id}").text


def test_a_call_that_another_trace_counts_is_left_out_of_the_charts_too(fleet):
    trace = Trace().llm(1000).llm(2000).llm(77_000)
    copy = Note(trace_id=trace.id, kind=COPY, key=trace.last_id, value={"of": "ab" * 16})
    fleet.send(trace.root())
    write_batch(fleet.store, Stream.SPANS, "notes", [copy])
    assert "Peak 2,000 tokens" in run_page_text(fleet, trace)
    assert fleet.run(trace).peak_context_tokens == 2000


def test_a_span_that_was_sent_twice_is_shown_as_the_summary_counted_it(fleet):
    trace = Trace().llm(1000).llm(2000, span_id="ab" * 8).root()
    fleet.send(trace)
    trace.llm(77_000, span_id="ab" * 8, start=trace.spans[1].start_time_unix_nano)
    fleet.send(trace.request(trace.spans[-1:]))
    assert "Peak 2,000 tokens" in run_page_text(fleet, trace)
    assert fleet.run(trace).peak_context_tokens == 2000


def test_a_run_that_has_lost_some_of_its_steps_gets_no_chart_of_the_rest(fleet):
    trace = Trace().llm(77_000).llm(2000).root()
    fleet.send(trace)
    fleet.advance(60)
    fleet.store.delete("steps", "input_tokens = 77000", None)
    text = run_page_text(fleet, trace)
    assert "steps have expired" in text
    assert "Peak" not in text


def test_a_run_that_hits_a_bug_in_assembly_still_shows_its_spans(open_store, monkeypatch):
    monkeypatch.setattr("fleetlens_analytics.runs.assemble.identify", lambda *_: 1 / 0)
    fleet = Fleet(*open_store(), jobs=["tracker"])  # the `fleet` fixture fails any test that causes a fault
    trace = Trace().llm().tool("search").root()
    fleet.send(trace)
    text = run_page_text(fleet, trace)
    assert "could not be analysed" in text
    assert "no GenAI span" not in text
    assert "execute_tool search" in text


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("ai.toolCall", {"ai.operationId": "ai.toolCall", "ai.toolCall.name": "lookup_order"}),
        ("SimpleTool", {"openinference.span.kind": "TOOL", "tool.name": "lookup_order"}),
    ],
)
def test_a_tool_is_shown_by_its_own_name_even_after_its_step_expires(fleet, name, attributes):
    trace = Trace().llm().span(name, attributes)
    span_id = trace.last_id
    client = client_after_loading(fleet, trace.root())
    for _ in range(2):
        page = visit(client, f"/runs/{trace.id}", find="lookup_ord")
        assert [row["data-span"] for row in page.having("row")] == [span_id]
        assert f"lookup_order Sent as {name}" in page.text
        assert re.search(r"to move ?lookup_order", page.text)
        fleet.store.command("TRUNCATE TABLE steps")


def test_a_reply_that_the_sender_dropped_does_not_look_like_no_reply(fleet):
    asked = {"llm.input_messages.0.message.role": "user", "llm.input_messages.0.message.content": "Hello"}
    trace = Trace().span("chat", {"openinference.span.kind": "LLM", **asked})
    trace.spans[0].dropped_attributes_count = 12
    text = visit(client_after_loading(fleet, trace.root()), f"/runs/{trace.id}").text
    assert "dropped 12 attributes of this span before sending it, so the reply is not shown" in text


@pytest.mark.jobs("tracker", "sampler")
def test_the_page_agrees_with_a_pin_at_once_and_can_undo_it(open_fleet):
    fleet, trace = open_fleet(sampling={"baseline_rate": 0, "first_runs": 0}), Trace().llm().root()
    client, path = client_after_loading(fleet, trace), f"/runs/{trace.id}"

    def shown():
        page = visit(client, path)
        actions = [
            form["action"] for tag, form in page.tags if tag == "form" and form["action"].endswith("pin")
        ]
        return (
            actions,
            re.search("Sampling ?(Kept|Not kept|Undecided)", page.text)[1],
            "unless you pin" in page.text,
        )

    unpinned, pinned = ([f"{path}/pin"], "Not kept", True), ([f"{path}/unpin"], "Kept", False)
    assert shown() == unpinned
    client.post(f"{path}/pin")
    assert shown() == pinned
    fleet.advance(5)
    assert shown() == pinned
    client.post(f"{path}/unpin")
    assert shown() == ([f"{path}/pin"], "Undecided", False)
    fleet.advance(5)
    assert shown() == unpinned


def test_a_mistake_in_a_form_is_shown_on_the_run_and_the_input_is_kept(fleet):
    trace = Trace().llm().root()
    client, path, reason = client_after_loading(fleet, trace), f"/runs/{trace.id}", "why " * MAX_REASON_LENGTH
    response = client.post(f"{path}/score", data={"label": "bad", "reason": reason}, headers=AS_BROWSER)
    page = Page(response)
    assert response.status_code == 422
    assert f"{reason.strip()} String should have at most" in page.text
    assert all(row["href"].startswith(f"{path}?span=") for row in page.having("row"))

    page = visit(client, path, 422, only="odd")
    assert "only: Input should be" in page.text
    assert len(page.having("row")) == 2


@pytest.mark.parametrize(
    ("pattern", "informational", "label"),
    [("runaway", False, "Unusually large"), ("repeat", True, "Suspected loop"), ("repeat", False, "Loop")],
)
def test_only_a_confirmed_loop_is_called_a_loop(pattern, informational, label):
    finding = finding_row(1, kind=Kind.LOOP, evidence={"pattern": pattern}, informational=informational)
    assert finding_label(finding_model(finding)) == label
