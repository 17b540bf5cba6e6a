"""The job that finds a user who repeats a request in the next trace of their session."""

from itertools import pairwise
from operator import attrgetter
from typing import Any

import msgspec
import polars as pl

from fleetlens_analytics.new_runs.memory import HandledRows, SessionMemory
from fleetlens_analytics.new_runs.reader import RunReader, latest_revisions
from fleetlens_analytics.symptoms.user_turns import REPEATS_EARLIER_TRACE
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.digest import Digest, repeats
from fleetlens_core.model.note import Note
from fleetlens_core.model.symptom import Request, Symptom
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MAX_PAUSE = 15 * MINUTE  # after a longer pause, the user may simply want a fresh answer
_RUNS_PER_SESSION = 4  # runs may be summarised out of order


_START = attrgetter("started_at")
_decode_request = msgspec.json.Decoder(Request).decode


class _Run(msgspec.Struct, array_like=True, gc=False):
    trace_id: str
    started_at: int
    ended_at: int
    repeated: bool
    """The run has the symptom `user_repeated`, or a note that will give it."""
    answered: bool
    message: Digest


class RepeatedRequests:
    """Reads run summaries, and writes a note to each run that repeats its session's previous request.

    In memory it holds the digests of the last few requests of the latest sessions. A restart forgets
    them, so a repeat that spans a restart may be missed.
    """

    name = "repeated_requests"
    interval = 5.0

    def __init__(self, settings: Settings, store: Store, reader: RunReader | None = None) -> None:
        self._store = store
        is_on = Symptom.USER_REPEATED in settings.symptoms.names
        self._feed = (reader or RunReader(store)).feed(self.name, _in_sessions) if is_on else None
        self._handled = HandledRows()
        self._sessions = SessionMemory(list[_Run])
        """Each session's latest runs, in order of start."""
        self._unsent: list[str] = []

    def tick(self) -> bool:
        if self._feed is None:
            return False
        if batches := self._feed.poll():
            rows = latest_revisions(self._feed.rows(batches)).filter(pl.col("request") != "")
            rows, now = self._handled.leave_out(rows), self._store.clock.now()
            for row in rows.sort("started_at", "trace_id").iter_rows():
                self._add(row)
            self._handled.add(rows, now)
            self._sessions.trim(now)
        if self._unsent:
            publish_notes(
                self._store, [Note(trace_id=each, kind=REPEATS_EARLIER_TRACE) for each in self._unsent]
            )
            self._unsent = []
        self._feed.commit()
        return self._feed.behind

    def _add(self, row: tuple[Any, ...]) -> None:
        trace_id, started_at, ended_at, repeated, as_json, *names = row
        request = _decode_request(as_json)
        run = _Run(trace_id, started_at, ended_at, repeated, request.answered, request.message)
        key = *names, request.system
        runs = self._sessions.get(key) or []
        place = next((n for n, each in enumerate(runs) if each.trace_id == trace_id), len(runs))
        run.repeated |= place < len(runs) and runs[place].repeated
        runs[place : place + 1] = [run]
        runs = sorted(runs, key=_START)[-_RUNS_PER_SESSION:]
        for earlier, later in pairwise(runs):
            # The other pairs have been compared before.
            if (earlier is run or later is run) and _is_new_repeat(earlier, later):
                later.repeated = True
                self._unsent.append(later.trace_id)
        self._sessions.put(key, runs)


def _in_sessions(rows: pl.DataFrame) -> pl.DataFrame:
    own = "trace_id", "started_at", "ended_at", "repeated", "request"
    # Other agents and entry points of the session may be given the same message, such as a guardrail.
    key = "service", "tenant", "agent", "name", "session_id"
    return rows.select("batch_id", "version", *own, *key).filter(pl.col("session_id") != "")


def _is_new_repeat(earlier: _Run, later: _Run) -> bool:
    return (
        not later.repeated
        and earlier.answered  # otherwise this is a retry
        and 0 <= later.started_at - earlier.ended_at <= _MAX_PAUSE
        and repeats(earlier.message, later.message)
    )
