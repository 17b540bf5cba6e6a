import json

import pytest

from fleetlens_analytics.coverage.report import coverage
from fleetlens_analytics.erasure.job import request_erasure, run_round
from fleetlens_analytics.runs.conversation import read_conversation
from fleetlens_core.clock import SECOND
from fleetlens_core.model.erasure import Target
from testkit.traces import START, Trace
from tests.support.logs import Log, sent_by
from tests.support.steps import step_of

pytestmark = pytest.mark.jobs("links", "tracker")

CLAUDE_CALL = {"model": "claude-haiku-4-5", "input_tokens": "5", "cache_read_tokens": 95, "output_tokens": 7}
GEMINI_CALL = {"model": "gemini-2.5-flash", "input_token_count": 100, "output_token_count": 7}


def claude(prompt_id, **ids):
    log = Log("claude-code", {"session.id": "s", "prompt.id": prompt_id})
    log.event("user_prompt", body="claude_code.user_prompt", prompt="List the files", **ids)
    log.event("claude_code.api_request", CLAUDE_CALL, **ids)
    log.event("claude_code.tool_result", tool_name="Bash", success="false", tool_input='{"c":"ls"}', **ids)
    log.event("claude_code.api_request", CLAUDE_CALL | {"input_tokens": 25}, duration_ms="900", **ids)
    return log.event("claude_code.assistant_response", response="There are none.", **ids)


def claude_spans():
    trace, own = Trace(service="claude-code"), {"session.id": "s"}
    trace.now += SECOND
    trace.span("claude_code.llm_request", own | CLAUDE_CALL | {"span.type": "llm_request"})
    trace.span("claude_code.tool", own | {"span.type": "tool", "tool_name": "Bash"})
    trace.span(
        "claude_code.tool.execution", own | {"span.type": "tool.execution", "tool_name": "Bash"}, seconds=0
    )
    trace.span(
        "claude_code.llm_request", own | CLAUDE_CALL | {"span.type": "llm_request", "input_tokens": 25}
    )
    root = own | {"span.type": "interaction"}
    return trace.span(
        "claude_code.interaction", root, parent="", span_id=trace.root_id, start=START, seconds=6
    )


def codex_prompt(log, *tokens):
    log.event("codex.user_prompt", prompt="[REDACTED]")
    for each in tokens:
        log.event("codex.api_request", {"http.response.status_code": 200})
        log.event("codex.sse_event", {"event.kind": "response.completed"})
        log.event("codex.sse_event", input_token_count=str(each), output_token_count="3")
    return log


def codex():
    return Log("codex_exec", {"conversation.id": "c", "model": "gpt-5"})


def counts(fleet):
    return [(run.llm_calls, run.tool_calls, run.input_tokens, run.output_tokens) for run in fleet.runs()]


def said(fleet):
    (run,) = fleet.runs()
    return [(turn.role, turn.text) for turn in read_conversation(fleet.store, run, fleet.settings).turns]


CONVERSATION = [
    ("user", "List the files"),
    ("tool_call", '{"c":"ls"}'),
    ("error", ""),
    ("assistant", "There are none."),
]


def test_each_prompt_is_a_run_and_a_resend_changes_nothing(fleet):
    first, second = claude("p1").request(), claude("p2").request()
    fleet.send(first, second, first)
    fleet.send(second)
    assert counts(fleet) == [(2, 1, 220, 14)] * 2
    assert {(run.agent, run.session_id) for run in fleet.runs()} == {("claude-code", "s")}


def test_a_run_from_events_stays_open_through_a_long_tool_and_then_closes_complete(fleet):
    log = claude("p1")
    fleet.send(log.request(0, 2))
    fleet.advance(600, every=60)
    assert [run.state for run in fleet.runs()] == ["open"]

    fleet.send(log.request(2))
    fleet.advance(1900, every=300)
    assert [(run.state, run.outcome) for run in fleet.runs()] == [("complete", "ok")]
    assert said(fleet) == CONVERSATION


def test_events_and_spans_in_one_trace_count_once(fleet):
    trace = claude_spans()
    fleet.send(claude("p1", trace=trace).request())
    assert counts(fleet) == [(2, 1, 220, 14)]
    fleet.send(trace)
    assert counts(fleet) == [(2, 1, 220, 14)]
    assert said(fleet) == CONVERSATION


@pytest.mark.parametrize("order", [1, -1])
def test_spans_replace_events_that_named_no_trace(fleet, order):
    trace = claude_spans()
    for item in [claude("p1").request(), trace][::order]:
        fleet.send(item)
    fleet.finish()
    assert [run.trace_id for run in fleet.runs()] == [trace.id]


def test_events_replace_the_one_call_traces_of_a_headless_gemini(fleet):
    log = Log("gemini-cli", {"session.id": "s", "prompt_id": "s"}).event("gemini_cli.user_prompt")
    fragments = []
    for _ in range(2):
        span = {"gen_ai.operation.name": "llm_call", "gen_ai.conversation.id": "s"}
        fragments.append(sent_by("gemini-cli", Trace(at=log.now).span("llm_call", span, parent="")))
        log.event("gemini_cli.api_response", GEMINI_CALL, thoughts_token_count=10, duration_ms=900)
    fleet.send(*fragments, log.request())
    fleet.finish()
    assert counts(fleet) == [(2, 0, 200, 34)]


@pytest.mark.parametrize("store_content", [True, False])
def test_events_with_no_prompt_id_follow_the_latest_prompt_across_collectors(open_fleet, store_content):
    fleet = open_fleet(redaction={"store_content": store_content})
    log = codex().event("codex.sse_event", input_token_count="777", output_token_count="0")
    codex_prompt(codex_prompt(log, 10, 20), 40)
    for start in range(0, len(log.records), 2):
        fleet.restart()
        fleet.send(log.request(start, start + 2))
    assert counts(fleet) == [(2, 0, 30, 6), (1, 0, 40, 3)]
    assert fleet.store.scalar("SELECT uniqExact(trace_id) FROM hot_spans") == 2


def test_a_command_and_start_up_events_make_no_run(fleet):
    fleet.send(codex_prompt(codex().event("codex.conversation_starts")).request())
    fleet.finish()
    assert fleet.runs() == []


def test_parallel_tool_calls_that_are_logged_alike_are_two(fleet):
    log = codex_prompt(codex(), 10).event("codex.tool_result", tool_name="read")
    log.records.append(log.records[-1])
    fleet.send(log.request())
    assert counts(fleet) == [(1, 2, 10, 3)]


def test_a_loop_is_found_in_events(fleet):
    log = codex_prompt(codex())
    for n in range(12):
        output = f"Chunk ID: {n * 1234567 % 16**6:06x}\nWall time: 0.{n} seconds\nProcess exited with code 2"
        log.event("codex.sse_event", input_token_count=str(1000 + 50 * n), output_token_count="9")
        log.event(
            "codex.tool_result",
            tool_name="exec_command",
            arguments=json.dumps({"cmd": "make"}),
            output=output,
        )
    fleet.send(log.request())
    assert [finding.confidence for finding in fleet.findings("loop")] == ["high"]


def test_an_agents_plain_names_mean_nothing_on_other_spans():
    step = step_of({"model": "sedan", "input_tokens": 4, "tool_name": "wrench", "span.type": "tool"})
    assert (step.kind, step.model, step.input_tokens) == ("other", "", None)


def test_a_fork_of_gemini_cli_may_count_thinking_in_its_output(fleet):
    log = Log("qwen-code", {"session.id": "s"}).event("qwen-code.user_prompt")
    for total in (107, 112):
        log.event("qwen-code.api_response", GEMINI_CALL, thoughts_token_count=5, total_token_count=total)
    fleet.send(log.request())
    assert counts(fleet) == [(2, 0, 200, 19)]


def test_coverage_lists_an_unknown_agent_that_only_logs_its_calls(fleet):
    editor = (
        Log("editor")
        .event("request", {"editor.input_tokens": 5})
        .event("request", {"editor.input_tokens": 9})
    )
    fleet.send(editor.request(), Log("shop").event("order placed", total=3).request())
    services = coverage(fleet.store, fleet.settings).unrecognised_services
    assert [(each.service, each.traces) for each in services] == [("editor", 1)]


@pytest.mark.parametrize("scope", ["codex-review-bot", "gemini-client"])
def test_a_program_with_a_similar_name_is_not_a_coding_agent(fleet, scope):
    trace = Trace().span("codex_reviewer", {"gen_ai.request.model": "m"}, error="boom").root()
    fleet.send(sent_by(scope, trace))
    assert fleet.run(trace).failed_llm_calls == 1


def claude_prompt():
    return Log("claude-code", {"session.id": "s", "prompt.id": "p"}).event("claude_code.user_prompt")


@pytest.mark.parametrize(("edits", "confirmed"), [(True, []), (False, ["high"])])
def test_a_shell_error_that_says_nothing_is_a_loop_only_if_nothing_else_happens(fleet, edits, confirmed):
    log, failure = (
        claude_prompt(),
        {"success": "false", "error": "Shell command failed", "error_type": "ShellError"},
    )
    for n in range(15):
        if edits:
            log.event("claude_code.api_request", CLAUDE_CALL)
            log.event(
                "claude_code.tool_result", tool_name="Edit", tool_input=json.dumps({"new_string": f"x = {n}"})
            )
        log.event("claude_code.api_request", CLAUDE_CALL)
        log.event("claude_code.tool_result", failure, tool_name="Bash", tool_input='{"command": "make test"}')
    fleet.send(log.request())
    assert [each.confidence for each in fleet.findings("loop") if each.confidence == "high"] == confirmed


def test_sub_agents_and_side_calls_are_threads_of_their_own_and_do_not_fail_the_run(fleet):
    log = claude_prompt()
    for sub_agent, tokens in [("a", 90_000), ("b", 5000), ("a", 95_000), ("b", 9000)]:
        log.event("claude_code.api_request", CLAUDE_CALL, input_tokens=tokens, agent_id=sub_agent)
    log.event("claude_code.api_request", CLAUDE_CALL, query_source="repl_main_thread")
    log.event("claude_code.api_error", error="Overloaded", query_source="generate_session_title")
    fleet.send(log.request())
    fleet.finish()
    (run,) = fleet.runs()
    assert (run.outcome, run.failed_llm_calls, run.measures["compactions"]) == ("ok", 1, 0)


def test_a_stated_window_wins_over_the_catalogue(fleet):
    call = CLAUDE_CALL | {"input_tokens": 189_905, "context_window_size": 1_000_000}
    fleet.send(claude_prompt().event("claude_code.api_request", call).request())
    assert fleet.runs()[0].measures["context_share"] == pytest.approx(0.19)


def test_erasing_a_run_erases_its_second_record(fleet):
    trace = claude_spans()
    fleet.send(claude("p1").request(), trace)
    run_round(fleet.store, fleet.settings, request_erasure(fleet.store, Target.TRACE, trace.id))
    assert fleet.store.scalar("SELECT count() FROM hot_spans") == 0
