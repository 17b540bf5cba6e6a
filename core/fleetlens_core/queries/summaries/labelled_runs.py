"""Closed runs that name a data set split or a message, for the job that finds repeated work."""

from collections.abc import Sequence
from typing import Any

from fleetlens_core.clock import HOUR
from fleetlens_core.model import Row
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.common import SLOW_QUERY
from fleetlens_core.queries.summaries import CLOSED_RUN, SINCE_HOUR, latest_in_batches
from fleetlens_core.store import Store

SPLIT_LABEL = "dataset_split"
MESSAGE_LABEL = "message_id"

# Builds a JSON object with only the two keys of `details` that the job reads. 123 and 125 are the braces.
_DETAILS = ", ',', ".join(
    f"""'"{kind}":', ifNull(nullIf(JSONExtractRaw(summaries.details, '{kind}'), ''), 'null')"""
    for kind in (Kind.SPLIT_LEAK, Kind.REPLAY_DIVERGENCE)
)
_COLUMNS = (
    "trace_id, agent, dimensions['environment'] AS environment, started_at, labels, finding_kinds,"
    f" concat(char(123), {_DETAILS}, char(125)) AS details"
)
_WITH_LABEL = (
    f"SELECT {_COLUMNS} FROM summaries FINAL WHERE {SINCE_HOUR} AND {CLOSED_RUN}"
    " AND mapContains(labels, {label:String})"
)


class LabelledRun(Row, kw_only=True):
    json_fields = ("details",)

    trace_id: str
    agent: str
    environment: str
    started_at: int
    labels: dict[str, str]
    finding_kinds: list[str]
    details: dict[str, Any] = {}


def labelled_runs_in_batches(store: Store, batch_ids: Sequence[str]) -> list[LabelledRun]:
    """Return the closed runs in these batches that have either label, in order of start time."""
    runs = latest_in_batches(_COLUMNS, CLOSED_RUN + " AND hasAny(mapKeys(labels), {labels:Array(String)})")
    values = {"ids": list(batch_ids), "labels": [SPLIT_LABEL, MESSAGE_LABEL]}
    return store.select(LabelledRun, f"FROM {runs} ORDER BY started_at, trace_id", values)


def first_run_of_each_task(store: Store, since: int, limit: int) -> list[LabelledRun]:
    """Return the first run of each task in each split, in order of start time.

    The limit takes runs from each split in turn, so a large split cannot crowd out a small one.
    """
    query = (
        f"SELECT * FROM (SELECT * FROM ({_WITH_LABEL}) ORDER BY started_at LIMIT 1 BY"
        f" labels['{SPLIT_LABEL}'], labels['task_id'], JSONExtractRaw(details, '{Kind.SPLIT_LEAK}'))"
        f" ORDER BY row_number() OVER (PARTITION BY labels['{SPLIT_LABEL}'] ORDER BY started_at DESC)"
        f" LIMIT {limit:d}"
    )
    return _select(store, query, SPLIT_LABEL, since)


def latest_runs_with_message_id(store: Store, since: int, limit: int) -> list[LabelledRun]:
    """Return the latest runs that name the message they handle, in order of start time."""
    return _select(store, f"{_WITH_LABEL} ORDER BY started_at DESC LIMIT {limit:d}", MESSAGE_LABEL, since)


def _select(store: Store, query: str, label: str, since: int) -> list[LabelledRun]:
    values = {"hour": max(since, 0) // HOUR, "label": label}
    return store.select(LabelledRun, f"FROM ({query}) ORDER BY started_at, trace_id", values, SLOW_QUERY)
