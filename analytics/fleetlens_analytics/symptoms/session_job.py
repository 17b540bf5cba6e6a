"""The job that finds a user who repeats a request in the next trace of their session."""

from dataclasses import dataclass, field
from itertools import pairwise

from fleetlens_analytics.symptoms.user_turns import REPEATS_EARLIER_TRACE
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.digest import repeats
from fleetlens_core.model.note import Note
from fleetlens_core.model.symptom import Symptom
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.queries.summaries.symptoms import RunRequest, requests_in_batches
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream

_MAX_PAUSE = 15 * MINUTE  # after a longer pause, the user may simply want a fresh answer
_MAX_SESSIONS = 20_000
_RUNS_PER_SESSION = 4  # runs may be summarised out of order


@dataclass
class _Session:
    runs: list[RunRequest] = field(default_factory=list)
    """The latest runs, in order of start."""
    noted: set[str] = field(default_factory=set)


class RepeatedRequests:
    """Reads run summaries, and writes a note to each run that repeats its session's previous request.

    In memory it holds the digests of the last few requests of the latest sessions, about 1 kB each. A
    restart forgets them, so a repeat that spans a restart may be missed.
    """

    name = "repeated_requests"
    interval = 5.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        is_on = Symptom.USER_REPEATED in settings.symptoms.names
        self._feed = Feed(store, Stream.RUNS, self.name) if is_on else None
        self._sessions: dict[tuple[object, ...], _Session] = {}

    def tick(self) -> bool:
        if self._feed is None:
            return False
        if batches := self._feed.poll():
            found = {
                trace_id: session
                for run in requests_in_batches(self._store, batches.ids)
                for session in [self._add(run)]
                for trace_id in _new_repeats(session)
            }
            if found:
                publish_notes(
                    self._store, [Note(trace_id=each, kind=REPEATS_EARLIER_TRACE) for each in found]
                )
            for trace_id, session in found.items():
                session.noted.add(trace_id)
        self._feed.commit()
        return self._feed.behind

    def _add(self, run: RunRequest) -> _Session:
        # Other agents and entry points of the session may be given the same message, such as a guardrail.
        key = run.service, run.tenant, run.agent, run.name, run.session_id, run.request.system
        session = self._sessions.pop(key, _Session())
        self._sessions[key] = session  # the most recent session is last
        if len(self._sessions) > _MAX_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        runs = {each.trace_id: each for each in (*session.runs, run)}
        session.runs = sorted(runs.values(), key=lambda each: each.started_at)[-_RUNS_PER_SESSION:]
        session.noted &= runs.keys()
        return session


def _new_repeats(session: _Session) -> list[str]:
    return [
        later.trace_id
        for earlier, later in pairwise(session.runs)
        if later.trace_id not in session.noted
        and not later.repeated
        and earlier.request.answered  # otherwise this is a retry
        and 0 <= later.started_at - earlier.ended_at <= _MAX_PAUSE
        and repeats(earlier.request.message, later.request.message)
    ]
