"""The summary of a trace: one row with its identity, counts, outcome and scores."""

from enum import StrEnum
from typing import Any

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.certainty import Bound
from fleetlens_core.model.owners import Owners
from fleetlens_core.model.score import Source

REMOTE_PARENTS = "remote_parents"
"""The key in `Run.details` that says, for each remotely called service, whether the caller's span arrived."""
CLOCK_OFFSET = "clock_offset_seconds:"
"""This prefix and a service's name make the key in `Run.measures` of that service's clock offset."""


class State(StrEnum):
    OPEN = "open"
    """More spans may arrive."""
    COMPLETE = "complete"
    """Closed, with a root span and no missing parents."""
    INCOMPLETE = "incomplete"
    """Closed, but the root span or a parent never arrived."""


class Outcome(StrEnum):
    OK = "ok"
    FAILED = "failed"
    UNKNOWN = "unknown"


class RunScore(msgspec.Struct, kw_only=True, gc=False):
    """A run's current score, for one score name and one source."""

    name: str
    source: Source
    value: float | None
    """The value on the sender's own scale."""
    label: str
    quality: float | None
    """From 0 to 1, where higher is better. None if the scale or the label is not known."""
    failing: bool
    scored_at: int
    reason: str = ""
    """A judge's reason, redacted. It is text from a model."""
    chance: float | None = None
    """The run's chance of being chosen, if a judge gave the score."""


class Run(Row, kw_only=True):
    """The summary of one trace: a row of the `summaries` table.

    Despite the class's name, every trace has one, even a trace of plain HTTP or database spans. `is_run` says
    whether the trace is a run, which means that it has a GenAI span. Only runs are analysed and shown in the
    list of runs. The other traces need a summary so that they can be sampled and stored.
    """

    json_fields = ("score_details", "details")

    trace_id: str
    is_run: bool = False
    """The trace has a GenAI span."""
    name: str = ""
    agent: str = ""
    """The service's name is used until a span names the agent."""
    service: str = ""
    model: str = ""
    session_id: str = ""
    user_id: str = ""
    """The end user."""
    dimensions: dict[str, str] = {}
    """Every known dimension, `agent`, `service` and `model` included."""
    labels: dict[str, str] = {}
    owners: Owners = {}
    trace_state: str = ""
    started_at: int = 0
    ended_at: int = 0
    has_root: bool = False
    spans: int = 0
    orphans: int = 0
    """The number of spans whose parent has not arrived."""
    llm_calls: int = 0
    """The successful calls that have a span. Read `known_llm_calls` for how many the run made."""
    failed_llm_calls: int = 0
    tool_calls: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    peak_context_tokens: int | None = None
    cost_usd: float | None = None
    bounds: dict[str, str] = {}
    """The `Bound` of each of the figures above that is not exact."""
    doubts: list[str] = []
    """The reasons for `bounds`. Each is a `Doubt`."""
    outcome: Outcome = Outcome.UNKNOWN
    failure: str = ""
    """The error class that failed the run."""
    tools: list[str] = []
    """The names of the tools that the run called."""
    errors: list[str] = []
    """The classes and types of the errors in any of the run's steps, whether or not the run recovered."""
    scores: dict[str, float] = {}
    """The quality for each score name. A judge's score overrides a grader's, which overrides the agent's."""
    failing_score: bool = False
    score_details: list[RunScore] = []
    gaps: list[str] = []
    """What the spans did not show, for the coverage report."""
    gap_sources: dict[str, str] = {}
    """For the gaps that a switch may close: the instrumentation scope of the spans that have the gap."""
    services: list[str] = []
    """The services that sent the trace's spans."""
    measures: dict[str, float] = {}
    """Further numbers by name, such as `truncated` or `context_share`. Absent means unknown."""
    details: dict[str, Any] = {}
    """Each detector's current view of the run, under the detector's name."""
    finding_ids: list[str] = []
    finding_kinds: list[str] = []

    state: State = State.OPEN
    first_seen: int = 0
    """When the trace's first span reached the store. It never changes, so tables are keyed on it."""
    last_seen: int = 0
    """When the latest new span reached the store."""
    first_closed: int = 0
    """When the trace was first closed, or 0. Reopening the trace does not change this."""
    first_batch: str = ""
    last_batch: str = ""
    """The range of batch ids that holds the trace's steps."""
    version: int = 0
    """The row with the highest version is the current summary. The version grows with the number of steps,
    scores and notes seen, so a replica that has seen fewer cannot overwrite a more complete summary."""
    batch_id: str = ""

    @property
    def known_llm_calls(self) -> int | None:
        """None if the spans have only totals. The stored column was released without a null."""
        return None if self.bounds.get("llm_calls") == Bound.UNKNOWN else self.llm_calls


class Spending(Row, kw_only=True):
    """The fields of a summary that budgets are estimated from."""

    llm_calls: int
    bounds: dict[str, str]
    tool_calls: int | None
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    started_at: int
    ended_at: int
    has_root: bool
    measures: dict[str, float]
    finding_kinds: list[str]
