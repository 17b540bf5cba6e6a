"""The summaries that the session linker reads, to follow a conversation across a session's traces."""

from collections.abc import Iterable

import msgspec

from fleetlens_core.clock import HOUR
from fleetlens_core.model import Row
from fleetlens_core.queries.summaries import LATEST_REVISION, SINCE_HOUR
from fleetlens_core.store import Store, in_chunks

_SESSIONS_PER_QUERY = 200


class SessionThread(msgspec.Struct):
    agent: str
    model: str
    recent_prompts: list[int]


class _Context(msgspec.Struct):
    threads: list[SessionThread]


class _Details(msgspec.Struct):
    context: _Context | None = None


class SessionRun(Row, kw_only=True):
    json_fields = ("details",)

    trace_id: str
    service: str
    tenant: str = ""
    session_id: str
    started_at: int
    ended_at: int
    details: _Details = msgspec.field(default_factory=_Details)

    @property
    def threads(self) -> list[SessionThread]:
        """The threads in the context detector's verdict, worst and fullest first."""
        return self.details.context.threads if self.details.context else []


def runs_of_sessions(
    store: Store, session_ids: Iterable[str], since: int, limit_each: int
) -> list[SessionRun]:
    """Return each session's latest runs, in no particular order."""
    clauses = (
        f"FROM (SELECT *, dimensions['tenant'] AS tenant FROM summaries"
        f" WHERE {SINCE_HOUR} AND session_id IN {{ids:Array(String)}}"
        f" {LATEST_REVISION}) ORDER BY started_at DESC LIMIT {limit_each:d} BY tenant, session_id"
    )
    return [
        run
        for ids in in_chunks(session_ids, _SESSIONS_PER_QUERY)
        for run in store.select(SessionRun, clauses, {"hour": since // HOUR, "ids": ids})
    ]
