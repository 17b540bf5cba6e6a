"""Summaries, verdicts and steps by trace id, without reading the history."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from fleetlens_core.clock import HOUR
from fleetlens_core.rows.run import Run
from fleetlens_core.rows.step import Step
from fleetlens_core.rows.verdict import Verdict
from fleetlens_core.store import Store, Values, in_chunks

_Keyed = TypeVar("_Keyed", Run, Verdict)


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
    for chunk in in_chunks(sorted(runs, key=lambda run: run.first_batch)):
        found += store.select(
            Step,
            "FROM steps WHERE batch_id BETWEEN {first:String} AND {last:String}"
            " AND trace_id IN {ids:Array(String)}",
            {
                "first": chunk[0].first_batch,
                "last": max(run.last_batch for run in chunk),
                "ids": [run.trace_id for run in chunk],
            },
            limits,
        )
    return found


def _current(
    store: Store, row_type: type[_Keyed], table: str, keys: Mapping[str, int], limits: Values
) -> dict[str, _Keyed]:
    found: dict[str, _Keyed] = {}
    for ids in in_chunks(sorted(keys, key=keys.__getitem__)):
        rows = store.select(
            row_type,
            f"FROM {table} FINAL WHERE hour IN {{hours:Array(UInt32)}} AND trace_id IN {{ids:Array(String)}}",
            {"hours": sorted({keys[trace_id] // HOUR for trace_id in ids}), "ids": ids},
            limits,
        )
        found.update((row.trace_id, row) for row in rows)
    return found
