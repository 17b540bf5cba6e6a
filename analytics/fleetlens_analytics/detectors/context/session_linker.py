"""The job that lets the context detector follow a conversation across the traces of a session."""

import zlib
from collections import defaultdict
from typing import TypeVar

import msgspec
import polars as pl

from fleetlens_analytics.detectors.context.sessions import (
    EARLIER_THREADS,
    RECENT_PROMPTS,
    EarlierThreads,
    RecentPrompts,
)
from fleetlens_analytics.new_runs.reader import RunReader
from fleetlens_core.clock import DAY
from fleetlens_core.model.note import Note
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.queries.summaries.sessions import SessionRun, runs_of_sessions
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

T = TypeVar("T")

# Each note costs a revision of its run, so a session is followed only after it fills this share of a window.
_FOLLOW_FROM_SHARE = 0.25
_LOOKBACK = DAY
_TRACES_PER_SESSION = 4 * RECENT_PROMPTS
_MAX_REMEMBERED = 50_000


class SessionLinker:
    """Reads run summaries, and writes a note to each run with the prompt sizes of its session's earlier runs.

    In memory it holds the ids of the sessions that it follows, and a checksum of each run's last note.
    """

    name = "sessions"
    interval = 2.0

    def __init__(self, settings: Settings, store: Store, reader: RunReader | None = None) -> None:
        self._store = store
        # After an upgrade, continue where the earlier job "context" stopped, and do not read the history.
        self._feed = (reader or RunReader(store)).feed(self.name, _in_sessions, renamed_from="context")
        self._followed: dict[str, str] = {}
        """For each session that is followed: the id of its only trace, or "" if it may have several."""
        self._note_checksums: dict[str, int] = {}

    def tick(self) -> bool:
        if batches := self._feed.poll():
            self._link(self._changed_sessions(self._feed.rows(batches)))
        self._feed.commit()
        return self._feed.behind

    def _changed_sessions(self, rows: pl.DataFrame) -> list[str]:
        """Return the followed sessions that may need a note. A session with one trace needs none."""
        followed = self._followed
        for session_id in rows.filter("is_full")["session_id"].unique():
            _remember(followed, session_id, followed.get(session_id, ""))
        if not followed:
            return []
        pairs = zip(rows["session_id"].to_list(), rows["trace_id"].to_list(), strict=True)
        return list({session: None for session, trace in pairs if followed.get(session, trace) != trace})

    def _link(self, session_ids: list[str]) -> None:
        since = max(0, self._store.clock.now() - _LOOKBACK)
        runs = runs_of_sessions(self._store, session_ids, since, _TRACES_PER_SESSION)
        traces: dict[str, str] = {}
        for run in runs:
            traces[run.session_id] = "" if run.session_id in traces else run.trace_id
        sessions: dict[tuple[str, str, str], list[SessionRun]] = defaultdict(list)
        for run in sorted(runs, key=lambda run: (run.started_at, run.trace_id)):
            if run.threads:
                sessions[run.service, run.tenant, run.session_id].append(run)
        notes = [note for session in sessions.values() for note in _notes_for(session)]
        changed = [note for note in notes if self._note_checksums.get(note.trace_id) != _checksum(note)]
        if changed:
            publish_notes(self._store, changed)
        for note in changed:
            _remember(self._note_checksums, note.trace_id, _checksum(note))
        self._followed |= traces


def _in_sessions(rows: pl.DataFrame) -> pl.DataFrame:
    is_full = pl.col("context_share") >= _FOLLOW_FROM_SHARE
    rows = rows.select("batch_id", "session_id", "trace_id", "is_run", is_full=is_full)
    return rows.filter("is_run", pl.col("session_id") != "").drop("is_run")


def _notes_for(session: list[SessionRun]) -> list[Note]:
    """Return a note for each run that continues earlier runs. `session` is in order of start."""
    notes = []
    # If only the end of a long session was read, its oldest runs keep the notes that they already have.
    first = RECENT_PROMPTS if len(session) >= _TRACES_PER_SESSION else 1
    for index in range(first, len(session)):
        run = session[index]
        tails = [
            tail
            for earlier in session[max(0, index - RECENT_PROMPTS) : index]
            if earlier.ended_at <= run.started_at  # traces that overlap are separate conversations
            for tail in _tails(earlier)
        ]
        if tails:
            value = msgspec.to_builtins(EarlierThreads(tails))
            notes.append(Note(trace_id=run.trace_id, kind=EARLIER_THREADS, value=value))
    return notes


def _tails(run: SessionRun) -> list[RecentPrompts]:
    """Return the last prompt sizes of the fullest thread of each agent and model."""
    tails: dict[tuple[str, str], RecentPrompts] = {}
    for thread in run.threads:
        if thread.recent_prompts:
            tail = RecentPrompts(agent=thread.agent, model=thread.model, prompts=thread.recent_prompts)
            tails.setdefault((thread.agent, thread.model), tail)
    return list(tails.values())


def _checksum(note: Note) -> int:
    return zlib.crc32(msgspec.json.encode(note.value))


def _remember(cache: dict[str, T], key: str, value: T) -> None:
    """Set a value. If the cache is then too large, drop the value that was set longest ago."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > _MAX_REMEMBERED:
        del cache[next(iter(cache))]
