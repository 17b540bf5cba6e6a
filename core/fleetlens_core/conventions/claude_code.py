"""Claude Code's log events and spans."""

from fleetlens_core.conventions.convention import AgentEvent, CodingAgent, Convention, Fact, JsonField
from fleetlens_core.model.step import LoggedAs, StepKind

CONVENTION = Convention(
    name="claude_code",
    coding_agent=CodingAgent(
        scopes=("com.anthropic.claude_code",),
        span_prefix="claude_code.",
        events={
            "claude_code.user_prompt": AgentEvent(LoggedAs.PROMPT),
            "claude_code.api_request": AgentEvent(LoggedAs.CALL),
            "claude_code.api_error": AgentEvent(LoggedAs.CALL),
            "claude_code.assistant_response": AgentEvent(LoggedAs.REPLY, needs=("response",)),
            "claude_code.tool_result": AgentEvent(LoggedAs.TOOL),
        },
        session_id="session.id",
        prompt_id="prompt.id",
        prompt_id_is_exact=True,
        span_events=("tool.output",),
        main_threads=("repl_main_thread", "sdk"),
        vague_errors=("ShellError", "Shell command failed"),
    ),
    kinds={
        "span.type": {
            "interaction": StepKind.AGENT,
            "llm_request": StepKind.LLM,
            "tool": StepKind.TOOL,
            "*": StepKind.CHAIN,
        }
    },
    facts={
        Fact.THREAD: ("agent_id", "query_source", "query_source_safe"),
        Fact.WINDOW_TOKENS: ("context_window_size",),
        Fact.MODEL: ("model",),
        Fact.TOOL: (JsonField("tool_parameters", "$.mcp_tool_name"), "tool_name"),
        Fact.TOOL_CALL_ID: ("tool_use_id", "use_id"),
        Fact.FINISH_REASON: ("stop_reason",),
        Fact.UNCACHED_TOKENS: ("input_tokens",),
        Fact.OUTPUT_TOKENS: ("output_tokens",),
        Fact.CACHE_READ_TOKENS: ("cache_read_tokens",),
        Fact.CACHE_WRITE_TOKENS: ("cache_creation_tokens",),
        Fact.HOUR_CACHE_WRITE_TOKENS: ("cache_creation_1h_tokens",),
        Fact.STATED_COST: ("cost_usd",),
        Fact.SUCCEEDED: ("success",),
        Fact.ERROR_TYPE: ("error_type",),
        Fact.ERROR_MESSAGE: ("error",),
        Fact.HTTP_STATUS: ("status_code",),
        Fact.INPUT: ("prompt", "user_prompt"),
        Fact.OUTPUT: ("response",),
        Fact.ARGUMENTS: ("tool_input", "full_command", JsonField("tool_parameters", "$.full_command")),
        Fact.RESULT: ("output",),
    },
    has_generic_span_names=True,
)
