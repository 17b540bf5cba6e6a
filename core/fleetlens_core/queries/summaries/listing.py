"""Finds the runs on one page of the API's filtered and sorted list of runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.redacted import hash_suffix, stored_hash_suffix
from fleetlens_core.model.run import Outcome, State
from fleetlens_core.model.symptom import ANY_SYMPTOM, SYMPTOM
from fleetlens_core.queries.listing import Position, Where, nanodollars, rank_expression
from fleetlens_core.queries.pins import PINNED_TRACES
from fleetlens_core.queries.summaries import DIMENSIONS_WITH_A_COLUMN
from fleetlens_core.store import Store, Values

_SORT_EXPRESSIONS = {
    "first_seen": "first_seen",
    "started_at": "started_at",
    "duration_seconds": "ended_at - started_at",
    "cost_usd": nanodollars("cost_usd"),
    "input_tokens": "input_tokens",
    "spans": "spans",
}

_RANGE_GROWTH = 8  # covers 90 days in five statements
_CANDIDATES_PER_RUN = 3  # allows for old versions of a summary that ClickHouse has not merged away yet
_MAX_CANDIDATES = 2000  # their keys must fit in one bound parameter
_LOOPING = "state = 'open' AND JSONExtractBool(details, 'loop', 'looping')"
_SCORES = "JSONExtract(score_details, 'Array(Tuple(name String, value Nullable(Float64), label String))')"

ANY_ERROR = "any"
Operator = Literal["<", "<=", "=", ">=", ">"]


class ScoreTest(NamedTuple):
    name: str
    operator: Operator
    value: float | str
    """A number on the score's own scale, or a label."""


@dataclass(frozen=True, kw_only=True)
class RunFilter:
    """An empty or None field allows any value."""

    started: tuple[int, int] | None
    """Selects runs that started from the first time up to, but excluding, the second."""
    dimensions: Mapping[str, Sequence[str]]
    """The allowed values of each dimension."""
    session_id: str | None
    finding_kinds: Sequence[Kind]
    symptoms: Sequence[str] = ()
    failing_score: bool | None
    states: Sequence[State]
    outcomes: Sequence[Outcome]
    user_id: str | None = None
    trace_prefix: str | None = None
    tools: Sequence[str] = ()
    errors: Sequence[str] = ()
    """Classes or types of error, or `ANY_ERROR`."""
    scores: Sequence[ScoreTest] = ()
    """A run must pass all of these."""
    pinned: bool | None = None
    looping: bool | None = None
    conditions: Sequence[Where] = ()
    """Further conditions on a summary, such as that it has a value for a metric."""


class _Key(NamedTuple):
    rank: int
    trace_id: str
    first_seen: int


def page_of_runs(
    store: Store, wanted: RunFilter, *, sort: str, after: Position | None, limit: int, limits: Values = None
) -> tuple[dict[str, int], Position | None]:
    """Return a page, and the `after` for the next page (None if this page is the last).

    The page maps each trace id to its `first_seen` time, in list order. Only a few small columns are read
    here. Pass the page to `read_summaries` to get whole rows.
    """
    keys: list[_Key] = []
    for stretch in stretches(store, wanted, sort, after, limits):
        keys += _first_keys(store, run_order(sort), stretch, limit + 1 - len(keys), limits)
        if len(keys) > limit:
            break
    page = {key.trace_id: key.first_seen for key in keys[:limit]}
    return page, Position(*keys[limit - 1][:2]) if len(keys) > limit else None


def run_order(sort: str) -> str:
    """Return the SQL for a run's rank in the list."""
    return rank_expression(sort, _SORT_EXPRESSIONS)


def stretches(
    store: Store, wanted: RunFilter, sort: str, after: Position | None, limits: Values
) -> Iterator[Where]:
    """Yield conditions on `summaries` that together select the rest of the list, in its order."""
    where = _with_lookups(_condition(wanted), wanted)
    if wanted.session_id:
        where = _in_session(store, where, wanted.session_id, limits)
    where = where.after(run_order(sort), "trace_id", after)
    for low, high in _hour_ranges(store, wanted, sort, after, limits):
        yield where.also("hour BETWEEN {low:UInt32} AND {high:UInt32}", low=low, high=high)


def _condition(wanted: RunFilter) -> Where:
    where = Where("is_run")
    if wanted.started:
        since, until = wanted.started
        where = where.also(
            "started_at >= {since:Int64} AND started_at < {until:Int64}", since=since, until=until
        )
    for index, (name, values) in enumerate(wanted.dimensions.items()):
        if name in DIMENSIONS_WITH_A_COLUMN:
            where = where.one_of_before_redaction(name, name, values)
        else:
            where = where.dimension("dimensions[{0}]", index, name, values)
    if wanted.finding_kinds:
        kinds = [kind.value for kind in wanted.finding_kinds]
        where = where.also("hasAny(finding_kinds, {kinds:Array(String)})", kinds=kinds)
    if ANY_SYMPTOM in wanted.symptoms:
        where = where.also(f"mapExists((key, x) -> x > 0 AND startsWith(key, '{SYMPTOM}'), measures)")
    elif wanted.symptoms:
        names = [SYMPTOM + name for name in wanted.symptoms]
        where = where.also("arrayExists(key -> measures[key] > 0, {symptoms:Array(String)})", symptoms=names)
    if wanted.failing_score is not None:
        where = where.also("failing_score" if wanted.failing_score else "NOT failing_score")
    for condition in wanted.conditions:
        where = where.also(condition.sql, **condition.values)
    where = where.one_of("state", "states", wanted.states)
    return where.one_of("if(state = 'open', 'unknown', outcome)", "outcomes", wanted.outcomes)


def _with_lookups(where: Where, wanted: RunFilter) -> Where:
    if wanted.user_id:
        where = _of_user(where, wanted.user_id)
    if wanted.trace_prefix:
        where = where.also("startsWith(trace_id, {trace_prefix:String})", trace_prefix=wanted.trace_prefix)
    if wanted.tools:
        where = where.also("hasAny(tools, {tools:Array(String)})", tools=list(wanted.tools))
    if ANY_ERROR in wanted.errors:
        where = where.also("notEmpty(errors) OR failure != '' OR failed_llm_calls > 0")
    elif wanted.errors:
        # `KeyError` also matches `builtins.KeyError`.
        short = "arrayMap(name -> splitByChar('.', name)[-1], errors)"
        names = f"arrayMap(name -> lowerUTF8(name), arrayConcat(errors, {short}, [failure]))"
        wanted_errors = [error.lower() for error in wanted.errors]
        where = where.also(f"hasAny({names}, {{errors:Array(String)}})", errors=wanted_errors)
    for index, test in enumerate(wanted.scores):
        where = _with_score(where, f"score{index}", test)
    if wanted.pinned is not None:
        where = where.also(f"trace_id {'IN' if wanted.pinned else 'NOT IN'} ({PINNED_TRACES})")
    if wanted.looping is not None:
        where = where.also(_LOOPING if wanted.looping else f"NOT ({_LOOPING})")
    return where


def _with_score(where: Where, parameter: str, test: ScoreTest) -> Where:
    """Require a score of that name, from any source but a person, that passes the test."""
    if isinstance(test.value, str):
        passes = f"lowerUTF8(s.label) = lowerUTF8({{{parameter}:String}})"
    else:
        passes = f"ifNull(s.value {test.operator} {{{parameter}:Float64}}, 0)"
    return where.also(
        f"arrayExists(s -> s.name = {{{parameter}_name:String}} AND {passes}, {_SCORES})",
        **{parameter: test.value, f"{parameter}_name": test.name},
    )


def _in_session(store: Store, where: Where, session_id: str, limits: Values) -> Where:
    """Look for the redacted id only if the exact id is not stored, since only the exact id is indexed."""
    exact = "session_id = {session:String}"
    if store.rows(f"SELECT 1 FROM summaries WHERE {exact} LIMIT 1", {"session": session_id}, limits):
        return where.also(exact, session=session_id)
    return where.one_of_before_redaction("session_id", "sessions", [session_id])


def _of_user(where: Where, user_id: str) -> Where:
    """The redaction settings may have changed, so a user's id may be stored both as sent and redacted."""
    indexed = (
        f"{stored_hash_suffix('user_id')} IN ({stored_hash_suffix('{user:String}')}, {{user_hash:String}})"
    )
    where = where.also(indexed, user=user_id, user_hash=hash_suffix(user_id))
    return where.one_of_before_redaction("user_id", "users", [user_id])


def _hour_ranges(
    store: Store, wanted: RunFilter, sort: str, after: Position | None, limits: Values
) -> Iterator[tuple[int, int]]:
    """Yield inclusive ranges of the table's `hour` key to search, in the order of the list.

    A list sorted by `first_seen` follows `hour`, so its ranges start small and grow, and most pages need only
    the first range. Any other sort has one range for the whole table.
    """
    # For the whole table this needs no scan, and a wider range shows a limited caller nothing more.
    low, high = store.unlimited.rows("SELECT min(hour), max(hour) FROM summaries", None, limits)[0]
    if wanted.started:
        # A span's start time can be at most a day after its arrival, but any time before its arrival.
        low = max(low, (wanted.started[0] - DAY) // HOUR)
    if after and sort == "-first_seen":
        high = min(high, -after.rank // HOUR)
    elif after and sort == "first_seen":
        low = max(low, after.rank // HOUR)
    width = 2 if sort.endswith("first_seen") else high - low + 1
    while low <= high:
        if sort.startswith("-"):
            yield max(low, high - width + 1), high
            high -= width
        else:
            yield low, min(high, low + width - 1)
            low += width
        width *= _RANGE_GROWTH


def _first_keys(store: Store, rank: str, where: Where, count: int, limits: Values) -> list[_Key]:
    """Return the keys of the first `count` runs whose current summary meets the condition.

    A query with FINAL reads every column that it needs for every row, while a plain scan filters first.
    So a plain scan finds candidates, including old versions, and FINAL then checks only those candidates.
    """

    def select(table: str, condition: Where, limit: int) -> list[_Key]:
        sql = f"SELECT {rank} AS rank, trace_id, first_seen FROM {table} WHERE {condition.sql}"
        rows = store.rows(f"{sql} ORDER BY rank, trace_id LIMIT {limit:d}", condition.values, limits)
        return [_Key(*row) for row in rows]

    candidate_limit = min(count * _CANDIDATES_PER_RUN, _MAX_CANDIDATES)
    candidates = select("summaries", where, candidate_limit)
    if not candidates:
        return []
    pairs = sorted({(key.first_seen // HOUR, key.trace_id) for key in candidates})
    is_candidate = where.also("(hour, trace_id) IN {pairs:Array(Tuple(UInt32, String))}", pairs=pairs)
    confirmed = select("summaries FINAL", is_candidate, count)
    # If the scan stopped at its limit, the result can be trusted only up to the last candidate.
    if len(candidates) < candidate_limit or (len(confirmed) == count and confirmed[-1] <= candidates[-1]):
        return confirmed
    return select("summaries FINAL", where, count)
