"""The job that finds a loop whose rounds are the separate traces of one session."""

import msgspec
import polars as pl

from fleetlens_analytics.detectors.loops.evidence import Evidence, Stall
from fleetlens_analytics.detectors.loops.old_words import says_something_new
from fleetlens_analytics.detectors.loops.repeats import repeat_limits
from fleetlens_analytics.detectors.loops.sessions import SESSION_LOOP, SessionLoop
from fleetlens_analytics.new_runs.memory import HandledRows, SessionMemory
from fleetlens_analytics.new_runs.reader import RunReader, latest_revisions
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.model.digest import hashes
from fleetlens_core.model.loop import SessionRound
from fleetlens_core.model.note import Note
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import LoopSettings
from fleetlens_core.store import Store

_RUNS_PER_ROUND = 4
_SENTENCE = 6  # words; a shorter answer may be a label, which many separate messages can share
_BACK_OFF = 2 * SECOND
_SCHEDULED = MINUTE  # a check that runs this seldom may be meant to find the same each time


_decode_round = msgspec.json.Decoder(SessionRound).decode


class SessionRun(msgspec.Struct, gc=False):
    trace_id: str
    service: str
    tenant: str
    session_id: str
    started_at: int
    ended_at: int
    round: SessionRound


class _Round(msgspec.Struct, array_like=True, gc=False):
    started_at: int
    ended_at: int
    did: SessionRound
    onset: int
    """The start of the first run that this one repeats, or its own start. It names a series of stalls."""


class _Session(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    rounds: list[_Round]
    evidence: dict[int, tuple[int, float, float]] = {}
    """The rounds, doubt and proof of each series that has stalled, by its onset."""
    suspected: str = ""
    """The id of the last run, if it has a note that the session's next run must take back."""


class SessionLoops:
    """Reads run summaries, and writes a note to each run that only repeats its session's earlier runs.

    In memory it holds a few hashes for the last runs of the latest sessions. After a restart, the count of a
    loop's rounds begins again.
    """

    name = "session_loops"
    interval = 5.0

    def __init__(self, settings: Settings, store: Store, reader: RunReader | None = None) -> None:
        self._store = store
        self._feed = (reader or RunReader(store)).feed(self.name, _in_sessions)
        self._handled = HandledRows()
        self._sessions = Sessions(settings.loops)

    def tick(self) -> bool:
        if batches := self._feed.poll():
            rows = latest_revisions(self._feed.rows(batches)).filter(pl.col("round") != "")
            rows, now = self._handled.leave_out(rows), self._store.clock.now()
            *facts, rounds = (column.to_list() for column in rows.sort("started_at", "trace_id"))
            for run in map(SessionRun, *facts, map(_decode_round, rounds)):
                self._sessions.add(run)
            self._handled.add(rows, now)
            self._sessions.memory.trim(now)
        if unsent := self._sessions.unsent:
            publish_notes(self._store, list(unsent.values()))
            unsent.clear()
        self._feed.commit()
        return self._feed.behind


def _in_sessions(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.select("batch_id", "version", *SessionRun.__struct_fields__).filter(
        pl.col("session_id") != ""
    )


class Sessions:
    """Takes each session's runs in order of start, and weighs those that repeat an earlier one."""

    def __init__(self, settings: LoopSettings) -> None:
        self._limits = repeat_limits(settings)
        self.memory = SessionMemory(_Session)
        self.unsent: dict[str, Note] = {}
        """The notes to write, by trace id."""

    def _note(self, trace_id: str, loop: SessionLoop) -> None:
        self.unsent[trace_id] = Note(trace_id=trace_id, kind=SESSION_LOOP, value=msgspec.to_builtins(loop))

    def add(self, run: SessionRun) -> None:
        key = run.service, run.tenant, run.session_id
        current = _Round(run.started_at, run.ended_at, run.round, onset=run.started_at)
        if (session := self.memory.get(key)) is None:
            self.memory.put(key, _Session([current]))
            return
        rounds, last = session.rounds, session.rounds[-1]
        if run.started_at < max(last.ended_at, last.started_at + 1):
            return  # a revision of a run that was counted, or work that is done in parallel
        if session.suspected:
            self._note(session.suspected, SessionLoop())
            session.suspected = ""
        earlier = next((each for each in reversed(rounds) if _repeats(run.round, each.did)), None)
        stall = _stall(run.round, run.started_at - last.ended_at) if earlier else None
        if not earlier and _says_nothing_new(run, rounds):
            earlier, stall = last, Stall.OLD_WORDS
        if earlier and stall:
            current.onset = earlier.onset
            self._add_stall(session, run.trace_id, current.onset, stall)
        else:
            session.evidence = {}
            for each in rounds:  # something new has happened since each of these
                each.onset = each.started_at
        session.rounds = [*rounds[1 - _RUNS_PER_ROUND :], current]
        self.memory.put(key, session)

    def _add_stall(self, session: _Session, trace_id: str, onset: int, stall: Stall) -> None:
        evidence = Evidence(self._limits)
        if onset in session.evidence:
            evidence.rounds, evidence.doubt, evidence.proof = session.evidence[onset]
        evidence.add(stall)
        session.evidence[onset] = evidence.rounds, evidence.doubt, evidence.proof
        if evidence.suspects:
            self._note(
                trace_id, SessionLoop(rounds=evidence.rounds, confirmed=evidence.confirms, onset=onset)
            )
            session.suspected = "" if evidence.confirms else trace_id


def _repeats(later: SessionRound, earlier: SessionRound) -> bool:
    """Equal calls are not enough, because each turn of a healthy conversation may look up the same thing."""
    if later.did != earlier.did:
        return False
    same_prompt, same_reply = later.asked == earlier.asked, later.said == earlier.said
    if not later.did:
        return same_prompt and same_reply
    known_prompt, known_reply = same_prompt and later.asked, same_reply and later.said
    return later.failed or bool(known_prompt or known_reply) or (same_prompt and same_reply)


def _says_nothing_new(run: SessionRun, rounds: list[_Round]) -> bool:
    if run.round.waiting or run.round.outage or run.started_at - rounds[-1].ended_at >= _SCHEDULED:
        return False
    said, known = hashes(run.round.words), hashes(b"".join([each.did.words for each in rounds]))
    return len(said) >= _SENTENCE and not says_something_new(said, known)


def _stall(own: SessionRound, pause: int) -> Stall | None:
    if own.outage:
        return None if pause >= _BACK_OFF else Stall.NO_BACK_OFF
    if own.failed:
        return Stall.REPEATED
    if own.waiting:
        return Stall.WAITING
    return None if pause >= _SCHEDULED else Stall.MAYBE_STATUS
