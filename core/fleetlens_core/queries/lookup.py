"""Summaries, verdicts and steps by trace id, without reading the history."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from fleetlens_core.clock import HOUR
from fleetlens_core.model.run import Run
from fleetlens_core.model.step import Step
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.store import Store, Values, in_chunks

_Keyed = TypeVar("_Keyed", Run, Verdict)
_STRETCHES_PER_QUERY = 50


@dataclass
class _Stretch:
    first: str
    last: str
    trace_ids: list[str]


def first_seen(store: Store, trace_ids: Iterable[str], limits: Values = None) -> dict[str, int]:
    """The other half of each known trace's key."""
    found: dict[str, int] = {}
    for ids in in_chunks(trace_ids):
        found.update(
            store.rows(
                "SELECT trace_id, min(first_seen) FROM trace_index"
                " WHERE trace_id IN {ids:Array(String)} GROUP BY trace_id",
                {"ids": ids},
                limits,
            )
        )
    return found


def summaries(store: Store, keys: Mapping[str, int], limits: Values = None) -> dict[str, Run]:
    """Current summaries for a map of trace id to `first_seen`."""
    return _current(store, Run, "summaries", keys, limits)


def verdicts(store: Store, keys: Mapping[str, int], limits: Values = None) -> dict[str, Verdict]:
    """Current verdicts for a map of trace id to `first_seen`."""
    return _current(store, Verdict, "verdicts", keys, limits)


def steps(store: Store, runs: Iterable[Run], limits: Values = None) -> list[Step]:
    """The steps that these summaries were made from, repeats included, unless they have expired."""
    found: list[Step] = []
    for stretches in in_chunks(_stretches(runs), _STRETCHES_PER_QUERY):
        values: dict[str, object] = {}
        within = []
        for n, stretch in enumerate(stretches):
            values |= {f"first{n}": stretch.first, f"last{n}": stretch.last}
            within.append(f"batch_id BETWEEN {{first{n}:String}} AND {{last{n}:String}}")
        for ids in in_chunks(trace_id for stretch in stretches for trace_id in stretch.trace_ids):
            clauses = f"FROM steps WHERE ({' OR '.join(within)}) AND trace_id IN {{ids:Array(String)}}"
            found += store.select(Step, clauses, {**values, "ids": ids}, limits)
    return found


def _stretches(runs: Iterable[Run]) -> list[_Stretch]:
    """Merge overlapping ranges of batches, so that the time between distant runs is not read."""
    merged: list[_Stretch] = []
    for run in sorted(runs, key=lambda run: run.first_batch):
        if not merged or run.first_batch > merged[-1].last:
            merged.append(_Stretch(run.first_batch, run.last_batch, []))
        merged[-1].last = max(merged[-1].last, run.last_batch)
        merged[-1].trace_ids.append(run.trace_id)
    return merged


def _current(
    store: Store, row_type: type[_Keyed], table: str, keys: Mapping[str, int], limits: Values
) -> dict[str, _Keyed]:
    found: dict[str, _Keyed] = {}
    for ids in in_chunks(sorted(keys, key=keys.__getitem__)):
        # In pairs: with a list of each, every id would be sought in every one of the hours.
        rows = store.select(
            row_type,
            f"FROM {table} FINAL WHERE hour IN {{hours:Array(UInt32)}}"
            " AND (hour, trace_id) IN arrayZip({hours:Array(UInt32)}, {ids:Array(String)})",
            {"hours": [keys[trace_id] // HOUR for trace_id in ids], "ids": ids},
            limits,
        )
        found.update((row.trace_id, row) for row in rows)
    return found
