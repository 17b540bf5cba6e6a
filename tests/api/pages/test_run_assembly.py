"""The Run page assembles a run as the tracker does."""

from fleetlens_core.model.note import COPY, Note
from fleetlens_core.store.feeds import Stream, write_batch
from testkit.api import api_client
from testkit.traces import Trace
from tests.support.fleet import Fleet
from tests.support.pages import visit


def page_of(fleet, trace):
    fleet.advance(60)
    return visit(api_client(fleet), f"/runs/{trace.id}").text


def test_a_call_that_another_trace_counts_is_left_out_of_the_charts_too(fleet):
    trace = Trace().llm(1000).llm(2000).llm(77_000)
    copy = Note(trace_id=trace.id, kind=COPY, key=trace.last_id, value={"of": "ab" * 16})
    fleet.send(trace.root())
    write_batch(fleet.store, Stream.SPANS, "notes", [copy])
    assert "Peak 2,000 tokens" in page_of(fleet, trace)
    assert fleet.run(trace).peak_context_tokens == 2000


def test_a_span_that_was_sent_twice_is_shown_as_the_summary_counted_it(fleet):
    trace = Trace().llm(1000).llm(2000, span_id="ab" * 8).root()
    fleet.send(trace)
    trace.llm(77_000, span_id="ab" * 8, start=trace.spans[1].start_time_unix_nano)
    fleet.send(trace.request(trace.spans[-1:]))
    assert "Peak 2,000 tokens" in page_of(fleet, trace)
    assert fleet.run(trace).peak_context_tokens == 2000


def test_a_run_that_has_lost_some_of_its_steps_gets_no_chart_of_the_rest(fleet):
    trace = Trace().llm(77_000).llm(2000).root()
    fleet.send(trace)
    fleet.advance(60)
    fleet.store.delete("steps", "input_tokens = 77000", None)
    text = page_of(fleet, trace)
    assert "steps have expired" in text
    assert "Peak" not in text


def test_a_run_that_trips_a_bug_in_assembly_still_shows_its_spans(open_store, monkeypatch):
    monkeypatch.setattr("fleetlens_analytics.runs.assemble.identify", lambda *_: 1 / 0)
    fleet = Fleet(*open_store())  # the fixture would fail on the fault that this test provokes
    trace = Trace().llm().tool("search").root()
    fleet.send(trace)
    text = page_of(fleet, trace)
    assert "could not be analysed" in text
    assert "no GenAI span" not in text
    assert "execute_tool search" in text
