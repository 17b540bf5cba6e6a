"""Runs, one at a time and in lists."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from fleetlens_analytics.cohorts.selection import OWN_COLUMN
from fleetlens_api import models
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.paging import Page, encode_cursor
from fleetlens_api.parameters import time_range
from fleetlens_api.services.listing import ListQuery, Repeatable, Where, dollars, rank_of, resume
from fleetlens_api.services.standing import standing
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.run import Outcome, State
from fleetlens_core.queries import lookup
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, Values

_SORTS = {
    "first_seen": "first_seen",
    "started_at": "started_at",
    "duration_seconds": "ended_at - started_at",
    "cost_usd": dollars("cost_usd"),
    "input_tokens": "input_tokens",
    "spans": "spans",
}
RunSort = Literal[
    "first_seen", "-first_seen", "started_at", "-started_at", "duration_seconds", "-duration_seconds",
    "cost_usd", "-cost_usd", "input_tokens", "-input_tokens", "spans", "-spans",
]  # fmt: skip

_WINDOW_GROWTH = 8  # covers 90 days in five statements
_CANDIDATES_PER_RUN = 3  # allows for old versions that are not merged away yet
_MOST_CANDIDATES = 2000  # their keys must fit in one bound parameter


class RunQuery(ListQuery):
    """`since` and `until` apply to `started_at`."""

    state: Annotated[list[State], Repeatable] = []
    outcome: Annotated[list[Outcome], Repeatable] = []
    """`unknown` matches the runs whose outcome is null."""
    failing_score: bool | None = None
    """Whether any of its scores fails."""
    sort: RunSort = "-first_seen"
    """`-` is descending. Unknown values come last either way."""


class _Key(NamedTuple):
    rank: int
    trace_id: str
    first_seen: int


def get_run(store: Store, settings: Settings, trace_id: str) -> models.Run:
    trace = standing(store, settings, trace_id)
    if trace.summary is None:
        raise ApiError(Code.NOT_FOUND, f"There is no run {trace_id}: it has not arrived, or it has expired.")
    if not trace.summary.is_run:
        raise ApiError(
            Code.NOT_FOUND,
            f"Trace {trace_id} has no GenAI span, so it is not a run. See /api/v1/traces/{trace_id}.",
        )
    return models.run_model(trace.summary, trace.verdict)


def list_runs(store: Store, settings: Settings, query: RunQuery) -> Page[models.Run]:
    """Finds the page's keys from a few narrow columns, and only then reads whole rows."""
    limits = settings.queries.limits()
    rank = rank_of(query.sort, _SORTS)
    where = _filters(query, settings)
    if query.session_id:
        where = _in_session(store, where, query.session_id, limits)
    resumed_at = None
    if query.cursor:
        resumed_at, last_id = resume(query.cursor, query.sort)
        where = where.also(
            f"({rank}, trace_id) > ({{after:Int64}}, {{after_id:String}})", after=resumed_at, after_id=last_id
        )
    keys: list[_Key] = []
    for low, high in _windows(store, query, resumed_at, limits):
        window = where.also("hour BETWEEN {low:UInt32} AND {high:UInt32}", low=low, high=high)
        keys += _current_keys(store, rank, window, query.limit + 1 - len(keys), limits)
        if len(keys) > query.limit:
            break
    served = {key.trace_id: key.first_seen for key in keys[: query.limit]}
    runs, verdicts = lookup.summaries(store, served, limits), lookup.verdicts(store, served, limits)
    return Page(
        items=[models.run_model(runs[each], verdicts.get(each)) for each in served if each in runs],
        next=encode_cursor((query.sort, *keys[-2][:2])) if len(keys) > query.limit else None,
    )


def _filters(query: RunQuery, settings: Settings) -> Where:
    where = Where("is_run")
    if query.since or query.until:
        since, until = time_range(query.since, query.until)
        where = where.also(
            "started_at >= {since:Int64} AND started_at < {until:Int64}", since=since, until=until
        )
    for index, (name, values) in enumerate(query.dimensions(settings).items()):
        if name in OWN_COLUMN:
            where = where.sent_as(name, name, values)
        else:
            where = where.dimension("dimensions[{0}]", index, name, values)
    if query.kind:
        where = where.also("hasAny(finding_kinds, {kinds:Array(String)})", kinds=list(map(str, query.kind)))
    if query.failing_score is not None:
        where = where.also("failing_score" if query.failing_score else "NOT failing_score")
    where = where.one_of("state", "states", query.state)
    return where.one_of("if(state = 'open', 'unknown', outcome)", "outcomes", query.outcome)


def _in_session(store: Store, where: Where, session_id: str, limits: Values) -> Where:
    """The index finds only an id as it is stored, so a redacted one is sought only if that fails."""
    stored = "session_id = {session:String}"
    if store.rows(f"SELECT 1 FROM summaries WHERE {stored} LIMIT 1", {"session": session_id}, limits):
        return where.also(stored, session=session_id)
    return where.sent_as("session_id", "sessions", [session_id])


def _windows(
    store: Store, query: RunQuery, resumed_at: int | None, limits: Values
) -> Iterator[tuple[int, int]]:
    """Ranges of the table's `hour` key, in the list's order. Most pages need only the first."""
    low, high = store.rows("SELECT min(hour), max(hour) FROM summaries", None, limits)[0]
    # A span can claim to start at most a day after it arrives, but any time before.
    low = max(low, (time_range(query.since, query.until)[0] - DAY) // HOUR)
    if query.sort == "-first_seen":
        high = high if resumed_at is None else min(high, -resumed_at // HOUR)
    elif query.sort == "first_seen":
        low = low if resumed_at is None else max(low, resumed_at // HOUR)
    width = 2 if query.sort.endswith("first_seen") else high - low + 1
    while low <= high:
        if query.sort.startswith("-"):
            yield max(low, high - width + 1), high
            high -= width
        else:
            yield low, min(high, low + width - 1)
            low += width
        width *= _WINDOW_GROWTH


def _current_keys(store: Store, rank: str, where: Where, count: int, limits: Values) -> list[_Key]:
    """The first keys by current summaries.

    FINAL reads every column that it needs for every row, while a plain scan stops at the filter. So
    candidates come from a plain scan, which also sees old versions, and FINAL confirms only those.
    """

    def keys(table: str, among: Where, most: int) -> list[_Key]:
        sql = f"SELECT {rank} AS rank, trace_id, first_seen FROM {table} WHERE {among.sql}"
        rows = store.rows(f"{sql} ORDER BY rank, trace_id LIMIT {most:d}", among.values, limits)
        return [_Key(*row) for row in rows]

    asked = min(count * _CANDIDATES_PER_RUN, _MOST_CANDIDATES)
    candidates = keys("summaries", where, asked)
    if not candidates:
        return []
    pairs = sorted({(key.first_seen // HOUR, key.trace_id) for key in candidates})
    among = where.also("(hour, trace_id) IN {pairs:Array(Tuple(UInt32, String))}", pairs=pairs)
    confirmed = keys("summaries FINAL", among, count)
    # Past the last candidate there may be runs that the scan did not reach.
    if len(candidates) < asked or (len(confirmed) == count and confirmed[-1] <= candidates[-1]):
        return confirmed
    return keys("summaries FINAL", where, count)
