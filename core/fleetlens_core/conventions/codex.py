"""The log events and spans of OpenAI's Codex."""

from fleetlens_core.conventions.convention import SPAN_NAME, AgentEvent, CodingAgent, Convention, Fact
from fleetlens_core.model.step import LoggedAs, StepKind

_TURN = "codex.turn.token_usage"

CONVENTION = Convention(
    name="codex",
    coding_agent=CodingAgent(
        # The scope of a span is the service's name, which depends on how Codex was started.
        scopes=(
            "codex_otel",
            "codex_exec",
            "codex_cli_rs",
            "codex-app-server",
            "codex_app_server",
            "codex_mcp_server",
            "codex_vscode",
        ),
        events={
            "codex.user_prompt": AgentEvent(LoggedAs.PROMPT),
            # A request is logged when its headers arrive, and its usage later, at the end of the stream.
            "codex.api_request": AgentEvent(LoggedAs.CALL, needs=("error.message",)),
            # A call with no output only warms the cache. Codex leaves it out of its own totals too.
            "codex.sse_event": AgentEvent(LoggedAs.CALL, needs=("output_token_count", "error.message")),
            "codex.agent_response": AgentEvent(LoggedAs.REPLY, needs=("response",)),
            "codex.tool_result": AgentEvent(LoggedAs.TOOL),
        },
        session_id="conversation.id",
        span_events=("codex.tool_result",),
    ),
    kinds={
        SPAN_NAME: {"session_task.turn": StepKind.AGENT},
        "event.name": {"codex.tool_result": StepKind.TOOL},
    },
    facts={
        Fact.SESSION_ID: ("conversation.id",),
        Fact.USER_ID: ("user.account_id",),
        Fact.MODEL: ("model",),
        Fact.TOOL: ("tool_name",),
        Fact.TOOL_CALL_ID: ("call_id",),
        Fact.INPUT_TOKENS: ("input_token_count", f"{_TURN}.input_tokens"),
        Fact.OUTPUT_TOKENS: ("output_token_count", f"{_TURN}.output_tokens"),
        Fact.CACHE_READ_TOKENS: ("cached_token_count", f"{_TURN}.cached_input_tokens"),
        Fact.CACHE_WRITE_TOKENS: ("cache_write_token_count", f"{_TURN}.cache_write_input_tokens"),
        Fact.SUCCEEDED: ("success",),
        Fact.INPUT: ("prompt",),
        Fact.OUTPUT: ("response",),
        Fact.ARGUMENTS: ("arguments",),
        Fact.RESULT: ("output",),
    },
    has_generic_span_names=True,
)
