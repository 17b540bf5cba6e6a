"""How providers and frameworks spell finish reasons, name their spans and word their errors.

These depend on the provider or the framework, not on the convention, so they apply to every span.
The regular expressions must also be valid in Rust's `regex`, because most of them run in Polars.
"""

from fleetlens_core.model.step import ErrorClass

ANSWER_TOOLS = ("final_answer", "final_result")
"""Some frameworks end a run by having the model call one of these. Such a call counts as the reply."""

RETRIEVAL_OPERATIONS = ("retrieval", "retriever")
"""The declared kinds of a span that fetches documents."""

TOKEN_COUNT_PATTERN = r"(?i)(input|prompt)[._]?token"
"""A log event with such an attribute seems to record a model call."""

NOT_A_CALL_PATTERN = r"(?i)embed|rerank|^invoke_workflow$"
"""An operation or a model that matches has a model and usage, but generates no reply of its own."""

# A total may be above input plus output. The model or the provider tells what the rest is.
CACHE_ONLY_IN_TOTAL_PATTERN = r"(?i)claude|anthropic|sonnet|opus|haiku|bedrock|amazon\.nova"
THINKING_ONLY_IN_TOTAL_PATTERN = (
    r"(?i)gemini|google|vertex|grok|\bxai|gpt-(5|oss)|\bo[134]\b|deepseek|qwen|think"
)
HOSTED_TOOL_PATTERN = r"""(?i)["'](google_?search\w*|google_?maps|url_?context|code_?execution)["']: ?\{"""
"""Gemini's own tools, in a request. What they read is in the total, but in neither input nor output."""

_FINISH_REASON_SPELLINGS = {
    "stop": ("end_turn", "stop_sequence", "complete", "completed", "eos", "eos_token"),
    "tool_calls": ("tool_call", "tool_use", "function_call"),
    "length": ("max_tokens", "max_output_tokens", "model_length"),
    "context_window": ("model_context_window_exceeded", "context_length_exceeded"),
    "content_filter": ("content_filtered", "safety", "refusal", "guardrail_intervened", "recitation"),
    "step_limit": ("limit_turns", "max_turns", "max_steps", "max_iterations"),
}
STANDARD_FINISH_REASONS = {
    spelling: reason for reason, spellings in _FINISH_REASON_SPELLINGS.items() for spelling in spellings
}

PROVIDER_API_SUFFIX = r"\.(chat|responses|messages|completion|generative-ai)$"
"""The Vercel AI SDK adds the name of the API to the provider's name, as in `openai.chat`."""

AGENT_SPAN_PREFIX = "invoke_agent"
AGENT_SPAN_DECORATION = (
    rf"^{AGENT_SPAN_PREFIX}\b ?|\.(a?run|agent|workflow|kickoff|invoke)$"
    r"|(?s:\.\S.*)?\._execute_core$"  # CrewAI puts the task's name after the agent's role
)
"""Removing this from the name of an agent span leaves the name of the agent."""
UNNAMED_GRAPH = "LangGraph"
"""The span name of a graph that was given no name."""
TOOL_SPAN_PREFIX = "execute_tool "
TOOL_SPAN_DECORATION = rf"^({TOOL_SPAN_PREFIX}|tools/call )|\.(__call__|acall)$"
"""Removing this from the name of a tool span leaves the name of the tool."""

STOP_SPAN = "fleetlens.stop"
"""The name of the span with which an agent records that it has learned of its stop."""

# Frameworks raise these exceptions to pause or hand off a run, so they are not failures. Only the start of
# a line is matched, because ordinary error messages can mention interrupts too.
CONTROL_FLOW_PATTERN = (
    r"(?m)^\(?\[?(\w+\.)*(Graph(Interrupt|BubbleUp|Drained)|NodeInterrupt|ParentCommand|InterruptException"
    r"|CallDeferred|ApprovalRequired|Handoff(Exception|Signal)?|AgentHandoff|WaitingForEvent|GeneratorExit"
    r"|Stop(Async)?Iteration|(Human|User)InputRequired|HumanFeedbackPending"
    r"|fleetlens_guard\.RunStopped)(\(|:|$)"
    r"|^\(?\[?(Interrupt\((value|id)=|Command\((graph|goto|update)=)"
)

USER_ABORT_PATTERN = r"(?m)^Request was aborted"
"""From a coding agent, this means that its user interrupted it. From another program, it may be a timeout."""


def _http_status(codes: str) -> str:
    return rf"(?m:^({codes})\b)|(error|status|code|http)\W{{0,4}}({codes})\b"


# Case is ignored, and the first class that matches wins. Rate limits come before context length, because a
# limit on tokens per minute is worded much like a full context window.
ERROR_PATTERNS: dict[ErrorClass, tuple[str, ...]] = {
    ErrorClass.STEP_LIMIT: (
        r"GraphRecursionError|recursion limit of \d+",
        r"UsageLimitExceeded|LlmCallsLimitExceeded|(Model|Tool)CallLimitExceeded",
        r"Max(Turns|Steps|Iterations)\w*(Exceeded|Error|Reached)|error_max_turns",
        r"max(imum)?[ _](number of )?(turns|steps|iterations|llm calls|rounds).{0,30}(exceeded|reached)",
        r"(reached|exceeded|hit) (the |its )?max(imum)?[ _](number of )?(turns|steps|iterations|rounds)",
        r"\b(step|turn|iteration)[ _]limit",
    ),
    ErrorClass.RATE_LIMIT: (
        r"rate[ _-]?limit|too ?many ?requests|throttl|resource[ _]?exhausted",
        r"insufficient_quota|quota exceeded|exceeded your current quota",
        # A limit for a period of time, or one that waiting cures, is not the size of a window.
        r"tokens?( limit)?( per |/)(sec|min|hour|day|week|month)|\b[IO]?TP[MD]\b",
        r"(hourly|daily|weekly|monthly|per.minute) (\w+ )?(tokens?|quota)",
        r"(many tokens|token limit).{0,60}(\bwait\b|(try again|retry) (later|in|after))",
        _http_status("429"),
    ),
    ErrorClass.CONTEXT_LENGTH: (),  # recognised by its parts, in `overflow_errors.py`
    ErrorClass.TIMEOUT: (
        r"timeout|\btime[ _-]out\b|timed out|deadline[ _]?exceeded",
        _http_status("408|504"),
    ),
    ErrorClass.SERVER: (
        r"internal[ _]?server|service[ _]?unavailable|bad ?gateway|overloaded|server[ _]?error",
        r"APIConnectionError|connection ?(error|reset|refused)|ECONN(RESET|REFUSED)",
        _http_status(r"5\d\d"),
    ),
}

# Errors that mean that a model's structured output could not be parsed.
MALFORMED_OUTPUT_PATTERN = (
    r"OutputParser|JSONDecodeError|NoObjectGenerated|AI_JSONParse|AI_TypeValidation|AgentParsingError"
)

# Errors that mean that a model called an unknown tool, or broke a tool's schema. Case is ignored.
INVALID_TOOL_CALL_PATTERN = (
    r"(unknown|invalid|unavailable|no such|not a valid) (tool|function call)"
    r"|NoSuchTool|InvalidTool|ToolNotFound"
    r"|\btool \S+ (was |is )?(not found|does not exist)|\btool not found"
    r"|invalid (json )?(input|arguments|parameters) for tool|invalid (tool )?(arguments|params)\b"
    r"|validation errors? for|input validation error|unexpected keyword argument"
    r"|missing (\d+ )?required (positional |keyword-only )?(argument|parameter)"
)
# What a framework returns in place of a reply when it stops an agent. It starts the reply. Case is ignored.
STOP_MESSAGE_PATTERN = (
    r"Agent stopped due to |Model call limits exceeded"  # LangChain's executor and its middleware
    r"|Sorry, need more steps to process this request"  # LangGraph
    r"|(Reached|Exceeded) (the )?max(imum)? (number of )?(steps|turns|iterations)"
    r"|Max(imum)? (number of )?(steps|turns|iterations) (\(\d+\) )?(exceeded|reached)"
)
# The end of a tool call in a model's own markup, which the server should have parsed and removed.
TOOL_CALL_AS_TEXT_PATTERN = r"</(tool_call|function|function[_-]calls?|tool_use|invoke)>[\s`]*$"

# One of the words or numbers that providers' context-length errors are made of.
CONTEXT_ERROR_WORD = (
    "(?:maximum|max|context|length|window|limit|input|prompt|messages?|requested|resulted|tokens?|count"
    "|exceeds?|exceeded|allowed|number|configured|too|long|is|in|of|the|your|you|model|size|only|with|and"
    "|max_(?:new_)?tokens|however|this|has|most|at|be|must|than|supports?|up|to|[0-9][0-9,]*)"
)
