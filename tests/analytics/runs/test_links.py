import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from fleetlens_core.clock import SECOND
from testkit.traces import START, Trace, key_values

pytestmark = pytest.mark.jobs("tracker", "links")

DAY = 86_400


def run_with(response_id, at=START):
    return Trace(at=at).llm(seconds=3, attributes={"gen_ai.response.id": response_id}).root()


def copy_of(response_id, at=START + SECOND):
    """Return the same call as a second instrumentation records it, in a separate trace."""
    trace = Trace(at=at).llm(attributes={"gen_ai.response.id": response_id}, parent="")
    request = trace.request()
    request.resource_spans[0].scope_spans[0].scope.name = "client"
    return trace, request


def score(response_id, value, at):
    request = ExportLogsServiceRequest()
    attributes = {"gen_ai.evaluation.name": "q", "gen_ai.evaluation.score.value": value}
    request.resource_logs.add().scope_logs.add().log_records.add(
        event_name="gen_ai.evaluation.result",
        time_unix_nano=at,
        attributes=key_values({**attributes, "gen_ai.response.id": response_id}),
    )
    return request


def test_a_copy_is_not_a_run_whichever_comes_first_even_across_a_restart(fleet):
    first, second = run_with("one"), run_with("two")
    (copy, late), (_, early) = copy_of("one"), copy_of("two")
    fleet.send(first, early)
    fleet.advance(600)
    fleet.restart()
    fleet.send(late, second)
    fleet.advance(2)
    assert {run.trace_id: run.llm_calls for run in fleet.runs()} == {first.id: 1, second.id: 1}
    assert (fleet.run(copy).is_run, fleet.run(copy).spans) == (False, 1)


def test_an_id_that_a_mock_or_a_cache_reuses_makes_no_copies(fleet):
    _, replayed = copy_of("cached", at=START + 60 * SECOND)
    fleet.send(run_with("mock"), run_with("mock"), run_with("cached"), replayed)
    fleet.advance(2)
    assert [run.llm_calls for run in fleet.runs()] == [1] * 4


def test_a_score_finds_its_response_before_the_trace_or_days_after(fleet):
    waited_for, graded_late = run_with("one"), run_with("two")
    fleet.send(score("one", 0.25, START), graded_late, copy_of("one")[1])
    fleet.advance(600)
    fleet.restart()
    fleet.send(waited_for)
    fleet.advance(2 * DAY)
    fleet.restart()
    fleet.send(score("two", 0.75, fleet.clock.now()), score("unknown", 0, START))
    fleet.advance(2)
    assert (fleet.run(waited_for).scores, fleet.run(graded_late).scores) == ({"q": 0.25}, {"q": 0.75})


def test_a_score_of_a_reused_id_goes_to_the_last_call_before_it(fleet):
    traces = [run_with("same", at=START + n * 100 * SECOND) for n in range(3)]
    fleet.send(*traces, score("same", 1, START + 150 * SECOND))
    fleet.advance(2)
    assert [fleet.run(trace).scores for trace in traces] == [{}, {"q": 1}, {}]
