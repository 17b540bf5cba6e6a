"""The `Convention` class: a table that says which span attributes hold each fact."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property

from fleetlens_core.model.step import LoggedAs, StepKind

ANY_OTHER_VALUE = "*"
"""In `Convention.kinds`, this matches every value that is not listed."""

SPAN_NAME = "span name"
"""In a coding agent's `Convention.kinds`, this stands for the span's name, as if that were an attribute."""


class Fact(StrEnum):
    """Something that Fleetlens reads from a span, whichever attribute the vendor puts it in."""

    AGENT = auto()
    SESSION_ID = auto()
    USER_ID = auto()
    """The end user, for whom the agent works."""
    GRAPH_NODE = auto()
    """The node of a graph, such as LangGraph's, in which the span ran."""
    THREAD = auto()
    """The sub-agent or the side task that made a call, where no span above the call shows it."""
    OPERATION = auto()
    """The sender's own word for what the span did, where senders may invent such words."""
    MODEL = auto()
    """The model that was requested."""
    RESPONSE_MODEL = auto()
    """The model that answered."""
    PROVIDER = auto()
    RESPONSE_ID = auto()
    FINISH_REASON = auto()
    COMPACTED = auto()
    """Whether the conversation was shortened to fit the context window."""
    MAX_STEPS = auto()
    OUTPUT_TYPE = auto()
    """The requested format of the reply, such as `json`."""
    TOOL = auto()
    TOOL_CALL_ID = auto()

    INPUT_TOKENS = auto()
    UNCACHED_TOKENS = auto()
    """Use this instead of `INPUT_TOKENS` if the vendor's input count leaves out cached tokens."""
    OUTPUT_TOKENS = auto()
    REASONING_TOKENS = auto()
    UNCOUNTED_REASONING_TOKENS = auto()
    """Use this instead of `REASONING_TOKENS` if the vendor's output count always leaves them out."""
    HOSTED_TOOL_TOKENS = auto()
    """Input from the provider's own tools, such as web search, that the input count leaves out."""
    TOTAL_TOKENS = auto()
    CACHE_READ_TOKENS = auto()
    CACHE_WRITE_TOKENS = auto()
    HOUR_CACHE_WRITE_TOKENS = auto()
    """The part of the cache write that is kept for an hour."""
    MAX_OUTPUT_TOKENS = auto()
    WINDOW_TOKENS = auto()
    """The size of the model's context window."""
    SERVICE_TIER = auto()
    STATED_COST = auto()
    """The cost in US dollars. Do not list an attribute in credits or another currency."""

    LOGGED_AS = auto()
    TRACE_SOURCE = auto()
    """The collector writes these two on the spans that it makes from log events."""

    STATUS = auto()
    """A word such as `error`, for vendors that report failures in an attribute and not in the span status."""
    SUCCEEDED = auto()
    """`true` or `false`, for vendors that report failures in that way."""
    ERROR_TYPE = auto()
    ERROR_MESSAGE = auto()
    HTTP_STATUS = auto()

    INPUT = auto()
    OUTPUT = auto()
    SYSTEM = auto()
    """The system prompt, if it is sent separately from the input messages."""
    TOOL_DEFINITIONS = auto()
    TOOL_REQUESTS = auto()
    """The tool calls in a model's reply, if they are sent separately from the reply's text."""
    ARGUMENTS = auto()
    RESULT = auto()


CONTENT_FACTS = (
    Fact.INPUT,
    Fact.OUTPUT,
    Fact.SYSTEM,
    Fact.TOOL_DEFINITIONS,
    Fact.TOOL_REQUESTS,
    Fact.ARGUMENTS,
    Fact.RESULT,
)
"""The facts that hold what users, models and tools said."""


@dataclass(frozen=True)
class JsonField:
    """A value inside an attribute that holds JSON."""

    key: str
    """The attribute's name."""
    path: str
    """A JSONPath, such as `$.usage.input`."""


Attribute = str | JsonField


@dataclass(frozen=True)
class AgentEvent:
    """A log event of a coding agent that becomes a span, with the same name and attributes."""

    logged_as: LoggedAs
    needs: tuple[str, ...] = ()
    """If set, the event counts only when one of these attributes has a value other than 0."""


@dataclass(frozen=True, kw_only=True)
class CodingAgent:
    """How to recognise a coding agent's spans, and which of its log events to read."""

    scopes: tuple[str, ...]
    """The agent's instrumentation scopes. A scope may go on after a dot."""
    events: Mapping[str, AgentEvent] = field(default_factory=dict)
    span_prefix: str = ""
    """If set, a span whose name starts with this is the agent's, whatever its scope."""
    session_id: str = ""
    """The attribute of an event that names its session."""
    prompt_id: str = ""
    """The attribute of an event that names the user's prompt that it belongs to."""
    prompt_id_is_exact: bool = False
    """True if every event of a prompt has the same id, and no other event has it."""
    request_events: Mapping[str, str] = field(default_factory=dict)
    """Events that add a model's input to the span that they name, and the attribute that holds it."""
    events_know_more: bool = False
    """If events and spans record a prompt in separate traces, True counts the events, and False the spans."""
    span_events: tuple[str, ...] = ()
    """Span events whose attributes are read as if they were the span's."""
    ignored_attributes: tuple[str, ...] = ()
    """Standard attributes that the agent uses for something else."""
    main_threads: tuple[str, ...] = ()
    """The starts of the values of `Fact.THREAD` that mean the conversation with the user."""
    vague_errors: tuple[str, ...] = ()
    """Error types and messages that are the same whatever went wrong, so that two prove no repeat."""

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches a span of this agent, written as its scope, a line break and its name."""
        names = [f"{re.escape(name)}$" for name in self.events]
        names += [re.escape(self.span_prefix)] if self.span_prefix else []
        scopes = "|".join(map(re.escape, self.scopes))
        return re.compile("|".join([rf"^({scopes})[.\n]", *(rf"\n{name}" for name in names)]))

    def sent(self, span_name: str, scope_name: str) -> bool:
        return bool(self.pattern.search(f"{scope_name}\n{span_name}"))


@dataclass(frozen=True, kw_only=True)
class Convention:
    """One vendor's attribute names. Real spans mix conventions, so all of them are tried on every span."""

    name: str
    """One word, without spaces. It is stored with each step whose kind this convention decided."""
    kinds: Mapping[str, Mapping[str, StepKind]]
    """How to tell what a span is, as {attribute: {value in lower case: kind}}."""
    facts: Mapping[Fact, tuple[Attribute, ...]]
    """The attributes that may hold each fact. The first one that the span has is used."""
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The vendor's attributes for the dimensions and labels that `model/dimensions.py` names."""
    metadata: tuple[str, ...] = ()
    """Where the vendor puts the user's own metadata: attributes that hold JSON, or prefixes ending in `.`."""
    usage_attributes: tuple[str, ...] = ()
    """Attributes that may hold a provider's usage object, or part of one. See `usage.py`."""
    input_prefix: str | None = None
    output_prefix: str | None = None
    """For vendors that flatten messages into attributes named `<prefix><index>.<field>`."""
    tools_prefix: str | None = None
    """For vendors that flatten tool definitions in the same way."""
    safe_attributes: tuple[str, ...] = ()
    """Further attributes that never hold content, and are stored even if `redaction.store_content` is false.

    A final `*` matches any ending. The attributes above that hold names, ids and counts need not be
    repeated, except for the attribute of a `JsonField`, whose other fields might hold content.
    """
    has_custom_operations: bool = False
    """True if senders may invent values for the attributes in `kinds`.

    A span with an unlisted value then counts as a model call if it has usage, and a model or a response id.
    """
    has_generic_span_names: bool = False
    """True if agent spans are named after the SDK's functions, so that a span's name is not an agent's."""
    coding_agent: CodingAgent | None = None
    """If set, the convention applies only to that agent's spans, so its names may be words like `model`."""
