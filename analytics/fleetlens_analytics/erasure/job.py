"""Carries out erasure requests, in rounds.

Deleting once is not enough. The tracker may be about to write a summary, the sweep may be copying spans, a
collector may have a backlog, and the agent may still be running. So a round first marks each trace with a
note, which makes analytics forget the trace, and then deletes its rows. Rounds repeat at growing intervals
until `retention.steps` has passed.
"""

import secrets

from fleetlens_core.clock import SECOND, nanoseconds
from fleetlens_core.model.erasure import Erasure, Target
from fleetlens_core.model.note import ERASED, Note
from fleetlens_core.queries.erasures import (
    count_skipped,
    delete_marked_traces,
    next_due_erasure,
    save_erasure,
    unmarked_traces,
)
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import LOOKBACK

TRACES_PER_ROUND = 20_000
"""A round is limited because the tracker reads all its notes as one batch."""

_FIRST_PAUSE = 10 * SECOND  # several of the tracker's ticks, so that it has read the notes


class Eraser:
    """Runs the rounds that are due. The API runs an erasure's first round itself.

    It reads `erasures`, writes `erasures` and `notes`, and deletes from every table that has trace ids.
    It holds nothing in memory.
    """

    name = "erasure"
    interval = 30.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store

    def tick(self) -> bool:
        erasure = next_due_erasure(self._store, self._store.now())
        if erasure:
            run_round(self._store, self._settings, erasure)
        return erasure is not None


def request_erasure(store: Store, target: Target, value: str) -> Erasure:
    """Store a new request. The job carries it out even if the caller never runs a round."""
    now = store.clock.now()
    erasure = Erasure(
        id=secrets.token_hex(16),
        target=target,
        value=value,
        requested_at=now,
        within=store.within,
        due_at=now + _FIRST_PAUSE,
    )
    save_erasure(store, erasure)
    return erasure


def run_round(store: Store, settings: Settings, erasure: Erasure) -> None:
    """Mark more traces, delete all marked traces, and schedule the next round. This is safe to repeat."""
    now = store.now()
    found = unmarked_traces(
        store, erasure, inserted_after=erasure.searched_until - LOOKBACK, limit=TRACES_PER_ROUND
    )
    publish_notes(store, [Note(trace_id=trace_id, kind=ERASED, key=erasure.id) for trace_id in found])
    erasure.traces = delete_marked_traces(store, erasure)
    if not erasure.searched_until:
        erasure.skipped = count_skipped(store, erasure)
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
    save_erasure(store, erasure)
