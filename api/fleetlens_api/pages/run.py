"""The Run page, which shows one trace's waterfall next to one span."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Query, Request, Response

from fleetlens_analytics.coverage.clock_skews import offset_text
from fleetlens_analytics.runs.clock_offsets import corrected, recorded_offsets
from fleetlens_analytics.runs.revision import report_fault
from fleetlens_analytics.runs.view import RunView
from fleetlens_api.dependencies import CallerDep, SettingsDep, StoreDep, stop_list_of, store_of
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.base import Id, SpanId, TraceId
from fleetlens_api.models.findings import Finding, FindingQuery
from fleetlens_api.models.incidents import Remark
from fleetlens_api.models.runs import MAX_REASON_LENGTH, PersonScore, Run
from fleetlens_api.pages import waterfall
from fleetlens_api.pages.context_charts import ThreadChart, thread_charts
from fleetlens_api.pages.forms import FormRoute, Mistake, on_mistake
from fleetlens_api.pages.parameters import FormText
from fleetlens_api.pages.rendering import link, redirect, render
from fleetlens_api.services import scores, stops, traces
from fleetlens_api.services.actions import signed
from fleetlens_api.services.findings import list_findings
from fleetlens_api.services.incidents import find_incident
from fleetlens_api.services.runs import (
    MAX_SPANS_TO_ASSEMBLE,
    AssembledRun,
    NotAssembled,
    assemble_run,
    with_person_score,
)
from fleetlens_core.clock import SECOND
from fleetlens_core.model import run as stored
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.run import Outcome
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope
from fleetlens_core.store import Store

router = APIRouter(route_class=FormRoute)

_MAX_FINDINGS = 20


@dataclass(frozen=True)
class _Analysis:
    """The parts of the Run page that come from the run's steps."""

    view: RunView | None = None
    charts: Sequence[ThreadChart] = ()
    thread_count: int = 0
    why_missing: NotAssembled | None = None


def _show_again(request: Request, mistake: Mistake) -> Response:
    state, trace_id = request.app.state, request.path_params["trace_id"].lower()
    incident = None if mistake.field == "incident" else request.query_params.get("incident")
    return _render_run(request, store_of(request), state.settings, trace_id, incident, mistake=mistake)


@router.get("/runs/{trace_id}")
@on_mistake(_show_again)
def show_run(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    trace_id: TraceId,
    span: SpanId | None = None,
    incident: Id | None = None,
    find: FormText = "",
    only: Literal["", "flagged", "failed", "llm", "tool", "agent"] = "",
    row: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    """Show a trace. Unless `span` is given, open the span where the run went wrong.

    `incident` is the incident that the reader came from. `find` and `only` filter the waterfall, and `row` is
    the first of its rows to show.
    """
    return _render_run(request, store, settings, trace_id, incident, span=span, find=find, only=only, row=row)


def _render_run(
    request: Request,
    store: Store,
    settings: Settings,
    trace_id: str,
    incident: str | None,
    *,
    span: str | None = None,
    find: str = "",
    only: str = "",
    row: int | None = None,
    mistake: Mistake | None = None,
) -> Response:
    trace = traces.trace_status(store, settings, trace_id)
    summary, has_spans = trace.summary, traces.has_readable_spans(store, settings, trace)
    if summary is None and not has_spans:
        raise ApiError(Code.NOT_FOUND, trace.why_no_spans)
    incident_view = find_incident(store, settings, incident) if incident else None
    from_incident = incident_view.incident if incident_view else None
    findings = _findings_by_relevance(store, settings, trace_id, from_incident)
    run = with_person_score(store, settings, summary, trace.verdict) if summary else None
    analysis = _analyse(store, settings, summary, run, findings) if summary and run else _Analysis()
    offsets = corrected(recorded_offsets(summary))

    rows = []
    if has_spans:
        no_steps = analysis.view is None and analysis.why_missing != "too large"
        timings, tree = traces.get_timeline(store, settings, trace_id, with_tools=no_steps)
        steps = analysis.view.steps if analysis.view else {}
        rows = waterfall.build_rows(timings, tree, steps, list(offsets.values()), store.clock.now())
        waterfall.mark_findings(rows, findings)
    matching = [each for each in rows if each.matches(find.strip(), only)] if find or only else rows
    window = waterfall.choose_window(matching, _findings_to_open(findings, from_incident, summary), span, row)
    return render(
        request,
        "run.html",
        status=mistake.status if mistake else 200,
        mistake=mistake,
        address=link(f"/runs/{trace_id}", incident=from_incident and from_incident.id) if mistake else None,
        trace_id=trace_id,
        run=run,
        is_run=bool(summary and summary.is_run),
        has_root=bool(summary and summary.has_root),
        incident=from_incident,
        findings=findings,
        why_no_spans="" if has_spans else trace.why_no_spans,
        thread_charts=analysis.charts,
        thread_count=analysis.thread_count,
        why_no_steps=analysis.why_missing,
        max_spans=MAX_SPANS_TO_ASSEMBLE,
        skews={service: offset_text(offset / SECOND) for service, offset in offsets.items()},
        window=window,
        seconds=waterfall.position_bars(window.rows, whole_trace=len(window.rows) == len(rows)),
        panel=traces.find_span(store, settings, trace, window.open_span) if window.open_span else None,
        find=find,
        only=only,
        pinned=traces.is_pinned(store, settings, trace_id),
        stop=stops.find_stop(store, settings, trace_id) if summary else None,
        is_final=trace.is_final,
        hot_window=settings.sampling.hot_window.total_seconds(),
        may_score=not request.state.caller.scopes.isdisjoint({Scope.RESPOND, Scope.SCORE}),
        max_reason=MAX_REASON_LENGTH if settings.redaction.store_content else 0,
    )


@router.get("/runs/{trace_id}/spans/{span_id}")
def show_span(
    request: Request, store: StoreDep, settings: SettingsDep, trace_id: TraceId, span_id: SpanId
) -> Response:
    """Render only the span panel. The page's script uses this to open a span without a reload."""
    panel = traces.find_span(store, settings, traces.require_spans(store, settings, trace_id), span_id)
    if panel is None:
        raise ApiError(Code.NOT_FOUND, f"Trace {trace_id} has no span {span_id}.")
    return render(request, "span.html", panel=panel)


@router.post("/runs/{trace_id}/pin")
@on_mistake(_show_again)
def pin_run(
    store: StoreDep, settings: SettingsDep, trace_id: TraceId, incident: Id | None = None
) -> Response:
    traces.pin_trace(store, settings, trace_id)
    return redirect(link(f"/runs/{trace_id}", incident=incident))


@router.post("/runs/{trace_id}/unpin")
def unpin_run(
    store: StoreDep, settings: SettingsDep, trace_id: TraceId, incident: Id | None = None
) -> Response:
    traces.unpin_trace(store, settings, trace_id)
    return redirect(link(f"/runs/{trace_id}", incident=incident))


@router.post("/runs/{trace_id}/stop")
@on_mistake(_show_again)
def stop_run(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    caller: CallerDep,
    trace_id: TraceId,
    incident: Id | None = None,
) -> Response:
    stops.stop_run(store, settings, stop_list_of(request), trace_id, signed(Remark(), caller))
    return redirect(link(f"/runs/{trace_id}", incident=incident))


@router.post("/runs/{trace_id}/score")
@on_mistake(_show_again)
def score_run(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    trace_id: TraceId,
    form: Annotated[PersonScore, Form()],
    incident: Id | None = None,
) -> Response:
    scores.set_person_score(store, settings, trace_id, form, request.app.state.redact)
    return redirect(link(f"/runs/{trace_id}", incident=incident) + "#scores")


def _analyse(
    store: Store, settings: Settings, summary: stored.Run, run: Run, findings: list[Finding]
) -> _Analysis:
    assembled = assemble_run(store, settings, summary)
    if not isinstance(assembled, AssembledRun):
        return _Analysis(why_missing=assembled)
    try:
        charts, thread_count = thread_charts(assembled.view, run, findings, settings, assembled.learned)
    except Exception:  # a bug in the charts must not hide the spans
        report_fault("context charts", summary.trace_id)
        return _Analysis(why_missing="failed")
    return _Analysis(assembled.view, charts, thread_count)


def _findings_by_relevance(
    store: Store, settings: Settings, trace_id: str, incident: Incident | None
) -> list[Finding]:
    """Return the run's findings, with those that match the incident first.

    After that, findings that can cause an alert come before informational ones, what happened comes before
    forecasts, and earlier findings come before later ones.
    """
    query = FindingQuery(trace_id=trace_id, sort="detected_at", limit=_MAX_FINDINGS)
    kind, subject = (incident.kind, incident.subject) if incident else (None, "")
    return sorted(
        list_findings(store, settings, query).items,
        key=lambda each: (
            each.kind is not kind,
            each.subject != subject,
            each.informational,
            each.kind is Kind.CONTEXT_RISK,
        ),
    )


def _findings_to_open(
    findings: list[Finding], incident: Incident | None, run: stored.Run | None
) -> list[Finding]:
    """Return the findings that may decide which span opens first.

    An informational finding must not distract from a failure, or from the incident that the reader came from.
    """
    if incident is None:
        failed = run is not None and run.outcome is Outcome.FAILED
        return [each for each in findings if not (each.informational and failed)]
    if incident.kind is Kind.ENVIRONMENT_FAULT:
        return []  # the evidence for this kind of incident is the failed span
    return [each for each in findings if each.kind is incident.kind or not each.informational]
