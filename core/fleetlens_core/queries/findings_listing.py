"""Reads the `findings` table for the API: one finding, or a filtered and sorted page.

Withdrawn findings are never returned.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.listing import Position, Where, nanodollars, rank_expression
from fleetlens_core.store import Store, Values

_SORT_EXPRESSIONS = {"detected_at": "detected_at", "wasted_usd": nanodollars("wasted_usd")}
_NOT_WITHDRAWN = Where("status != 'withdrawn'")


@dataclass(frozen=True, kw_only=True)
class FindingFilter:
    """An empty or None field allows any value."""

    since: int
    until: int
    """Selects findings detected from `since` up to, but excluding, `until`."""
    dimensions: Mapping[str, Sequence[str]]
    """The allowed values of each dimension. The cohort's value is checked if it has one, else the run's."""
    session_id: str | None
    trace_id: str | None
    status: str | None
    kinds: Sequence[Kind]


def finding_by_id(store: Store, finding_id: str, limits: Values = None) -> Finding | None:
    return _read(store, _NOT_WITHDRAWN.also("id = {id:String}", id=finding_id), limits).get(finding_id)


def page_of_findings(
    store: Store,
    wanted: FindingFilter,
    *,
    sort: str,
    after: Position | None,
    limit: int,
    limits: Values = None,
) -> tuple[list[Finding], Position | None]:
    """Return a page, and the `after` for the next page (None if this page is the last)."""
    rank = rank_expression(sort, _SORT_EXPRESSIONS)
    where = _condition(wanted).after(rank, "id", after)
    # Find the keys first, so that the large `evidence` column is read only for the findings on the page.
    keys = store.rows(
        f"SELECT {rank} AS rank, id, trace_id FROM findings FINAL WHERE {where.sql}"
        f" ORDER BY rank, id LIMIT {limit + 1:d}",
        where.values,
        limits,
    )
    if not keys:
        return [], None
    pairs = [(trace_id, finding_id) for _, finding_id, trace_id in keys[:limit]]
    on_page = _NOT_WITHDRAWN.also("(trace_id, id) IN {pairs:Array(Tuple(String, String))}", pairs=pairs)
    found = _read(store, on_page, limits)
    page = [found[finding_id] for _, finding_id in pairs if finding_id in found]
    return page, Position(*keys[limit - 1][:2]) if len(keys) > limit else None


def _condition(wanted: FindingFilter) -> Where:
    where = _NOT_WITHDRAWN.also(
        "detected_at >= {since:Int64} AND detected_at < {until:Int64}", since=wanted.since, until=wanted.until
    )
    for index, (name, values) in enumerate(wanted.dimensions.items()):
        where = where.dimension("if(cohort[{0}] != '', cohort[{0}], dimensions[{0}])", index, name, values)
    if wanted.session_id:
        where = where.one_of_before_redaction("session_id", "sessions", [wanted.session_id])
    for column, value in (("trace_id", wanted.trace_id), ("status", wanted.status)):
        where = where.one_of(column, column, [value] if value else [])
    return where.one_of("kind", "kinds", wanted.kinds)


def _read(store: Store, where: Where, limits: Values) -> dict[str, Finding]:
    rows = store.select(Finding, f"FROM findings FINAL WHERE {where.sql}", where.values, limits)
    return {row.id: row for row in rows}
