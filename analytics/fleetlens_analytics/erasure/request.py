"""A request to erase, carried out in rounds.

No one deletion is enough: the tracker may be about to write a summary, the sweep may be copying spans,
a spool may hold a backlog, and the agent may still be running. So each trace is first marked with a
note, which makes analytics forget it, and the request is repeated at growing intervals.
"""

import secrets
from enum import StrEnum

from fleetlens_analytics.erasure.tables import delete_marked, unmarked_traces
from fleetlens_core.clock import SECOND, nanoseconds
from fleetlens_core.model import Row
from fleetlens_core.model.note import ERASED, Note
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, Values
from fleetlens_core.store.feeds import LOOKBACK, Stream, write_batch

TRACES_PER_ROUND = 20_000
"""The tracker reads a round's notes as one batch."""

_FIRST_PAUSE = 10 * SECOND  # several of the tracker's ticks, so that it has read the notes


class Target(StrEnum):
    TRACE = "trace_id"
    SESSION = "session_id"
    TENANT = "tenant"


class Erasure(Row, kw_only=True):
    id: str
    target: Target
    value: str
    """Emptied after the last round, as it may itself be personal."""
    requested_at: int
    searched_until: int = 0
    """Rows inserted before this have been searched for its traces."""
    due_at: int | None = 0
    """When the next round is, or None after the last."""
    done_at: int | None = None
    """When a round first left nothing behind."""
    traces: int = 0
    version: int = 0


def request_erasure(store: Store, target: Target, value: str) -> Erasure:
    """Durable on return: the job carries it out if nobody else does."""
    now = store.clock.now()
    erasure = Erasure(
        id=secrets.token_hex(16), target=target, value=value, requested_at=now, due_at=now + _FIRST_PAUSE
    )
    store.insert("erasures", [erasure])
    return erasure


def find_erasure(store: Store, erasure_id: str, limits: Values = None) -> Erasure | None:
    found = store.select(Erasure, "FROM erasures FINAL WHERE id = {id:String}", {"id": erasure_id}, limits)
    return found[0] if found else None


def run_round(store: Store, settings: Settings, erasure: Erasure) -> None:
    """Mark the next traces, delete all that is marked, and record when to look again. Safe to repeat."""
    now = store.now()
    found = unmarked_traces(
        store,
        erasure.id,
        erasure.target.value,
        erasure.value,
        begun_by=erasure.requested_at,
        inserted_after=erasure.searched_until - LOOKBACK,
        most=TRACES_PER_ROUND,
    )
    notes = [Note(trace_id=trace_id, kind=ERASED, key=erasure.id) for trace_id in found]
    write_batch(store, Stream.SPANS, "notes", notes)
    tenant = erasure.value if erasure.target is Target.TENANT else None
    erasure.traces = delete_marked(store, erasure.id, tenant=tenant, begun_by=erasure.requested_at)
    age = now - erasure.requested_at
    if len(found) == TRACES_PER_ROUND:
        erasure.due_at = now
    else:
        erasure.searched_until = now
        erasure.done_at = erasure.done_at or now
        erasure.due_at = now + max(age, _FIRST_PAUSE)
        if age >= nanoseconds(settings.retention.steps):
            erasure.due_at, erasure.value = None, ""
    erasure.version += 1
    store.insert("erasures", [erasure])
