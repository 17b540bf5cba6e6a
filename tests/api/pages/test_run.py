from fleetlens_api.pages import waterfall
from fleetlens_core.clock import SECOND
from fleetlens_core.model.kinds import Kind
from fleetlens_core.store.feeds import Stream, write_batch
from testkit.api import api_client
from testkit.traces import START, Trace
from tests.support.pages import visit
from tests.support.rows import finding_row

MARKUP = '<img src="x" onerror="alert(1)">'


def load(fleet, *traces):
    fleet.clock.move_to(max(trace.now for trace in traces))
    fleet.send(*traces)
    fleet.advance(3600)
    return api_client(fleet)


def test_a_run_opens_where_it_went_wrong(fleet):
    looping = Trace().llm().tool("plan", {}, "ok")
    rounds = [looping.llm().tool("search", {"q": "refund"}, "no results").last_id for _ in range(40)]
    failing = Trace().tool("fetch", error="got over").llm().tool("pay", error="card declined")
    failure = failing.last_id
    healthy = Trace().llm().tool("fetch").llm(text="It left the depot.")
    answer = healthy.last_id
    client = load(fleet, looping.root(), failing.root(error="failed"), healthy.root())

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
    assert "room for" not in page.text  # it has ended
    assert visit(client, f"/runs/{healthy.id}?path=any").open_span == answer
    assert "has no span" in visit(client, f"/runs/{healthy.id}", span="f" * 16).text


def test_an_aside_does_not_hide_the_step_that_the_reader_came_for(fleet):
    failing, wrong = Trace().llm().tool("pay", error="timed out"), Trace().llm().llm(text="It is lost.")
    failure, answer = failing.last_id, wrong.last_id
    client = load(fleet, failing.root(error="failed"), wrong.root())
    first = {each.id: each.spans[0].span_id.hex() for each in (failing, wrong)}

    def find(number, kind, trace=None, **fields):
        place = {"trace_id": trace.id, "span_id": first[trace.id]} if trace else {}
        found = finding_row(number, kind=Kind(kind), detected_at=fleet.clock.now(), **place, **fields)
        write_batch(fleet.store, Stream.FINDINGS, "findings", [found])

    def opened(trace, kind=None):
        came = client.get("/api/v1/incidents", params={"kind": kind}).json()["items"] if kind else []
        return visit(client, f"/runs/{trace.id}", **({"incident": came[0]["id"]} if kind else {})).open_span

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


def test_a_damaged_trace_shows_every_span_and_its_text_stays_text(fleet):
    trace = Trace(MARKUP).llm(text=MARKUP, model=MARKUP).span(MARKUP, {MARKUP: MARKUP}, parent="b" * 16)
    orphan = trace.last_id
    trace.span("one", span_id="1" * 16, parent="2" * 16).span("two", span_id="2" * 16, parent="1" * 16)
    trace.span("no clock", start=0).tool(MARKUP, "[" * 5000, MARKUP, error=MARKUP).root()
    client = load(fleet, trace)

    page = visit(client, f"/runs/{trace.id}")
    rows = [row.get("data-span") for row in page.having("row")]
    assert sorted(filter(None, rows)) == sorted(span.span_id.hex() for span in trace.spans)
    assert rows[rows.index(orphan) - 1] is None
    assert f"Missing parent {'b' * 16}" in page.text
    assert "over 5 s" in page.text  # the span without a clock does not stretch the axis
    panels = [visit(client, f"/runs/{trace.id}/spans/{span_id}") for span_id in filter(None, rows)]
    lists = [visit(client, path) for path in ("/", "/runs", "/cohorts", "/coverage")]
    assert all(MARKUP in each.text for each in (page, *lists))
    for each in (page, *panels, *lists):
        assert not [tag for tag in each.tags if {"onerror", "style"} & tag[1].keys()]


def test_a_long_trace_comes_in_pages_that_start_at_the_trouble(fleet, monkeypatch):
    monkeypatch.setattr(waterfall, "PAGE_SIZE", 50)
    trace = Trace().llm()
    for number in range(120):
        trace.span(f"step {number}", parent=trace.last_id, error="broke" if number == 100 else None)
    client = load(fleet, trace.root())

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
    for shown in ("Live", "Waiting for parent", "Peak 84,000 tokens", "of 128,000", "Forecast", "tool:fetch"):
        assert shown in page.text
    assert "room for about 2 more calls" in page.text
    assert "shop Live" in page.text  # not the name of its first span


def test_a_run_outlasts_its_steps_and_then_its_spans(fleet):
    trace = Trace().tool("fetch", {"order": 7}, "in the depot", error="late").root(error="failed")
    client = load(fleet, trace)
    fleet.store.command("TRUNCATE TABLE steps")
    assert "in the depot" in visit(client, f"/runs/{trace.id}").text
    for table in ("hot_spans", "spans"):
        fleet.store.command(f"TRUNCATE TABLE {table}")
    assert "its spans have expired" in visit(client, f"/runs/{trace.id}").text
    assert "has not arrived" in visit(client, f"/runs/{'c' * 32}", 404).text
