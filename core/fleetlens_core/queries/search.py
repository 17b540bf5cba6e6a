"""Finds a phrase in the spans of the runs that meet a filter.

The runs are taken in the order of the list, a *slice* at a time. The first slice is small, so a common phrase
fills a page at once. Each slice reads only its runs' batches, and the index on `search_text` skips the
granules that cannot have the phrase.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

import polars as pl

from fleetlens_core.clock import HOUR
from fleetlens_core.model.redacted import hash_suffix, stored_hash_suffix
from fleetlens_core.model.span import StoredSpan
from fleetlens_core.phrases import forms_of
from fleetlens_core.queries.listing import Position, Where
from fleetlens_core.queries.spans import select_spans
from fleetlens_core.queries.summaries.listing import RunFilter, run_order, stretches
from fleetlens_core.store import Store, Values
from fleetlens_core.store.errors import OverLimitError

TRACE_PREFIX = re.compile(r"[0-9a-fA-F]{6,32}")
"""Text that may be the start of a trace id."""

_FIRST_SLICE = 200  # runs
_LATER_SLICES = 100_000
_AFTER_ALL_BATCHES = "g"  # batch ids are hexadecimal
_MAX_EXCERPT_BYTES = 32 * 2**20  # of all the spans that are read for one page's excerpts
_TABLES = ("hot_spans", "spans")


class MatchedBy(StrEnum):
    TRACE_ID = auto()
    SESSION_ID = auto()
    USER_ID = auto()
    PHRASE = auto()


class Searched(StrEnum):
    """How much of a run's text there was to search."""

    WHOLE = auto()
    CUT = auto()
    NO_CONTENT = auto()
    SAMPLED_OUT = auto()
    EXPIRED = auto()


class Hit(NamedTuple):
    trace_id: str
    first_seen: int
    by: MatchedBy
    span_id: str | None
    """The first span that has the phrase."""
    span_bytes: int | None


@dataclass
class Found:
    hits: list[Hit] = field(default_factory=list)
    runs: dict[Searched, int] = field(default_factory=lambda: dict.fromkeys(Searched, 0))
    """Counts the runs from the start of the page to `next`, whether they match or not."""
    next: Position | None = None
    out_of_time: bool = False


def find_text(
    store: Store,
    wanted: RunFilter,
    text: str,
    *,
    sort: str,
    after: Position | None,
    limit: int,
    seconds: float,
    limits: Values = None,
    timer: Callable[[], float] = time.monotonic,
) -> Found:
    """Return a page of the runs that have the text as a phrase, or as their session, user or trace id.

    No slice is begun after `seconds`. The page may then be short, and `next` says where to go on.
    """
    found, began = Found(), timer()
    try:
        for runs, where in _slices(store, wanted, text, sort, after, limits):
            if found.next and timer() - began > seconds:
                found.out_of_time = True
                return found
            if _add_to_page(found, _search(store, runs, where, text, limits), limit):
                return found
    except OverLimitError:
        if found.next is None:
            raise
        found.out_of_time = True
        return found
    found.next = None
    return found


def spans_of_hits(store: Store, hits: Sequence[Hit], limits: Values = None) -> dict[str, StoredSpan]:
    """Return the span that has the phrase, by trace id, for as many hits as fit in a limit of bytes."""
    pairs, room = [], _MAX_EXCERPT_BYTES
    for hit in hits:
        if hit.span_id and (size := hit.span_bytes or 0) <= room:
            room -= size
            pairs.append((hit.trace_id, hit.span_id))
    condition = "(trace_id, span_id) IN {pairs:Array(Tuple(String, String))}"
    spans = select_spans(store, condition, {"pairs": pairs}, limits) if pairs else []
    return {span.trace_id: span for span in spans}


def _slices(
    store: Store, wanted: RunFilter, text: str, sort: str, after: Position | None, limits: Values
) -> Iterator[tuple[pl.DataFrame, Where]]:
    """Yield runs in list order, with a condition on `summaries` that selects at least those runs."""
    rank, size = run_order(sort), _FIRST_SLICE
    is_named = "{0} = {{text:String}} OR {1} = {{suffix:String}}"
    session, user = (is_named.format(name, stored_hash_suffix(name)) for name in ("session_id", "user_id"))
    trace = "startsWith(trace_id, lower({text:String}))" if TRACE_PREFIX.fullmatch(text) else "0"
    # An open run may have spans that its summary does not count yet.
    columns = f"""{rank} AS rank, trace_id, first_seen, first_batch,
        if(state = 'open', '{_AFTER_ALL_BATCHES}', last_batch) AS newest_batch,
        multiIf({trace}, '{MatchedBy.TRACE_ID}', {session}, '{MatchedBy.SESSION_ID}',
            {user}, '{MatchedBy.USER_ID}', '') AS named"""
    for stretch in stretches(store, wanted, sort, after, limits):
        where = stretch
        while True:
            runs = store.frame(
                f"SELECT {columns} FROM summaries FINAL WHERE {where.sql}"
                f" ORDER BY rank, trace_id LIMIT {size:d}",
                {**where.values, "text": text, "suffix": hash_suffix(text)},
                limits,
            )
            if runs.is_empty():
                break
            last = Position(*runs.row(-1)[:2])
            yield runs, where.up_to(rank, "trace_id", last)
            is_last, size = runs.height < size, _LATER_SLICES
            if is_last:
                break
            where = stretch.after(rank, "trace_id", last)


def _search(store: Store, runs: pl.DataFrame, where: Where, text: str, limits: Values) -> pl.DataFrame:
    """Add to each run how much of it is stored (`searched`), and the first span that has the phrase."""
    patterns = {f"form{at}": _like_pattern(form) for at, form in enumerate(forms_of(text))}
    first_seen = runs["first_seen"].to_numpy()
    values = {
        **where.values,
        **patterns,
        "first_batch": runs["first_batch"].min(),
        "newest_batch": runs["newest_batch"].max(),
        "first_hour": int(first_seen.min()) // HOUR,
        "last_hour": int(first_seen.max()) // HOUR,
    }
    of_runs = f"trace_id IN (SELECT trace_id FROM summaries WHERE {where.sql})"

    def by_trace(totals: str, columns: str, condition: str) -> pl.DataFrame:
        rows = " UNION ALL ".join(
            f"SELECT trace_id, {columns} FROM {table} WHERE {of_runs} AND ({condition})"
            " AND batch_id BETWEEN {first_batch:String} AND {newest_batch:String}"
            for table in _TABLES
        )
        return store.frame(f"SELECT trace_id, {totals} FROM ({rows}) GROUP BY trace_id", values, limits)

    matches = by_trace(
        "argMin(span_id, end_time) AS first_span, argMin(content_bytes, end_time) AS span_bytes",
        "span_id, end_time, content_bytes",
        " OR ".join(f"search_text LIKE {{{name}:String}}" for name in patterns) or "0",
    )
    stored = by_trace(
        "toUInt8(max(has_content)) AS content, toUInt8(max(is_cut)) AS cut", "has_content, is_cut", "1"
    )
    # The sweep deletes a dropped trace one partition at a time. What remains of it is not served.
    dropped = store.frame(
        f"SELECT trace_id, toUInt8(1) AS dropped FROM verdicts FINAL WHERE {of_runs} AND final AND NOT kept"
        " AND hour BETWEEN {first_hour:UInt32} AND {last_hour:UInt32}",
        values,
        limits,
    )
    for frame in (matches, stored, dropped):
        runs = runs.join(frame, on="trace_id", how="left", maintain_order="left")
    is_dropped = pl.col("dropped").is_not_null()
    states = {
        Searched.SAMPLED_OUT: is_dropped,
        Searched.EXPIRED: pl.col("content").is_null(),
        Searched.NO_CONTENT: pl.col("content") == 0,
        Searched.CUT: pl.col("cut") == 1,
    }
    choices = (pl.when(applies).then(pl.lit(state.value)) for state, applies in states.items())
    return runs.with_columns(
        searched=pl.coalesce(*choices, pl.lit(Searched.WHOLE.value)),
        first_span=pl.when(~is_dropped).then("first_span"),
    )


def _add_to_page(found: Found, runs: pl.DataFrame, limit: int) -> bool:
    """Add a searched slice. Return True if the page is full and another run matches."""
    runs = runs.with_row_index("at")
    hits = runs.filter((pl.col("named") != "") | pl.col("first_span").is_not_null())
    room = limit - len(found.hits)
    if is_full := hits.height > room:
        runs = runs.head(hits["at"][room])
    columns = hits.head(room).select("trace_id", "first_seen", "named", "first_span", "span_bytes")
    for trace_id, first_seen, named, span_id, size in columns.rows():
        found.hits.append(Hit(trace_id, first_seen, MatchedBy(named or MatchedBy.PHRASE), span_id, size))
    for state, count in runs["searched"].value_counts().rows():
        found.runs[Searched(state)] += count
    if runs.height:
        found.next = Position(runs["rank"][-1], runs["trace_id"][-1])
    return is_full


def _like_pattern(form: str) -> str:
    return "%" + re.sub(r"[\\%_]", r"\\\g<0>", form) + "%"
