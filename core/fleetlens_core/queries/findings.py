"""The `findings` table, which has one row for each version of a finding. The highest version is current.

A finding about a cohort, rather than about one run, has an empty `trace_id`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import COHORT_SCAN_KINDS, Kind
from fleetlens_core.queries.common import IN_BATCHES, OF_TRACES
from fleetlens_core.store import Store, Values, in_chunks
from fleetlens_core.store.feeds import Stream, publish_after_crash, write_batch

TABLE = "findings"


class CitedTraces(NamedTuple):
    """The traces that one finding refers to."""

    trace_id: str
    examples: list[str]
    controls: list[str]


def insert_findings(store: Store, findings: Sequence[Finding]) -> None:
    """Insert findings that already have their batch id. The caller then publishes the batch."""
    store.insert(TABLE, findings)


def publish_findings(store: Store, findings: Sequence[Finding]) -> None:
    write_batch(store, Stream.FINDINGS, TABLE, findings)


def publish_findings_after_crash(store: Store, since: int) -> None:
    publish_after_crash(store, Stream.FINDINGS, TABLE, since)


def findings_in_batches(store: Store, batch_ids: Sequence[str]) -> list[Finding]:
    """Return the latest version of each finding in these batches."""
    clauses = f"FROM findings WHERE {IN_BATCHES} ORDER BY version DESC LIMIT 1 BY id"
    return store.select(Finding, clauses, {"ids": list(batch_ids)})


def traces_cited_in_batches(store: Store, batch_ids: Sequence[str]) -> list[CitedTraces]:
    rows = store.rows(
        f"SELECT trace_id, examples, controls FROM findings WHERE {IN_BATCHES} AND status != 'withdrawn'",
        {"ids": list(batch_ids)},
    )
    return [CitedTraces(*row) for row in rows]


def traces_cited_with(store: Store, trace_ids: Iterable[str]) -> list[CitedTraces]:
    """Return the traces of each finding that cites one of these. It reads every finding, so use it rarely."""
    sql = (
        "SELECT trace_id, examples, controls FROM findings FINAL WHERE status != 'withdrawn'"
        " AND hasAny(arrayConcat([trace_id], examples, controls), {ids:Array(String)})"
    )
    return [CitedTraces(*row) for ids in in_chunks(trace_ids) for row in store.rows(sql, {"ids": ids})]


def findings_of_traces(store: Store, trace_ids: Iterable[str]) -> list[Finding]:
    """Return the traces' current findings, including withdrawn ones."""
    clauses = f"FROM findings FINAL WHERE {OF_TRACES}"
    return [each for ids in in_chunks(trace_ids) for each in store.select(Finding, clauses, {"ids": ids})]


def findings_by_key(store: Store, keys: Sequence[tuple[str, str]], limits: Values = None) -> list[Finding]:
    """Return the current findings for these (trace id, finding id) pairs, sorted by finding id."""
    return store.select(
        Finding,
        "FROM findings FINAL WHERE trace_id IN {traces:Array(String)} AND id IN {ids:Array(String)}"
        " ORDER BY id",
        {"traces": [trace_id for trace_id, _ in keys], "ids": [finding_id for _, finding_id in keys]},
        limits,
    )


def cohort_scan_findings(store: Store, limit: int) -> list[Finding]:
    """Return the findings that the cohort scan made: active ones first, then the newest."""
    return _cohort_findings(store, COHORT_SCAN_KINDS, limit)


def environment_fault_findings(store: Store, limit: int) -> list[Finding]:
    """Return the findings about a failing tool, provider or node: active ones first, then the newest."""
    return _cohort_findings(store, [Kind.ENVIRONMENT_FAULT], limit)


def drift_findings(store: Store, limit: int) -> list[Finding]:
    """Return the findings about a release that behaves differently: active ones first, then the newest."""
    return _cohort_findings(store, [Kind.DRIFT], limit)


def _cohort_findings(store: Store, kinds: Sequence[Kind], limit: int) -> list[Finding]:
    return store.select(
        Finding,
        "FROM findings FINAL WHERE trace_id = '' AND kind IN {kinds:Array(String)}"
        f" ORDER BY status = 'active' DESC, detected_at DESC LIMIT {limit:d}",
        {"kinds": [kind.value for kind in kinds]},
    )


def all_findings(store: Store) -> list[Finding]:
    """Return every finding that was not withdrawn, oldest first. Use this only on a small store."""
    return store.select(Finding, "FROM findings FINAL WHERE status != 'withdrawn' ORDER BY detected_at, id")


def example_findings(store: Store) -> list[Finding]:
    """Return one active finding of each kind about a run, and the active findings about cohorts."""
    return store.select(
        Finding,
        "FROM findings FINAL WHERE status = 'active'"
        " ORDER BY informational, detected_at DESC LIMIT 1 BY kind, if(trace_id = '', id, '') LIMIT 100",
    )


def count_findings_by_kind(store: Store) -> dict[str, int]:
    sql = "SELECT kind, count() FROM findings FINAL WHERE status != 'withdrawn' GROUP BY kind ORDER BY kind"
    return dict(store.rows(sql))
