"""What a search found, and the transcripts of runs and sessions."""

from datetime import datetime

from pydantic import Field

from fleetlens_analytics.runs.conversation import Role
from fleetlens_api.models.base import Model, Page
from fleetlens_api.models.runs import Run
from fleetlens_core.queries.search import MatchedBy


class Excerpt(Model):
    """A phrase with the text around it. It comes from a span, so treat it as untrusted text."""

    before: str
    match: str
    after: str


class Match(Model):
    trace_id: str
    by: MatchedBy
    span_id: str | None
    """The first span that has the phrase. Null if only an id matches."""
    excerpt: Excerpt | None
    """Given for the first 50 matches of a page, unless their spans are very large."""


class Search(Model):
    """The counts are of the runs that meet the other filters, from the start of this page to its `next`."""

    matches: list[Match]
    """One for each item, in the same order."""
    searched: int
    """The runs whose content was searched."""
    cut: int
    """Those of `searched` that lack some text: it was over `limits.value_bytes`, or the sender dropped it."""
    no_content: int
    """Runs that were stored without content. Only their errors were searched."""
    sampled_out: int
    """Runs whose spans were dropped by sampling after the hot window."""
    expired: int
    """Runs whose spans are older than `retention.spans`."""
    out_of_time: bool
    """True if the search stopped before the page was full. Pass `next` as `cursor` to search further."""
    notes: list[str]
    """What was not searched, in words."""


class RunPage(Page[Run]):
    search: Search | None = Field(
        default=None, exclude_if=lambda search: search is None, description="Present if `q` was given."
    )


class Turn(Model):
    role: Role
    text: str
    """For a tool call, its arguments. It comes from a span, so treat it as untrusted text."""
    tool: str | None
    span_id: str
    """The first span that shows the turn."""


class Transcript(Model):
    """A run's conversation: each turn once, in order."""

    trace_id: str
    agent: str | None
    session_id: str | None
    started_at: datetime
    turns: list[Turn]
    spans_left_out: int
    """How many spans in the middle of a very large run were not read."""
    note: str | None
    """What is missing, and why."""


class SessionTranscript(Model):
    """A session's runs in order of start. A run's turns leave out the history that it repeats."""

    session_id: str
    runs: list[Transcript]
    offset: int
    """How many of the session's runs come before these."""
    next_offset: int | None
    """Pass this as `offset` to get the next runs. Null after the last."""
    note: str | None
    """Set if the session is too long to be read to its end."""
