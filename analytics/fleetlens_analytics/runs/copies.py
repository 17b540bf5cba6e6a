"""Finds copies: model calls that a second instrumentation recorded again, in a separate trace."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import polars as pl

from fleetlens_core.clock import MINUTE, SECOND

_MAX_RECORDS = 4  # of one call. A response id that more spans share comes from a mock or a cache.
_NEARBY = 2 * MINUTE
_CLOCK_SKEW = 2 * SECOND
_OVERHEAD = 2 * SECOND  # how far a framework's span may extend beyond its client's span, at either end
_ROUNDING = SECOND // 1000
_MAX_COMPARED = 16


class Call(NamedTuple):
    """One row of the frames of model calls that `queries.steps` returns."""

    trace_id: str
    span_id: str
    lone: bool
    """The span has no parent."""
    instrumentation: str
    started_at: int
    ended_at: int
    output_tokens: int | None
    response_id: str
    response: int
    """A hash of `response_id`."""
    usage: int
    """A hash of the service, the token counts and the error class. 0 if there are no counts or error."""


def find_copies(known: pl.DataFrame, new: pl.DataFrame) -> dict[Call, Call]:
    """Map each copy to its original, for the pairs in which either call is new. `known` includes `new`.

    Whether a call is a copy depends only on the two calls, so their order of arrival does not matter.
    """
    earliest, latest = new.select(pl.min("ended_at"), last=pl.max("ended_at")).row(0)
    near = known.filter(pl.col("ended_at").is_between(earliest - _NEARBY, latest + _NEARBY))
    pairs = [*_by_usage(near, new), *_by_response(near, new)]
    new_ids = set(new["span_id"]) if pairs else set()
    return {
        copy: original for original, copy in pairs if copy.span_id in new_ids or original.span_id in new_ids
    }


def _groups(calls: pl.DataFrame, key: str, condition: pl.Expr) -> Iterator[list[Call]]:
    """Yield the groups of calls that share a key and meet the condition, each in order of end."""
    shared = calls.filter(pl.col(key).is_duplicated())
    if shared.height:
        shared = shared.filter(condition.over(key)).unique(["trace_id", "span_id"])
        groups: dict[int, list[Call]] = {}
        for call in map(Call._make, shared.sort("ended_at").iter_rows()):
            groups.setdefault(getattr(call, key), []).append(call)
        yield from groups.values()


def _by_response(near: pl.DataFrame, new: pl.DataFrame) -> Iterator[tuple[Call, Call]]:
    ids = new.filter(pl.col("response_id") != "")["response"]
    across_traces = (pl.col("trace_id").n_unique() > 1) & (pl.col("span_id").n_unique() <= _MAX_RECORDS)
    for group in _groups(near.filter(pl.col("response").is_in(ids.implode())), "response", across_traces):
        for original, copy in permutations(group, 2):
            if _rank(original) < _rank(copy) and _is_same_response(original, copy):
                yield original, copy


def _rank(call: Call) -> tuple[bool, int, int, str]:
    """The original sorts first: a call that has a parent comes first, and then the outer call."""
    return call.lone, call.started_at, -call.ended_at, call.trace_id


def _is_same_response(original: Call, copy: Call) -> bool:
    """Check two calls with one response id. A cache reuses ids later, and a mock reuses them at once."""
    outputs = original.output_tokens, copy.output_tokens
    if original.trace_id == copy.trace_id or (None not in outputs and outputs[0] != outputs[1]):
        return False
    apart = max(original.started_at, copy.started_at) - min(original.ended_at, copy.ended_at)
    only_copy_is_lone = copy.lone and not original.lone
    return apart <= _CLOCK_SKEW and (only_copy_is_lone or original.instrumentation != copy.instrumentation)


def _by_usage(near: pl.DataFrame, new: pl.DataFrame) -> Iterator[tuple[Call, Call]]:
    """Match calls by usage. A failed call has no response id, and an attribute limit can drop the id."""
    if not near["lone"].any():
        return
    usages = new.filter(pl.col("usage") != 0)["usage"]
    mixed = pl.col("lone").any() & (pl.col("instrumentation").n_unique() > 1)
    for group in _groups(near.filter(pl.col("usage").is_in(usages.implode())), "usage", mixed):
        ends = [call.ended_at for call in group]
        for copy in (call for call in group if call.lone):
            first = bisect_left(ends, copy.ended_at - _ROUNDING)
            around = (call for call in group[first : first + _MAX_COMPARED] if _wraps(call, copy))
            if original := next(around, None):
                yield original, copy


def _wraps(original: Call, copy: Call) -> bool:
    """Return True if the original looks like a framework's span around the client's span `copy`."""
    return (
        original.trace_id != copy.trace_id
        and original.instrumentation != copy.instrumentation
        and (original.response == copy.response or not original.response_id or not copy.response_id)
        and -_ROUNDING <= copy.started_at - original.started_at <= _OVERHEAD
        and original.ended_at - copy.ended_at <= _OVERHEAD
        and _rank(original) < _rank(copy)
    )
