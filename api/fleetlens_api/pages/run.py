"""The Run page: a trace's waterfall beside one span, opened where the run went wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from fleetlens_analytics.coverage.clock_skews import offset_text
from fleetlens_analytics.incidents.reads import read_incident
from fleetlens_analytics.runs.clock_offsets import corrected, recorded_offsets
from fleetlens_analytics.runs.view import RunView
from fleetlens_analytics.tracker.revision import assemble_trace, report_fault
from fleetlens_analytics.tracker.trace import Trace
from fleetlens_api import models
from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.incident import Id
from fleetlens_api.models.span import Span, span_model
from fleetlens_api.pages import waterfall
from fleetlens_api.pages.filters import Field
from fleetlens_api.pages.rendering import render, see_other
from fleetlens_api.pages.threads import ThreadPlot, thread_plots
from fleetlens_api.pages.transcript import Transcript, transcript
from fleetlens_api.parameters import SpanId, TraceId
from fleetlens_api.services.findings import FindingQuery, list_findings
from fleetlens_api.services.standing import standing
from fleetlens_api.services.traces import pin_trace, readable
from fleetlens_core.clock import SECOND
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.note import Note
from fleetlens_core.model.run import Outcome, Run
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.queries import lookup
from fleetlens_core.queries.learned import Learned
from fleetlens_core.queries.spans import select_spans
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

router = APIRouter()

_MOST_STEPS = 30_000  # beyond this, assembling the run again would take many seconds
_MOST_NOTES = 100_000
_MOST_FINDINGS = 20
_ROWS_ABOVE = 40  # when a page has to start near the open span


@dataclass(frozen=True)
class Panel:
    span: Span
    step: Step | None
    said: Transcript


@dataclass(frozen=True)
class Analysis:
    """What the page shows from the run's steps."""

    view: RunView | None = None
    plots: Sequence[ThreadPlot] = ()
    thread_count: int = 0
    missing: Literal["", "too large", "expired", "failed"] = ""
    """Why there is no view."""


@router.get("/runs/{trace_id}")
def show_run(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    trace_id: TraceId,
    span: SpanId | None = None,
    incident: Id | None = None,
    find: Field = "",
    only: Literal["", "flagged", "failed", "llm", "tool", "agent"] = "",
    row: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    limits = settings.queries.limits()
    trace, gone = standing(store, settings, trace_id), ""
    try:
        readable(store, settings, trace_id)
    except ApiError as refusal:
        if trace.summary is None:
            raise
        gone = str(refusal).partition(" Its summary")[0]
    source = read_incident(store, incident, limits) if incident else None
    findings = _findings(store, settings, trace_id, source.incident if source else None)
    run = models.run_model(trace.summary, trace.verdict) if trace.summary else None
    analysis = (
        _analyse(store, settings, trace.summary, run, findings) if trace.summary and run else Analysis()
    )
    steps = analysis.view.steps if analysis.view else {}
    offsets = corrected(recorded_offsets(trace.summary))
    rows = [] if gone else waterfall.read_rows(store, settings, trace_id, steps, list(offsets.values()))
    waterfall.mark(rows, findings)
    matching = [each for each in rows if each.matches(find.strip(), only)] if find or only else rows
    leads = _leads(findings, source.incident if source else None, trace.summary)
    window = _window(matching, leads, span, row)
    return render(
        request,
        "run.html",
        trace_id=trace_id,
        run=run,
        is_run=bool(trace.summary and trace.summary.is_run),
        has_root=bool(trace.summary and trace.summary.has_root),
        incident=source.incident if source else None,
        findings=findings,
        gone=gone,
        plots=analysis.plots,
        thread_count=analysis.thread_count,
        skews={service: offset_text(offset / SECOND) for service, offset in offsets.items()},
        seconds=waterfall.place(window["rows"], whole=len(window["rows"]) == len(rows)),
        without_steps=analysis.missing,
        most_steps=_MOST_STEPS,
        panel=_panel(store, settings, trace_id, window["opened"], trace.summary),
        find=find,
        only=only,
        **window,
    )


@router.get("/runs/{trace_id}/spans/{span_id}")
def show_span(
    request: Request, store: StoreDep, settings: SettingsDep, trace_id: TraceId, span_id: SpanId
) -> Response:
    """Only the panel, which the script puts in place of the last."""
    panel = _panel(store, settings, trace_id, span_id, readable(store, settings, trace_id).summary)
    if panel is None:
        raise ApiError(Code.NOT_FOUND, f"Trace {trace_id} has no span {span_id}.")
    return render(request, "span.html", panel=panel)


@router.post("/runs/{trace_id}/pin")
def pin_run(store: StoreDep, settings: SettingsDep, trace_id: TraceId) -> Response:
    pin_trace(store, settings, trace_id)
    return see_other(f"/runs/{trace_id}#pinned")


def _analyse(
    store: Store, settings: Settings, summary: Run, run: models.Run, findings: list[models.Finding]
) -> Analysis:
    """Assemble the run as the tracker did. Its scores are left out, since the page takes those from `run`."""
    if summary.spans > _MOST_STEPS:
        return Analysis(missing="too large")
    limits, trace = settings.queries.limits(), Trace(summary.trace_id)
    for step in sorted(lookup.steps(store, [summary], limits), key=lambda step: step.batch_id):
        trace.add_step(step, 0)
    if len(trace.spans) < summary.spans:  # what is left would give other counts than the summary's
        return Analysis(missing="expired")
    notes = f"FROM notes WHERE trace_id = {{id:String}} ORDER BY batch_id DESC LIMIT {_MOST_NOTES}"
    for note in store.select(Note, notes, {"id": trace.id}, limits):
        trace.add_note(note)
    learned = Learned()
    learned.refresh(store)
    view = assemble_trace(trace, trace.steps(), recorded_offsets(summary), settings, learned)
    if view is None:
        return Analysis(missing="failed")
    try:
        return Analysis(view, *thread_plots(view, run, findings, settings, learned))
    except Exception:
        report_fault("context charts", trace.id)
        return Analysis(missing="failed")


def _findings(
    store: Store, settings: Settings, trace_id: str, incident: Incident | None
) -> list[models.Finding]:
    """The incident's own first, then those that page someone, then facts before forecasts, then by time."""
    query = FindingQuery(trace_id=trace_id, sort="detected_at", limit=_MOST_FINDINGS)
    kind, subject = (incident.kind.value, incident.subject) if incident else ("", "")
    return sorted(
        list_findings(store, settings, query).items,
        key=lambda each: (
            each.kind.value != kind,
            each.subject != subject,
            each.informational,
            each.kind is Kind.CONTEXT_RISK,
        ),
    )


def _leads(
    findings: list[models.Finding], incident: Incident | None, run: Run | None
) -> list[models.Finding]:
    """Those that may choose the step to open. An aside must not hide what the reader came for."""
    if incident is None:
        failed = run is not None and run.outcome is Outcome.FAILED
        return [each for each in findings if not (each.informational and failed)]
    if incident.kind is Kind.ENVIRONMENT_FAULT:
        return []  # the failed span is its evidence
    return [each for each in findings if each.kind.value == incident.kind.value or not each.informational]


def _window(
    rows: list[waterfall.Row], findings: list[models.Finding], span: str | None, first: int | None
) -> dict[str, Any]:
    """The rows to show and the span to open. Whichever the address leaves out follows from the other."""
    if first is not None:
        first = min(first, max(0, len(rows) - 1))
    among = rows if first is None else rows[first : first + waterfall.PAGE]
    opened = span or waterfall.step_to_read(among, findings)
    if first is None:
        place = next((at for at, each in enumerate(rows) if each.span_id == opened), 0)
        first = 0 if place < waterfall.PAGE else place - _ROWS_ABOVE
    return {
        "opened": opened,
        "rows": rows[first : first + waterfall.PAGE],
        "first": first,
        "total": len(rows),
        "page_size": waterfall.PAGE,
        "overview": waterfall.overview(rows) if len(rows) > waterfall.PAGE else [],
    }


def _panel(store: Store, settings: Settings, trace_id: str, span_id: str, run: Run | None) -> Panel | None:
    limits = settings.queries.limits()
    own = "trace_id = {trace_id:String} AND span_id = {span_id:String}"
    values = {"trace_id": trace_id, "span_id": span_id}
    spans = select_spans(store, own, values, limits) if span_id else []
    if not spans:
        return None
    steps = store.select(
        Step,
        f"FROM steps WHERE batch_id BETWEEN {{first:String}} AND {{last:String}} AND {own}"
        " AND kind != {log:String} ORDER BY ended_at DESC LIMIT 1",
        {
            **values,
            "first": run.first_batch if run else "",
            "last": run.last_batch if run else "",
            "log": StepKind.LOG.value,
        },
        limits,
    )
    step = steps[0] if steps else None
    said = transcript(spans[0], step.kind if step else None, settings)
    return Panel(span_model(spans[0], orphan=None), step, said)
