"""A span reduced to convention-free facts."""

from enum import StrEnum

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.digest import Digest


class StepKind(StrEnum):
    LLM = "llm"
    TOOL = "tool"
    AGENT = "agent"
    CHAIN = "chain"
    """Any other GenAI span: a workflow, a graph node, a retrieval, an embedding."""
    OTHER = "other"
    """Not a GenAI span."""
    LOG = "log"
    """Not a span: content that a log event adds to the span with this id."""


class ErrorClass(StrEnum):
    NONE = ""
    CONTEXT_LENGTH = "context_length"
    RATE_LIMIT = "rate_limit"
    SERVER = "server"
    TIMEOUT = "timeout"
    STEP_LIMIT = "step_limit"
    CONTROL_FLOW = "control_flow"
    """An interrupt or a handoff: no failure."""
    OTHER = "other"


class ToolRequest(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    call_id: str = ""
    tool: str = ""
    arguments: Digest | None = None


class ToolReturn(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    call_id: str = ""
    result: Digest | None = None
    tool: str = ""
    arguments: Digest | None = None
    """The request as the history repeats it. Both are given only by a span that lacks its own reply."""


class Content(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """Digests of a span's texts. None means absent, which is never equal to anything."""

    arguments: Digest | None = None
    result: Digest | None = None
    output: Digest | None = None
    """The text of a model's or an agent's reply, without its tool calls."""
    task: Digest | None = None
    """The first user message of the input."""
    prompt: Digest | None = None
    """The last message of the input, if it is the user's."""
    system: int | None = None
    """The fingerprint of the system prompt."""
    messages: tuple[int, ...] = ()
    """Exact hashes of the input messages, system prompt first, so that prefixes can be compared."""
    filled: dict[str, int] = {}
    """Characters of input by source: `system`, `user`, `assistant`, `tool:<name>`, `tool_definitions`."""
    requests: tuple[ToolRequest, ...] = ()
    """Tool calls in a model's reply."""
    returns: tuple[ToolReturn, ...] = ()
    """Tool results in the input since the last assistant message."""


class Step(Row, kw_only=True, gc=False, array_like=True):
    """Steps are many, so in JSON and in memory they go without their fields' names."""

    json_fields = ("content",)

    trace_id: str
    span_id: str
    parent_span_id: str = ""
    parent_remote: bool = False
    trace_state: str = ""
    name: str = ""
    kind: StepKind = StepKind.OTHER
    dialect: str = ""
    instrumentation: str = ""
    """The name of the scope that recorded it. Two of them can record one call."""
    started_at: int = 0
    ended_at: int = 0
    """Both times are plausible and in order; the arrival time stands in for ones that were not."""
    sent_start: int = 0
    sent_end: int = 0
    """The times as sent, if both were set and neither was plausible. They may be from a wrong clock."""
    received_at: int = 0
    """When a collector received the span. It is 0 for a log event, and where it was not recorded."""
    agent: str = ""
    session_id: str = ""
    labels: dict[str, str] = {}
    """Dimensions and labels read from the span's attributes."""
    resource_labels: dict[str, str] = {}
    """The same, read from its resource."""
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
    """Cached tokens included."""
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    max_output_tokens: int | None = None
    max_steps: int | None = None
    """An agent's step limit, where its span states one."""
    finish_reason: str = ""
    """`stop`, `tool_calls`, `length`, `context_window`, `content_filter`, `step_limit`, or as sent."""
    compacted: bool | None = None
    malformed: bool | None = None
    """Whether structured output failed to parse; None where none was expected or seen."""
    tool: str = ""
    tool_call_id: str = ""
    batch_id: str = ""
    content: Content | None = None
    """It must stay last: in a row without names, the JSON fields follow the others."""
