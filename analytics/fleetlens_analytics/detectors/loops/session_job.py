"""The job that finds a loop whose rounds are the separate traces of one session."""

from dataclasses import dataclass

import msgspec

from fleetlens_analytics.detectors.loops.evidence import Evidence, Stall
from fleetlens_analytics.detectors.loops.old_words import says_something_new
from fleetlens_analytics.detectors.loops.repeats import repeat_limits
from fleetlens_analytics.detectors.loops.sessions import SESSION_LOOP, SessionLoop
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.model.digest import hashes
from fleetlens_core.model.loop import SessionRound
from fleetlens_core.model.note import Note
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.queries.summaries.loops import SessionRun, session_rounds_in_batches
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import LoopSettings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream

_MAX_SESSIONS = 20_000
_RUNS_PER_ROUND = 4
_SENTENCE = 6  # words; a shorter answer may be a label, which many separate messages can share
_BACK_OFF = 2 * SECOND
_SCHEDULED = MINUTE  # a check that runs this seldom may be meant to find the same each time


@dataclass(slots=True)
class _Round:
    run: SessionRun
    evidence: Evidence
    onset: int
    suspected: bool = False
    """True if the run has a note that the session's next run must take back."""


class SessionLoops:
    """Reads run summaries, and writes a note to each run that only repeats its session's earlier runs.

    In memory it holds a few hashes for the last runs of the latest sessions. After a restart, the count of a
    loop's rounds begins again.
    """

    name = "session_loops"
    interval = 5.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.RUNS, self.name)
        self._sessions = Sessions(settings.loops)

    def tick(self) -> bool:
        if batches := self._feed.poll():
            for run in session_rounds_in_batches(self._store, batches.ids):
                self._sessions.add(run)
        if unsent := self._sessions.unsent:
            publish_notes(self._store, list(unsent.values()))
            unsent.clear()
        self._feed.commit()
        return self._feed.behind


class Sessions:
    """Takes each session's runs in order of start, and weighs those that repeat an earlier one."""

    def __init__(self, settings: LoopSettings) -> None:
        self._limits = repeat_limits(settings)
        self._sessions: dict[tuple[str, str, str], list[_Round]] = {}
        self.unsent: dict[str, Note] = {}
        """The notes to write, by trace id."""

    def _note(self, trace_id: str, loop: SessionLoop) -> None:
        self.unsent[trace_id] = Note(trace_id=trace_id, kind=SESSION_LOOP, value=msgspec.to_builtins(loop))

    def add(self, run: SessionRun) -> None:
        key = run.service, run.tenant, run.session_id
        rounds = self._sessions[key] = self._sessions.pop(key, [])  # the most recent session is last
        if len(self._sessions) > _MAX_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        if rounds and run.started_at < max(rounds[-1].run.ended_at, rounds[-1].run.started_at + 1):
            return  # a revision of a run that was counted, or work that is done in parallel
        if rounds and rounds[-1].suspected:
            self._note(rounds[-1].run.trace_id, SessionLoop())
        earlier = next((each for each in reversed(rounds) if _repeats(run.round, each.run.round)), None)
        stall = _stall(run.round, run.started_at - rounds[-1].run.ended_at) if earlier else None
        if not earlier and rounds and _says_nothing_new(run, rounds):
            earlier, stall = rounds[-1], Stall.OLD_WORDS
        if earlier and stall:
            evidence = earlier.evidence
            evidence.add(stall)
            current = _Round(run, evidence, earlier.onset, evidence.suspects and not evidence.confirms)
            if evidence.suspects:
                loop = SessionLoop(rounds=evidence.rounds, confirmed=evidence.confirms, onset=current.onset)
                self._note(run.trace_id, loop)
        else:
            current = _Round(run, Evidence(self._limits), run.started_at)
            for each in rounds:  # something new has happened since each of these
                each.evidence, each.onset = Evidence(self._limits), each.run.started_at
        rounds[:] = [*rounds[1 - _RUNS_PER_ROUND :], current]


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
    said, known = hashes(run.round.words), set().union(*(hashes(each.run.round.words) for each in rounds))
    waits = run.round.waiting or run.round.outage or run.started_at - rounds[-1].run.ended_at >= _SCHEDULED
    return len(said) >= _SENTENCE and not waits and not says_something_new(said, known)


def _stall(own: SessionRound, pause: int) -> Stall | None:
    if own.outage:
        return None if pause >= _BACK_OFF else Stall.NO_BACK_OFF
    if own.failed:
        return Stall.REPEATED
    if own.waiting:
        return Stall.WAITING
    return None if pause >= _SCHEDULED else Stall.MAYBE_STATUS
