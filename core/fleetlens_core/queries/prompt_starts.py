"""The `prompt_starts` table: when each prompt to a coding agent began, and which trace its run has."""

from collections.abc import Iterable, Sequence

from fleetlens_core.model import Row
from fleetlens_core.model.step import TraceSource
from fleetlens_core.store import Store, in_chunks

_MAX_PER_SESSION = 200  # the events of one batch seldom belong to more than a session's last two prompts
_SESSIONS_PER_QUERY = 400  # a session's id can be 256 characters long


class PromptStart(Row, kw_only=True):
    session_id: str
    started_at: int
    trace_id: str
    span_id: str
    trace_source: TraceSource


def insert_prompt_starts(store: Store, starts: Sequence[PromptStart]) -> None:
    """A repeated row does no harm."""
    store.insert("prompt_starts", starts)


def latest_prompt_starts(store: Store, session_ids: Iterable[str], until: int) -> list[PromptStart]:
    clauses = (
        "FROM prompt_starts WHERE session_id IN {ids:Array(String)} AND started_at <= {until:Int64}"
        f" ORDER BY started_at DESC LIMIT {_MAX_PER_SESSION} BY session_id"
    )
    chunks = in_chunks(session_ids, _SESSIONS_PER_QUERY)
    return [row for ids in chunks for row in store.select(PromptStart, clauses, {"ids": ids, "until": until})]
