"""The summaries from which loops across a session are found, and each tool's usual repeats are learned."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from fleetlens_core.model.loop import HEALTHY_REPEATS, SESSION_ROUND, SessionRound
from fleetlens_core.queries.common import IN_BATCHES
from fleetlens_core.queries.summaries import LATEST_REVISION
from fleetlens_core.queries.summaries.baselines import RecentRuns
from fleetlens_core.store import Store

_MAX_TOOLS = 10_000


class SessionRun(NamedTuple):
    trace_id: str
    service: str
    tenant: str
    session_id: str
    started_at: int
    ended_at: int
    round: SessionRound


def session_rounds_in_batches(store: Store, batch_ids: Sequence[str]) -> list[SessionRun]:
    """Return the latest revision of each ended run that can be compared with others, in order of start."""
    rows = store.rows(
        "SELECT * FROM (SELECT trace_id, service, dimensions['tenant'], session_id, started_at, ended_at,"
        f" JSONExtractRaw(details, '{SESSION_ROUND}') AS own"
        f" FROM summaries WHERE {IN_BATCHES} AND session_id != '' {LATEST_REVISION})"
        " WHERE own != '' ORDER BY started_at, trace_id",
        {"ids": list(batch_ids)},
    )
    return [SessionRun._make((*row[:-1], msgspec.json.decode(row[-1], type=SessionRound))) for row in rows]


def healthy_repeats(store: Store, recent: RecentRuns, min_runs: int) -> list[tuple[str, str, int]]:
    """Return (service, tool, rounds): the 90th percentile of the runs that repeated the tool harmlessly."""
    return recent.rows(
        store,
        f"SELECT service, entry.1 AS tool, quantileExactHigh(0.9)(entry.2) FROM {recent.table}"
        f" ARRAY JOIN JSONExtractKeysAndValues(details, '{HEALTHY_REPEATS}', 'UInt32') AS entry"
        f" WHERE details LIKE '%{HEALTHY_REPEATS}%' GROUP BY service, tool HAVING count() >= {min_runs:d}"
        f" ORDER BY count() DESC LIMIT {_MAX_TOOLS}",
    )
