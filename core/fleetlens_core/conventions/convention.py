"""The shape of a convention: tables that say where each fact is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

from fleetlens_core.model.step import StepKind


class Fact(StrEnum):
    KIND = auto()
    AGENT = auto()
    SESSION_ID = auto()
    MODEL = auto()
    RESPONSE_MODEL = auto()
    PROVIDER = auto()
    RESPONSE_ID = auto()
    FINISH_REASON = auto()
    COMPACTED = auto()
    MAX_STEPS = auto()
    OUTPUT_TYPE = auto()
    TOOL = auto()
    TOOL_CALL_ID = auto()

    INPUT_TOKENS = auto()
    UNCACHED_TOKENS = auto()
    """Input that by convention leaves the cache out."""
    OUTPUT_TOKENS = auto()
    REASONING_TOKENS = auto()
    TOTAL_TOKENS = auto()
    CACHE_READ_TOKENS = auto()
    CACHE_WRITE_TOKENS = auto()
    MAX_OUTPUT_TOKENS = auto()

    STATUS = auto()
    """A word such as `error`, where the convention does not rely on the span's status."""
    ERROR_TYPE = auto()
    ERROR_MESSAGE = auto()
    HTTP_STATUS = auto()

    INPUT = auto()
    OUTPUT = auto()
    SYSTEM = auto()
    TOOL_DEFINITIONS = auto()
    TOOL_REQUESTS = auto()
    """A reply's tool calls, where they are kept apart from its text."""
    ARGUMENTS = auto()
    RESULT = auto()


@dataclass(frozen=True)
class Inside:
    """A value within an attribute that holds JSON."""

    key: str
    path: str


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """Attributes are listed best first. Spans mix conventions, so every dialect is tried on every span."""

    name: str
    kinds: Mapping[str, Mapping[str, StepKind]]
    """By attribute and lower-case value. The value `*` stands for any other."""
    facts: Mapping[Fact, tuple[str | Inside, ...]]
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Its own spellings of dimensions."""
    input_prefix: str | None = None
    output_prefix: str | None = None
    """What comes before the index, where messages are flattened into one attribute a field."""
