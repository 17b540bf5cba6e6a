"""The Runs page."""

import re
from typing import Literal

from fastapi import APIRouter, Request, Response

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.models.kinds import FindingKind
from fleetlens_api.pages.filters import Field, WhereDep, dimension_names
from fleetlens_api.pages.periods import PERIODS, PeriodName
from fleetlens_api.pages.rendering import render, see_other
from fleetlens_api.paging import Cursor
from fleetlens_api.parameters import Since, Until, instant
from fleetlens_api.services.runs import RunQuery, RunSort, list_runs
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.run import Outcome, State

router = APIRouter()

_PAGE = 50
_TRACE_ID = re.compile(r"[0-9a-f]{32}")


@router.get("/runs")
def show_runs(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    where: WhereDep,
    find: Field = "",
    period: PeriodName | Literal[""] = "",
    since: Since = None,
    until: Until = None,
    state: State | Literal[""] = "",
    outcome: Outcome | Literal[""] = "",
    kind: FindingKind | Literal[""] = "",
    score: Literal["", "failing"] = "",
    sort: RunSort = "-first_seen",
    cursor: Cursor = None,
) -> Response:
    """`find` is a trace id or a session id."""
    end = instant(until) if until else store.clock.now()
    query = RunQuery(
        since=to_datetime(max(0, end - PERIODS[period])) if period else since,
        until=until,
        dimension=where,
        session_id=find.strip() or None,
        state=[state] if state else [],
        outcome=[outcome] if outcome else [],
        kind=[kind] if kind else [],
        failing_score=True if score else None,
        sort=sort,
        limit=_PAGE,
        cursor=cursor,
    )
    page = list_runs(store, settings, query)
    # Session ids can look like trace ids, so a session with runs comes first.
    if not page.items and _TRACE_ID.fullmatch(trace_id := find.strip().lower()):
        return see_other(f"/runs/{trace_id}")
    return render(
        request,
        "runs.html",
        page=page,
        query=query,
        where=where,
        chosen={"period": period, "state": state, "outcome": outcome, "kind": kind, "score": score},
        choices={"state": list(State), "outcome": list(Outcome), "kind": list(FindingKind)},
        dimensions=dimension_names(settings),
    )
