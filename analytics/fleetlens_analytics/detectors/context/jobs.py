"""What the context detector learns across traces: sessions' threads, agents' habits, models' limits."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from fleetlens_analytics.baselines.overflow_history import HABITS, Habit, Precedent
from fleetlens_analytics.detectors.context.sessions import EARLIER_THREADS, TAIL, Earlier, Tail
from fleetlens_analytics.detectors.context.verdict import ContextVerdict
from fleetlens_analytics.detectors.context.windows import LIMITS, StatedLimit
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.jobs import JobFactory
from fleetlens_core.model import Row
from fleetlens_core.model.note import Note
from fleetlens_core.model.run import State
from fleetlens_core.queries.learned import learn
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, in_chunks
from fleetlens_core.store.feeds import Feed, Stream, write_batch

T = TypeVar("T")

_MOST_REPORTS = 9
_MOST_REMEMBERED = 50_000
# A note costs a revision of its run, so sessions are followed only once they are this full.
_FOLLOWED_FROM = 0.25
_SESSION_LOOKBACK = DAY
_TRACES_PER_SESSION = 4 * TAIL

# Most runs teach nothing but their largest prompt, so only the notable ones are read whole.
_IN_BATCHES = "batch_id IN {ids:Array(String)} AND is_run"
_NOTABLE = (
    f"measures['context_share'] >= {_FOLLOWED_FROM}"
    """ OR details LIKE '%"ending":"%' OR match(details, '"stated_limit":[0-9]')"""
)
_OVERVIEW = f"""
    WITH JSONExtract(details, 'context', 'threads', 'Array(Tuple(model String, peak_tokens Int64))') AS t
    SELECT maxMap(t.1, t.2), countIf({_NOTABLE}),
        groupUniqArrayIf(session_id, {{following:Bool}} AND session_id != '')
    FROM summaries WHERE {_IN_BATCHES}
"""


class _Details(msgspec.Struct):
    context: ContextVerdict | None = None


class _Summary(Row, kw_only=True):
    json_fields = ("details",)

    trace_id: str
    agent: str
    service: str
    session_id: str
    state: State
    started_at: int
    ended_at: int
    measures: dict[str, float]
    version: int
    details: _Details = msgspec.field(default_factory=_Details)


class ContextLearner:
    name = "context"
    interval = 2.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.RUNS, self.name)
        self._limits: dict[str, StatedLimit] | None = None
        self._served: dict[str, int] = {}
        self._followed: dict[str, bool] = {}
        self._noted: dict[str, int] = {}

    def tick(self) -> bool:
        if manifests := self._feed.poll():
            self._learn([manifest.batch_id for manifest in manifests])
        self._feed.commit()
        return self._feed.behind

    def _learn(self, batch_ids: list[str]) -> None:
        values = {"ids": batch_ids, "following": bool(self._followed)}
        [(peaks, notable, sessions)] = self._store.rows(_OVERVIEW, values)
        clauses = f"FROM summaries WHERE {_IN_BATCHES} AND ({_NOTABLE})"
        runs = _latest(self._store.select(_Summary, clauses, values)) if notable else []
        self._learn_limits(dict(zip(*peaks, strict=True)), runs)
        self._learn_habits(runs)
        self._link_sessions(runs, sessions)

    def _learn_limits(self, peaks: dict[str, int], runs: list[tuple[_Summary, ContextVerdict]]) -> None:
        """`peaks` are the largest prompts that each model has just served."""
        if self._limits is None:
            self._limits = self._recall(LIMITS, StatedLimit)
        stated: dict[str, dict[int, int]] = defaultdict(dict)
        for run, verdict in runs:
            for thread in verdict.threads:
                if thread.stated_limit and thread.model:
                    stated[thread.model][_checksum(run.trace_id)] = thread.stated_limit
        changed: dict[str, StatedLimit] = {}
        for model in {*peaks, *stated}:
            served = max(self._served.get(model, 0), peaks.get(model, 0))
            _remember(self._served, model, served)
            known = self._limits.get(model) or StatedLimit()
            reports = known.reports | stated[model]
            disproved = any(known.accepted <= limit < served for limit in reports.values())
            if reports != known.reports or disproved:
                recent = dict(list(reports.items())[-_MOST_REPORTS:])
                changed[model] = StatedLimit(reports=recent, accepted=max(known.accepted, served))
        learn(self._store, LIMITS, changed)
        for model, limit in changed.items():
            _remember(self._limits, model, limit)

    def _learn_habits(self, runs: list[tuple[_Summary, ContextVerdict]]) -> None:
        new: dict[str, list[Precedent]] = defaultdict(list)
        for run, verdict in runs:
            if verdict.ending and run.state is not State.OPEN:
                # A trace that only continues a session may have compacted from a share it never had itself.
                share = max(run.measures.get("context_share", 0.0), verdict.compacted_from or 0.0)
                precedent = Precedent(_checksum(run.trace_id), run.ended_at, share, verdict.ending)
                # An open run goes by its service until its agent is known, and that is when it would page.
                for name in {run.agent, run.service}:
                    new[name].append(precedent)
        if not new:
            return
        habits = self._recall(HABITS, Habit)
        updated = {agent: habits.get(agent, Habit()).adding(each) for agent, each in new.items()}
        learn(self._store, HABITS, updated)

    def _link_sessions(self, runs: list[tuple[_Summary, ContextVerdict]], active: list[str]) -> None:
        for run, _ in runs:
            if run.session_id and run.measures.get("context_share", 0.0) >= _FOLLOWED_FROM:
                _remember(self._followed, run.session_id, True)
        sessions: dict[tuple[str, str], list[tuple[_Summary, ContextVerdict]]] = defaultdict(list)
        changed = {*active, *(run.session_id for run, _ in runs)}
        for ids in in_chunks(filter(self._followed.__contains__, changed), 200):
            for run, verdict in self._read_sessions(ids):
                sessions[run.service, run.session_id].append((run, verdict))
        notes = {
            trace_id: note
            for session in sessions.values()
            for trace_id, note in _session_notes(session).items()
            if self._noted.get(trace_id) != _checksum(repr(note))
        }
        if notes:
            rows = [
                Note(trace_id=trace_id, kind=EARLIER_THREADS, value=msgspec.to_builtins(note))
                for trace_id, note in notes.items()
            ]
            write_batch(self._store, Stream.SPANS, "notes", rows)
        for trace_id, note in notes.items():
            _remember(self._noted, trace_id, _checksum(repr(note)))

    def _read_sessions(self, ids: list[str]) -> list[tuple[_Summary, ContextVerdict]]:
        rows = self._store.select(
            _Summary,
            "FROM (SELECT * FROM summaries WHERE hour >= {hour:UInt32} AND session_id IN {ids:Array(String)}"
            " ORDER BY version DESC LIMIT 1 BY trace_id)"
            " ORDER BY started_at DESC LIMIT {most:UInt32} BY session_id",
            {
                "hour": max(0, self._store.clock.now() - _SESSION_LOOKBACK) // HOUR,
                "ids": ids,
                "most": _TRACES_PER_SESSION,
            },
        )
        return _latest(rows)

    def _recall(self, topic: str, value_type: type[T]) -> dict[str, T]:
        rows = self._store.rows(
            "SELECT key, value FROM learned FINAL WHERE topic = {topic:String} LIMIT {most:UInt32}",
            {"topic": topic, "most": _MOST_REMEMBERED},
        )
        return {key: msgspec.json.decode(value, type=value_type) for key, value in rows}


def _latest(rows: Iterable[_Summary]) -> list[tuple[_Summary, ContextVerdict]]:
    """Each run's newest revision with its verdict, in order of start."""
    newest = {row.trace_id: row for row in sorted(rows, key=lambda row: row.version)}
    ordered = sorted(newest.values(), key=lambda row: (row.started_at, row.trace_id))
    return [(row, row.details.context) for row in ordered if row.details.context]


def _session_notes(session: list[tuple[_Summary, ContextVerdict]]) -> dict[str, Earlier]:
    notes = {}
    # Where the session was cut short, its oldest traces keep the notes that they already have.
    first = TAIL if len(session) >= _TRACES_PER_SESSION else 1
    for index in range(first, len(session)):
        run = session[index][0]
        tails = [
            tail
            for before, verdict in session[max(0, index - TAIL) : index]
            if before.ended_at <= run.started_at  # traces that overlap are separate conversations
            for tail in _tails(verdict)
        ]
        if tails:
            notes[run.trace_id] = Earlier(tails)
    return notes


def _tails(verdict: ContextVerdict) -> list[Tail]:
    """The fullest thread of each agent and model."""
    tails: dict[tuple[str, str], Tail] = {}
    for thread in verdict.threads:
        if thread.recent_prompts:
            tail = Tail(agent=thread.agent, model=thread.model, prompts=thread.recent_prompts)
            tails.setdefault((thread.agent, thread.model), tail)
    return list(tails.values())


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode())


def _remember(memory: dict[str, T], key: str, value: T) -> None:
    """Beyond the bound, what was set longest ago is forgotten."""
    memory.pop(key, None)
    memory[key] = value
    if len(memory) > _MOST_REMEMBERED:
        del memory[next(iter(memory))]


JOBS: list[JobFactory] = [ContextLearner]
