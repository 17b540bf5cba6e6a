"""Whole traces: reading, pinning and exporting."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.models.span import TracePage
from fleetlens_api.paging import Cursor
from fleetlens_api.parameters import Text, TraceId
from fleetlens_api.services import export, traces

router = APIRouter(prefix="/api/v1", tags=["traces"])


class OtlpLines(StreamingResponse):
    media_type = "application/x-ndjson"


def _download(lines: Iterator[bytes], name: str) -> OtlpLines:
    return OtlpLines(lines, headers={"Content-Disposition": f'attachment; filename="{name}.otlp.jsonl"'})


@router.get("/traces/{trace_id}")
def get_trace(
    store: StoreDep,
    settings: SettingsDep,
    trace_id: TraceId,
    limit: Annotated[
        int, Query(ge=1, le=traces.MOST_SPANS, description="The most spans in the page.")
    ] = traces.MOST_SPANS,
    cursor: Cursor = None,
) -> TracePage:
    """A trace's spans: any trace while it is hot, and a kept one afterwards. A 404 says why not."""
    return traces.get_trace(store, settings, trace_id, cursor=cursor, limit=limit)


@router.post("/traces/{trace_id}/pin")
def pin_trace(store: StoreDep, settings: SettingsDep, trace_id: TraceId) -> traces.Pinned:
    """Keep a trace, whatever the sampler would decide. 409 once a dropped trace has left the hot window."""
    return traces.pin_trace(store, settings, trace_id)


@router.get("/traces/{trace_id}/export", response_class=OtlpLines)
def export_trace(store: StoreDep, settings: SettingsDep, trace_id: TraceId) -> OtlpLines:
    """A trace and its graders' scores, as lines of OTLP JSON that `fleetlens analyze` reads."""
    return _download(export.export_trace(store, settings, trace_id), trace_id)


@router.get("/incidents/{incident_id}/export", response_class=OtlpLines)
def export_examples(store: StoreDep, settings: SettingsDep, incident_id: Text) -> OtlpLines:
    """An incident's example traces, in the same form."""
    return _download(export.export_examples(store, settings, incident_id), "incident-examples")
