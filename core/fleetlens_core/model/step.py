"""A step holds the facts about one span, in the same form for every convention."""

from enum import StrEnum

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.digest import Digest

RETRIEVAL = "retrieval"


class StepKind(StrEnum):
    LLM = "llm"
    TOOL = "tool"
    AGENT = "agent"
    CHAIN = "chain"
    """Any other GenAI span: a workflow, a graph node, a retrieval, an embedding."""
    OTHER = "other"
    """Not a GenAI span."""
    LOG = "log"
    """Not a span. It holds the content that log events added to the span with the same id."""


class LoggedAs(StrEnum):
    """What a coding agent's log event records. The collector makes a span of each such event."""

    NOTHING = ""
    """The step is from a span that was sent as one."""
    PROMPT = "prompt"
    CALL = "call"
    REPLY = "reply"
    """The text of a reply, apart from its call."""
    TOOL = "tool"


class TraceSource(StrEnum):
    """Where a step's trace id comes from. Log events often have none. Queries rely on `SENT` being empty."""

    SENT = ""
    PROMPT_ID = "prompt_id"
    SESSION = "session"
    """The event belongs to the latest prompt of its session."""


class ErrorClass(StrEnum):
    NONE = ""
    CONTEXT_LENGTH = "context_length"
    RATE_LIMIT = "rate_limit"
    SERVER = "server"
    TIMEOUT = "timeout"
    STEP_LIMIT = "step_limit"
    CONTROL_FLOW = "control_flow"
    """An interrupt or a handoff, which is not a failure."""
    OTHER = "other"


class ToolRequest(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """A tool call in a model's reply."""

    call_id: str = ""
    tool: str = ""
    arguments: Digest | None = None
    invalid: bool = False
    """True if the call's tool definitions were recorded, and it names no such tool or breaks the schema."""
    given: bool = False
    """True if every word of the arguments was in the model's input, as when it works through a list."""


class ToolReturn(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """A tool's result in a model's input."""

    call_id: str = ""
    result: Digest | None = None
    tool: str = ""
    arguments: Digest | None = None
    """`tool` and `arguments` come from the history, and are set only if the span's reply was not recorded."""


class Content(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """Digests of a span's texts. None means that a text was not recorded, so two Nones are not a repeat."""

    arguments: Digest | None = None
    result: Digest | None = None
    output: Digest | None = None
    """The text of a model's or an agent's reply, without its tool calls."""
    blank: bool | None = None
    """True if a model's reply was recorded, and has no text, tool call or other content."""
    task: Digest | None = None
    """The first user message of the input."""
    prompt: Digest | None = None
    """The last message of the input, if it is from the user."""
    system: int | None = None
    """The fingerprint of the system prompt."""
    instructions: int | None = None
    """The id of the exact system prompt and tool definitions, from which the prompt variant is worked out."""
    messages: tuple[int, ...] = ()
    """Exact hashes of the input messages, system prompt first, so that prefixes can be compared."""
    filled: dict[str, int] = {}
    """Characters of input by source: `system`, `user`, `assistant`, `tool:<name>`, `tool_definitions`."""
    requests: tuple[ToolRequest, ...] = ()
    """Tool calls in a model's reply."""
    returns: tuple[ToolReturn, ...] = ()
    """Tool results in the input since the last assistant message."""
    symptom_patterns: int | None = None
    """The collector's `SymptomSettings.patterns_id`. None if it did not look for symptoms."""

    @property
    def is_read_for_symptoms(self) -> bool:
        return bool(self.output or self.blank or self.requests or self.task or self.prompt)


NO_CONTENT = Content()
"""Stands in for a step's missing content. Never change it."""


class Step(Row, kw_only=True, gc=False, array_like=True):
    """There are very many steps, so each is serialised as an array, without the field names."""

    json_fields = ("content",)

    trace_id: str
    span_id: str
    parent_span_id: str = ""
    parent_remote: bool = False
    trace_state: str = ""
    name: str = ""
    kind: StepKind = StepKind.OTHER
    dialect: str = ""
    """The name of the coding agent that sent the span, or else of the convention that decided `kind`."""
    instrumentation: str = ""
    """The name of the instrumentation scope. Two instrumentations may each record the same call."""
    logged_as: LoggedAs = LoggedAs.NOTHING
    trace_source: TraceSource = TraceSource.SENT
    started_at: int = 0
    ended_at: int = 0
    """Both times are plausible and in order. If neither was plausible as sent, both are the arrival time."""
    sent_start: int = 0
    sent_end: int = 0
    """The times as sent, if both were set and neither was plausible. They may be from a wrong clock."""
    received_at: int = 0
    """When a collector received the span. It is 0 for a log event, and where it was not recorded."""
    agent: str = ""
    thread: str = ""
    """The sub-agent or side task that a coding agent names. It is empty in the conversation with the user."""
    in_graph: bool = False
    """True if the span ran in a node of a graph, such as LangGraph's."""
    session_id: str = ""
    user_id: str = ""
    labels: dict[str, str] = {}
    """Dimensions and labels read from the span's attributes."""
    resource_labels: dict[str, str] = {}
    """Dimensions and labels read from the span's resource."""
    error: ErrorClass = ErrorClass.NONE
    error_type: str = ""
    error_message: str = ""
    http_status: int | None = None
    dropped_attributes: int = 0
    model: str = ""
    response_model: str = ""
    provider: str = ""
    response_id: str = ""
    input_tokens: int | None = None
    """Includes cached tokens."""
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    hour_cache_write_tokens: int | None = None
    """The part of `cache_write_tokens` that is cached for an hour, and costs more."""
    unexplained_tokens: int = 0
    """The part of the span's total that may be input or output, and so is in neither count."""
    service_tier: str = ""
    """How the provider served the call, in lower case: `flex`, `priority`, `batch`, or the value sent."""
    stated_cost: float | None = None
    """The cost that the span itself states, in US dollars."""
    max_output_tokens: int | None = None
    window_tokens: int | None = None
    """The context window, where the span states it."""
    max_steps: int | None = None
    """An agent's step limit, where its span states one."""
    finish_reason: str = ""
    """`stop`, `tool_calls`, `length`, `context_window`, `content_filter`, `step_limit`, or the value sent."""
    compacted: bool | None = None
    malformed: bool | None = None
    """Whether structured output failed to parse. None if there was no structured output."""
    tool: str = ""
    """A tool's name. On a `CHAIN` step that fetches documents, it is `RETRIEVAL`."""
    tool_call_id: str = ""
    batch_id: str = ""
    content: Content | None = None
    """This field must stay last. Rows are read as arrays, with the JSON fields after all the others."""
