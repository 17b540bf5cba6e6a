"""The Runs page, which lists and searches runs."""

import re
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.models.base import Cursor, FindingKind, Since, Until
from fleetlens_api.models.runs import RunQuery, RunSort
from fleetlens_api.models.search import RunPage
from fleetlens_api.pages import run
from fleetlens_api.pages.forms import FormRoute, Mistake, checking, on_mistake
from fleetlens_api.pages.parameters import PERIODS, FormText, PeriodName, WhereDep
from fleetlens_api.pages.rendering import redirect, render
from fleetlens_api.services.parameters import dimension_names, to_nanoseconds
from fleetlens_api.services.runs import known_symptoms
from fleetlens_api.services.search import search_runs
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.kinds import FINDING_KINDS
from fleetlens_core.model.run import Outcome, State
from fleetlens_core.model.symptom import ANY_SYMPTOM

router = APIRouter(route_class=FormRoute)
router.include_router(run.router)

_PAGE_SIZE = 50
_TRACE_ID = re.compile(r"[0-9a-f]{32}")
_FAILING = "failing"
_FIELDS = ("period", "state", "outcome", "kind", "symptom", "tool", "error", "score", "only", "user_id")


def _render(request: Request, **values: Any) -> Response:
    """The form shows what the URL has, so it keeps a mistake too."""
    settings, given = request.app.state.settings, request.query_params
    return render(
        request,
        "runs.html",
        text=(given.get("q") or given.get("find", "")).strip(),
        chosen={name: given.get(name, "") for name in _FIELDS},
        choices={
            "state": [*State, "closed"],
            "outcome": list(Outcome),
            "kind": FINDING_KINDS,
            "symptom": [ANY_SYMPTOM, *settings.symptoms.names],
            "only": ["looping_now", "pinned"],
        },
        dimensions=dimension_names(settings),
        **values,
    )


def _show_form(request: Request, mistake: Mistake) -> Response:
    where = request.query_params.getlist("where")
    return _render(request, page=None, query=None, where=where, mistake=mistake, status=mistake.status)


@router.get("/runs")
@on_mistake(_show_form)
def show_runs(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    where: WhereDep,
    q: FormText = "",
    find: FormText = "",
    session_id: FormText = "",
    user_id: FormText = "",
    period: PeriodName | Literal[""] = "",
    since: Since = None,
    until: Until = None,
    state: State | Literal["", "closed"] = "",
    outcome: Outcome | Literal[""] = "",
    kind: FindingKind | Literal[""] = "",
    symptom: Annotated[str, Query(max_length=200)] = "",
    tool: FormText = "",
    error: FormText = "",
    score: FormText = "",
    only: Literal["", "looping_now", "pinned"] = "",
    with_metric: FormText = "",
    without_metric: FormText = "",
    sort: RunSort = "-first_seen",
    cursor: Cursor = None,
) -> Response:
    """List runs. `q` is the search box, and `find` is its name in older links."""
    text, score = (q or find).strip(), score.strip()
    end = to_nanoseconds(until) if until else store.clock.now()
    with checking("symptom"):
        symptoms = known_symptoms(_listed(symptom), settings)
    query = RunQuery(
        q=text or None,
        since=to_datetime(max(0, end - PERIODS[period])) if period else since,
        until=until,
        dimension=where,
        session_id=session_id or None,
        user_id=user_id.strip() or None,
        state=[State.COMPLETE, State.INCOMPLETE] if state == "closed" else [state] if state else [],
        outcome=[outcome] if outcome else [],
        kind=[kind] if kind else [],
        symptom=symptoms,
        tool=_listed(tool),
        error=_listed(error),
        score=[] if score.lower() == _FAILING else _listed(score),
        failing_score=score.lower() == _FAILING or None,
        pinned=only == "pinned" or None,
        looping=only == "looping_now" or None,
        with_metric=with_metric or None,
        without_metric=without_metric or None,
        sort=sort,
        limit=_PAGE_SIZE,
        cursor=cursor,
    )
    page = search_runs(store, settings, query)
    if not cursor and (trace_id := _trace_meant(text, page)):
        return redirect(f"/runs/{trace_id}")
    return _render(request, page=page, query=query, where=where)


def _listed(field: str) -> list[str]:
    return [field.strip()] if field.strip() else []


def _trace_meant(text: str, page: RunPage) -> str | None:
    """Return the one trace that the text names. A whole id may be that of a trace that is not a run."""
    matches = page.search.matches if page.search else []
    if len(matches) == 1 and matches[0].by == "trace_id":
        return matches[0].trace_id
    return text.lower() if not matches and _TRACE_ID.fullmatch(text.lower()) else None
