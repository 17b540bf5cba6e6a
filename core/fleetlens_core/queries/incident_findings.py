"""The table `incident_findings`: which findings belong to which incident.

An incident's figures are always recounted from this table, so a finding that arrives twice changes nothing.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fleetlens_core.clock import HOUR
from fleetlens_core.model.incident import IMPACT_WINDOW, MAX_EXAMPLES, IncidentFinding
from fleetlens_core.store import Store, Values, in_chunks

_MAX_AGENTS = 10_000
_MAX_ACCEPTABLE = 10_000


def insert(store: Store, rows: Sequence[IncidentFinding]) -> None:
    store.insert("incident_findings", rows)


def latest_by_finding(store: Store, finding_ids: Iterable[str]) -> dict[str, IncidentFinding]:
    """Return each finding's row in the latest incident that it joined."""
    return {
        row.finding_id: row
        for ids in in_chunks(finding_ids)
        for row in store.select(
            IncidentFinding,
            "FROM incident_findings WHERE finding_id IN {ids:Array(String)}"
            " ORDER BY joined_at DESC, version DESC LIMIT 1 BY finding_id",
            {"ids": ids},
        )
    }


def active(store: Store, incident_ids: Sequence[str]) -> list[IncidentFinding]:
    return store.select(
        IncidentFinding,
        "FROM incident_findings FINAL WHERE incident_id IN {ids:Array(String)} AND status = 'active'",
        {"ids": list(incident_ids)},
    )


def finding_ids_page(
    store: Store, incident_id: str, *, after: str, limit: int, limits: Values = None
) -> list[tuple[str, str]]:
    """Return (trace id, finding id) pairs in order of finding id. Withdrawn findings are left out."""
    return store.rows(
        "SELECT trace_id, finding_id FROM incident_findings FINAL WHERE incident_id = {id:String}"
        " AND finding_id > {after:String} AND status != 'withdrawn' ORDER BY finding_id LIMIT {limit:UInt32}",
        {"id": incident_id, "after": after, "limit": limit},
        limits,
    )


def acceptable_finding_ids(store: Store, incident_id: str, limits: Values = None) -> list[str]:
    """Return the active findings about a cohort's metric. An operator can accept their new levels."""
    rows = store.rows(
        "SELECT finding_id FROM incident_findings FINAL WHERE incident_id = {id:String}"
        f" AND status = 'active' AND metric != '' AND trace_id = '' LIMIT {_MAX_ACCEPTABLE}",
        {"id": incident_id},
        limits,
    )
    return [finding_id for (finding_id,) in rows]


def counts_by_hour(
    store: Store, incident_ids: Iterable[str], since: int, until: int
) -> list[tuple[str, int, int]]:
    """Return (incident id, hour since the epoch, findings that joined in that hour)."""
    return [
        row
        for ids in in_chunks(incident_ids)
        for row in store.rows(
            f"SELECT incident_id, intDiv(joined_at, {HOUR}) AS hour, count() FROM incident_findings FINAL"
            " WHERE incident_id IN {ids:Array(String)} AND status != 'withdrawn'"
            " AND joined_at >= {since:Int64} AND joined_at < {until:Int64} GROUP BY incident_id, hour",
            {"ids": ids, "since": since, "until": until},
        )
    ]


def overlap(store: Store, incident_ids: Sequence[str], trace_ids: Sequence[str]) -> tuple[int, int]:
    """Return how many of the traces are in the incidents, and how many runs those incidents have in total.

    The total covers only the incidents that contain at least one of the traces.
    """
    ((matches, runs),) = store.rows(
        "SELECT sum(matches), sum(runs) FROM (SELECT uniqExact(trace_id) AS runs,"
        " uniqExactIf(trace_id, trace_id IN {traces:Array(String)}) AS matches"
        " FROM incident_findings FINAL WHERE incident_id IN {ids:Array(String)} AND status != 'withdrawn'"
        " GROUP BY incident_id HAVING matches > 0)",
        {"ids": list(incident_ids), "traces": list(trace_ids)},
    )
    return matches, runs


@dataclass(frozen=True)
class FindingTotals:
    """Totals over an incident's findings.

    Withdrawn findings are left out. Informational findings count only if the incident has no others.
    "Recent" means within `IMPACT_WINDOW` of the latest finding, or for money, of the present.
    """

    findings: int
    sessions: int
    active: bool
    informational: bool
    sure: bool
    late: bool
    wasted_usd: float | None
    onset: int
    """The earliest onset. Late findings are ignored if there are others, so a backfill does not move it."""
    last_detected_at: int
    last_seen: int
    recent_runs: int
    recent_sessions: int
    recent_onset: int
    recent_usd: float | None
    accepted: bool
    metric_count: int
    agents: list[str]
    """In the order in which they joined."""
    environment: str
    # The rest describe the main finding: active before resolved, then the largest effect, then the latest.
    metric: str
    cohort: dict[str, str]
    effect: float | None
    size: float
    session_share: float | None
    summary: str
    span_id: str
    examples: list[str]
    """The main finding's traces, then the latest traces. The list may hold repeats and empty strings."""


# The columns are in the order of the fields above. `counted` marks the rows that count, and the row with
# the highest `priority` is the main finding.
_TOTALS = f"""
    SELECT incident_id, countIf(counted), uniqExactIf(session, counted), max(counted AND status = 'active'),
        NOT max(any_alerting), max(counted AND sure), min(late OR NOT counted), sumIf(wasted_usd, counted),
        argMin(onset, (NOT counted, late, onset)), max(latest), maxIf(seen_at, counted OR NOT any_valid),
        countIf(recent), uniqExactIf(session, recent), minIf(onset, recent),
        sumIf(wasted_usd, counted AND seen_at > {{now:Int64}} - {IMPACT_WINDOW}),
        max(counted AND accepted), uniqExactIf(metric, counted),
        arrayMap(pair -> pair.2, groupArraySortedIf({_MAX_AGENTS})((agent_joined_at, agent), first_of_agent)),
        max(environment),
        argMax(metric, priority), argMax(cohort, priority), argMax(effect, priority), argMax(size, priority),
        argMax(session_share, priority), argMax(summary, priority), argMax(span_id, priority),
        arrayConcat(
            argMax(arrayPushFront(examples, trace_id), priority),
            arrayMap(pair -> pair.2, groupArraySortedIf({MAX_EXAMPLES})((-detected_at, trace_id), counted)))
    FROM (
        SELECT *, counted AND detected_at > latest - {IMPACT_WINDOW} AS recent,
            (counted, status = 'active', size, recent, sure, detected_at, finding_id) AS priority,
            min(joined_at) OVER (PARTITION BY incident_id, agent) AS agent_joined_at,
            agent != '' AND row_number() OVER (PARTITION BY incident_id, agent) = 1 AS first_of_agent
        FROM (
            SELECT *, valid AND (NOT informational OR NOT any_alerting) AS counted,
                max(if(valid AND (NOT informational OR NOT any_alerting), detected_at, 0))
                    OVER incident AS latest
            FROM (
                SELECT *, status != 'withdrawn' AS valid,
                    max(status != 'withdrawn') OVER incident AS any_valid,
                    max(status != 'withdrawn' AND NOT informational) OVER incident AS any_alerting
                FROM incident_findings FINAL WHERE incident_id IN {{ids:Array(String)}}
                WINDOW incident AS (PARTITION BY incident_id)
            ) WINDOW incident AS (PARTITION BY incident_id)
        )
    ) GROUP BY incident_id
"""


def totals(store: Store, incident_ids: Iterable[str], now: int) -> dict[str, FindingTotals]:
    return {
        incident_id: FindingTotals(*values)
        for ids in in_chunks(incident_ids)
        for incident_id, *values in store.rows(_TOTALS, {"ids": ids, "now": now})
    }
