"""Routes for runs, their traces and their scores, and for erasing them."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import Discriminator, Field, Tag

from fleetlens_api.dependencies import CallerDep, SettingsDep, StoreDep
from fleetlens_api.models.base import Cursor, Text, TraceId
from fleetlens_api.models.runs import NewScore, PersonScore, Run, RunQuery, ScoresAccepted
from fleetlens_api.models.search import RunPage
from fleetlens_api.models.traces import Erasure, NewErasure, Pinned, TracePage
from fleetlens_api.services import erasures, export, runs, scores, search, traces

router = APIRouter()

_SpanLimit = Annotated[
    int, Query(ge=1, le=traces.MAX_SPANS_PER_PAGE, description="The maximum number of spans in the page.")
]
# With a discriminator, a validation error describes only the form that was sent: one score, or a list.
_OneOrManyScores = Annotated[
    Annotated[NewScore, Tag("score")] | Annotated[list[NewScore], Field(max_length=10_000), Tag("scores")],
    Discriminator(lambda body: "scores" if isinstance(body, list) else "score"),
]


class OtlpLines(StreamingResponse):
    media_type = "application/x-ndjson"


def _download(lines: Iterator[bytes], name: str) -> OtlpLines:
    return OtlpLines(lines, headers={"Content-Disposition": f'attachment; filename="{name}.otlp.jsonl"'})


@router.get("/runs", tags=["runs"])
def list_runs(store: StoreDep, settings: SettingsDep, query: Annotated[RunQuery, Query()]) -> RunPage:
    """List or search runs, newest first, whether or not their spans were kept.

    `since` and `until` apply to `started_at`.
    """
    return search.search_runs(store, settings, query)


@router.get("/runs/{trace_id}", tags=["runs"])
def get_run(store: StoreDep, settings: SettingsDep, trace_id: TraceId) -> Run:
    """Get one run, open or closed, with its current loop and context status."""
    return runs.get_run(store, settings, trace_id)


@router.get("/traces/{trace_id}", tags=["traces"])
def get_trace(
    store: StoreDep,
    settings: SettingsDep,
    trace_id: TraceId,
    limit: _SpanLimit = traces.MAX_SPANS_PER_PAGE,
    cursor: Cursor = None,
) -> TracePage:
    """Get the spans of a trace.

    Every trace can be read during the hot window. After that, only kept traces can. A 404 gives the reason.
    """
    return traces.get_trace(store, settings, trace_id, cursor=cursor, limit=limit)


@router.post("/traces/{trace_id}/pin", tags=["traces"])
def pin_trace(store: StoreDep, settings: SettingsDep, trace_id: TraceId) -> Pinned:
    """Keep a trace, even if the sampler would drop it.

    Returns 409 if the trace was dropped and has already left the hot window.
    """
    return traces.pin_trace(store, settings, trace_id)


@router.delete("/traces/{trace_id}/pin", tags=["traces"])
def unpin_trace(store: StoreDep, settings: SettingsDep, trace_id: TraceId) -> Pinned:
    """Undo a pin. The sampler then decides about the trace as if it had none.

    A kept trace that has already left the hot window stays until its spans expire. To delete it, erase it.
    """
    return traces.unpin_trace(store, settings, trace_id)


@router.get("/traces/{trace_id}/export", tags=["traces"], response_class=OtlpLines)
def export_trace(store: StoreDep, settings: SettingsDep, trace_id: TraceId) -> OtlpLines:
    """Download a trace and its graders' scores, as lines of OTLP JSON that `fleetlens analyze` can read."""
    return _download(export.export_trace(store, settings, trace_id), trace_id)


@router.get("/incidents/{incident_id}/export", tags=["traces"], response_class=OtlpLines)
def export_examples(store: StoreDep, settings: SettingsDep, incident_id: Text) -> OtlpLines:
    """Download the example traces of an incident, as lines of OTLP JSON."""
    return _download(export.export_examples(store, settings, incident_id), "incident-examples")


@router.post("/scores", tags=["scores"])
def add_scores(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    caller: CallerDep,
    body: Annotated[_OneOrManyScores, Body()],
) -> ScoresAccepted:
    """Add one score or a list of scores, before or after the trace arrives.

    A score that is sent twice counts once, and a corrected score replaces the earlier one.

    With the `score` scope, the scores are recorded as a grader's. With only the `ingest` scope, they are
    recorded as the agent's own, and never replace a grader's scores.
    """
    sent = body if isinstance(body, list) else [body]
    return scores.add_scores(store, settings, sent, caller.scopes, request.app.state.redact)


@router.post("/runs/{trace_id}/score", tags=["scores"])
def score_run(
    request: Request, store: StoreDep, settings: SettingsDep, trace_id: TraceId, body: PersonScore
) -> ScoresAccepted:
    """Mark a run good or bad as a person, or withdraw the mark. Needs the `respond` or `score` scope.

    The score shows in the run's `scores` at once, and counts in `/agreement`. It changes no rate, finding,
    incident or comparison, because people do not choose runs at random.
    """
    return scores.set_person_score(store, settings, trace_id, body, request.app.state.redact)


@router.post("/erasures", tags=["erasures"])
def erase(store: StoreDep, settings: SettingsDep, body: NewErasure) -> Erasure:
    """Delete one trace, or all traces so far of a session, a user or a tenant. This cannot be undone."""
    return erasures.erase(store, settings, body)


@router.get("/erasures/{erasure_id}", tags=["erasures"])
def get_erasure(store: StoreDep, settings: SettingsDep, erasure_id: Text) -> Erasure:
    """Get the progress of an erasure."""
    return erasures.get_erasure(store, settings, erasure_id)
