"""Reads the conversation of a run, or of a whole session."""

from collections.abc import Sequence

from fleetlens_analytics.runs import conversation as stored
from fleetlens_analytics.runs.conversation import Conversation, read_conversation
from fleetlens_analytics.runs.session_turns import SessionTurns
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.runs import RunQuery
from fleetlens_api.models.search import SessionTranscript, Transcript, Turn
from fleetlens_api.services.runs import require_run, run_filter
from fleetlens_api.services.traces import TraceStatus, has_readable_spans, require_spans
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.run import Run
from fleetlens_core.queries.summaries import read_summaries
from fleetlens_core.queries.summaries.listing import page_of_runs
from fleetlens_core.queries.verdicts import read_verdicts
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.text import plural

RUNS_PER_PAGE = 20

_MAX_SESSION_RUNS = 10_000
_MAX_PAGE_CHARS = 2_000_000  # a page ends after the run that passes this


def get_transcript(store: Store, settings: Settings, trace_id: str) -> Transcript:
    """Raise an error that says why, if the run's spans cannot be read."""
    run, _ = require_run(store, settings, trace_id)
    require_spans(store, settings, trace_id)
    conversation = read_conversation(store, run, settings)
    return _transcript(run, conversation.turns, conversation, _what_is_missing(conversation, settings))


def get_session_transcript(
    store: Store, settings: Settings, session_id: str, *, offset: int = 0, around: str | None = None
) -> SessionTranscript:
    """Return a page of the session's runs, from `offset`, or else the page that has the run `around`."""
    limits = settings.queries.limits()
    wanted = run_filter(store, settings, RunQuery(session_id=session_id))
    keys, more = page_of_runs(
        store, wanted, sort="started_at", after=None, limit=_MAX_SESSION_RUNS, limits=limits
    )
    if not keys:
        raise ApiError(Code.NOT_FOUND, "No run has this session id: none has arrived, or all have expired.")
    ids = list(keys)
    must_reach = ids.index(around) if around and around in keys else offset
    if around:
        offset = max(0, must_reach - RUNS_PER_PAGE // 2)
    # The run before the page is read too, because it shows which history has been told already.
    first = max(0, offset - 1)
    first_seen = {trace_id: keys[trace_id] for trace_id in ids[first : offset + RUNS_PER_PAGE]}
    summaries, verdicts = read_summaries(store, first_seen, limits), read_verdicts(store, first_seen, limits)
    session, transcripts, chars, end = SessionTurns(), [], 0, offset
    for at, trace_id in enumerate(first_seen, first):
        if at > must_reach and chars > _MAX_PAGE_CHARS:
            break
        end = at + 1
        if run := summaries.get(trace_id):
            trace = TraceStatus(trace_id, run, verdicts.get(trace_id))
            transcript = _next_in_session(store, settings, session, run, trace)
            if at >= offset:
                transcripts.append(transcript)
                chars += sum(len(turn.text) for turn in transcript.turns)
    return SessionTranscript(
        session_id=session_id,
        runs=transcripts,
        offset=offset,
        next_offset=end if end < len(ids) else None,
        note=f"Only the session's first {_MAX_SESSION_RUNS:,} runs can be read in order." if more else None,
    )


def _next_in_session(
    store: Store, settings: Settings, session: SessionTurns, run: Run, trace: TraceStatus
) -> Transcript:
    conversation = Conversation([]) if trace.permanently_dropped else read_conversation(store, run, settings)
    is_gone = not conversation.turns and not has_readable_spans(store, settings, trace)
    note = trace.why_no_spans if is_gone else _what_is_missing(conversation, settings)
    return _transcript(run, session.add(conversation.turns), conversation, note)


def _what_is_missing(conversation: Conversation, settings: Settings) -> str | None:
    if conversation.spans_left_out:
        unread = plural(conversation.spans_left_out, "span")
        return f"The run is very large, so this leaves out {unread} in its middle."
    if conversation.has_content:
        return None
    if not settings.redaction.store_content:
        return "The run has no messages, because content storage is off (redaction.store_content)."
    return "The run's messages were not recorded."


def _transcript(
    run: Run, turns: Sequence[stored.Turn], conversation: Conversation, note: str | None
) -> Transcript:
    return Transcript(
        trace_id=run.trace_id,
        agent=run.agent or None,
        session_id=run.session_id or None,
        started_at=to_datetime(run.started_at),
        turns=[Turn(role=t.role, text=t.text, tool=t.tool or None, span_id=t.span_id) for t in turns],
        spans_left_out=conversation.spans_left_out,
        note=note,
    )
