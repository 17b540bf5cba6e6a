"""The summary of a trace."""

from enum import StrEnum
from typing import Any

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.score import Source


class State(StrEnum):
    OPEN = "open"
    COMPLETE = "complete"
    INCOMPLETE = "incomplete"


class Outcome(StrEnum):
    OK = "ok"
    FAILED = "failed"
    UNKNOWN = "unknown"


class RunScore(msgspec.Struct, kw_only=True, gc=False):
    """One source's current score of a run under one name."""

    name: str
    source: Source
    value: float | None
    """As sent."""
    label: str
    quality: float | None
    """From 0 to 1, higher is better; None where the scale or the label is not known."""
    failing: bool
    scored_at: int


class Run(Row, kw_only=True):
    """Every trace has one, but only those with `is_run` are analysed and shown as runs."""

    json_fields = ("score_details", "details")

    trace_id: str
    is_run: bool = False
    name: str = ""
    agent: str = ""
    """The service, until the agent is known."""
    service: str = ""
    model: str = ""
    session_id: str = ""
    dimensions: dict[str, str] = {}
    """Every known dimension, `agent`, `service` and `model` included."""
    labels: dict[str, str] = {}
    trace_state: str = ""
    started_at: int = 0
    ended_at: int = 0
    has_root: bool = False
    spans: int = 0
    orphans: int = 0
    llm_calls: int = 0
    failed_llm_calls: int = 0
    tool_calls: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    peak_context_tokens: int | None = None
    cost_usd: float | None = None
    outcome: Outcome = Outcome.UNKNOWN
    failure: str = ""
    """The error class that failed the run."""
    scores: dict[str, float] = {}
    """Quality by name: a grader's where there is one, else the agent's."""
    failing_score: bool = False
    score_details: list[RunScore] = []
    gaps: list[str] = []
    """What the spans did not show, for the coverage report."""
    measures: dict[str, float] = {}
    """Further numbers by name, such as `truncated` or `context_share`. Absent means unknown."""
    details: dict[str, Any] = {}
    """Each detector's live verdict, under its name."""
    finding_ids: list[str] = []
    finding_kinds: list[str] = []

    state: State = State.OPEN
    first_seen: int = 0
    """When its first span reached the store. It never changes, so tables are keyed on it."""
    last_seen: int = 0
    """When its latest new span reached the store."""
    first_closed: int = 0
    """When it first stopped being open, or 0. Reopening does not change it."""
    first_batch: str = ""
    last_batch: str = ""
    """The range of batch ids that holds its steps."""
    version: int = 0
    """Grows with the facts examined, so that a replica which knows less cannot overwrite it."""
    batch_id: str = ""
