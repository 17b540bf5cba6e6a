"""Findings, one at a time and in lists. Withdrawn ones are never shown."""

from typing import Literal

from fleetlens_api import models
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.paging import Page, encode_cursor
from fleetlens_api.parameters import TraceId, time_range
from fleetlens_api.services.listing import ListQuery, Where, dollars, rank_of, resume
from fleetlens_core.model.finding import Finding
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_SORTS = {"detected_at": "detected_at", "wasted_usd": dollars("wasted_usd")}
_SHOWN = Where("status != 'withdrawn'")


class FindingQuery(ListQuery):
    """`since` and `until` apply to `detected_at`. A dimension matches the run's or the cohort's."""

    trace_id: TraceId | None = None
    status: Literal["active", "resolved"] | None = None
    sort: Literal["detected_at", "-detected_at", "wasted_usd", "-wasted_usd"] = "-detected_at"
    """`-` is descending. Unknown values come last either way."""


def get_finding(store: Store, settings: Settings, finding_id: str) -> models.Finding:
    where = _SHOWN.also("id = {id:String}", id=finding_id)
    if found := _read(store, settings, where):
        return found[finding_id]
    raise ApiError(
        Code.NOT_FOUND, "There is no such finding. It may have expired, or later evidence withdrew it."
    )


def list_findings(store: Store, settings: Settings, query: FindingQuery) -> Page[models.Finding]:
    """Finds the page's keys first, so that only its own evidence is read."""
    rank = rank_of(query.sort, _SORTS)
    where = _filters(query, settings)
    if query.cursor:
        after, last_id = resume(query.cursor, query.sort)
        where = where.also(
            f"({rank}, id) > ({{after:Int64}}, {{after_id:String}})", after=after, after_id=last_id
        )
    keys = store.rows(
        f"SELECT {rank} AS rank, id, trace_id FROM findings FINAL WHERE {where.sql}"
        f" ORDER BY rank, id LIMIT {query.limit + 1:d}",
        where.values,
        settings.queries.limits(),
    )
    if not keys:
        return Page(items=[], next=None)
    pairs = [(trace_id, finding_id) for _, finding_id, trace_id in keys[: query.limit]]
    served = _SHOWN.also("(trace_id, id) IN {pairs:Array(Tuple(String, String))}", pairs=pairs)
    found = _read(store, settings, served)
    return Page(
        items=[found[finding_id] for _, finding_id in pairs if finding_id in found],
        next=encode_cursor((query.sort, *keys[-2][:2])) if len(keys) > query.limit else None,
    )


def _filters(query: FindingQuery, settings: Settings) -> Where:
    since, until = time_range(query.since, query.until)
    where = _SHOWN.also(
        "detected_at >= {since:Int64} AND detected_at < {until:Int64}", since=since, until=until
    )
    for index, (name, values) in enumerate(query.dimensions(settings).items()):
        where = where.dimension("if(cohort[{0}] != '', cohort[{0}], dimensions[{0}])", index, name, values)
    if query.session_id:
        where = where.sent_as("session_id", "sessions", [query.session_id])
    for column, value in (("trace_id", query.trace_id), ("status", query.status)):
        where = where.one_of(column, column, [value] if value else [])
    return where.one_of("kind", "kinds", query.kind)


def _read(store: Store, settings: Settings, where: Where) -> dict[str, models.Finding]:
    clauses = f"FROM findings FINAL WHERE {where.sql}"
    rows = store.select(Finding, clauses, where.values, settings.queries.limits())
    return {row.id: models.finding_model(row) for row in rows}
