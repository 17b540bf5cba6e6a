"""The table `incident_findings`: which findings belong to which incident.

An incident's figures are always recounted from this table, so a finding that arrives twice changes nothing.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fleetlens_core.clock import HOUR
from fleetlens_core.model.incident import IMPACT_WINDOW, MAX_EXAMPLES, IncidentFinding
from fleetlens_core.model.owners import Owners
from fleetlens_core.queries.owners import all_owners
from fleetlens_core.store import Store, Values, in_chunks

_MAX_AGENTS = 10_000
_MAX_ACCEPTABLE = 10_000
_MAX_ACTIVE = 1_000_000
_MAX_RELATED_CAUSES = 50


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


def active(store: Store, incident_ids: Sequence[str], limit: int = _MAX_ACTIVE) -> list[IncidentFinding]:
    return store.select(
        IncidentFinding,
        "FROM incident_findings FINAL WHERE incident_id IN {ids:Array(String)} AND status = 'active'"
        f" ORDER BY joined_at DESC, finding_id LIMIT {limit:d}",
        {"ids": list(incident_ids)},
    )


def with_stage_in_open_incidents(store: Store, trace_ids: Iterable[str]) -> list[IncidentFinding]:
    return [
        row
        for ids in in_chunks(trace_ids)
        for row in store.select(
            IncidentFinding,
            "FROM incident_findings FINAL WHERE trace_id IN {ids:Array(String)} AND stage > 0"
            " AND incident_id IN (SELECT id FROM incidents FINAL WHERE ended_at IS NULL AND NOT standing)"
            " AND status != 'withdrawn' ORDER BY joined_at",
            {"ids": ids},
        )
    ]


def unexplained(store: Store, incident_ids: Iterable[str], limit: int) -> list[IncidentFinding]:
    """Return related findings about runs that have none of their incident's main findings."""
    valid = "incident_id IN {ids:Array(String)} AND status != 'withdrawn'"
    return [
        row
        for ids in in_chunks(incident_ids)
        for row in store.select(
            IncidentFinding,
            f"FROM incident_findings FINAL WHERE {valid} AND related AND trace_id != ''"
            " AND (incident_id, trace_id) NOT IN ("
            f"SELECT incident_id, trace_id FROM incident_findings FINAL WHERE {valid} AND NOT related)"
            f" ORDER BY joined_at, finding_id LIMIT {limit:d}",
            {"ids": ids},
        )
    ]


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
        f" AND status = 'active' AND metric != '' AND trace_id = '' AND NOT related LIMIT {_MAX_ACCEPTABLE}",
        {"id": incident_id},
        limits,
    )
    return [finding_id for (finding_id,) in rows]


def counts_by_hour(
    store: Store, incident_ids: Iterable[str], since: int, until: int
) -> list[tuple[str, str, int, int]]:
    """Return (incident id, kind, hour since the epoch, main findings that joined in that hour)."""
    return [
        row
        for ids in in_chunks(incident_ids)
        for row in store.rows(
            f"SELECT incident_id, kind, intDiv(joined_at, {HOUR}) AS hour, count()"
            " FROM incident_findings FINAL"
            " WHERE incident_id IN {ids:Array(String)} AND status != 'withdrawn' AND NOT related"
            " AND joined_at >= {since:Int64} AND joined_at < {until:Int64} GROUP BY incident_id, kind, hour",
            {"ids": ids, "since": since, "until": until},
        )
    ]


class IncidentRuns(NamedTuple):
    incident_id: str
    kind: str
    sure: bool
    trace_ids: list[str]


def runs_by_incident(
    store: Store, kinds: Iterable[str], trace_ids: Iterable[str], since: int
) -> list[IncidentRuns]:
    """Return which of the traces have a main finding of these kinds, in incidents that lasted until `since`.

    Informational findings are left out. An incident may be listed several times. Rows from an earlier
    release have no kind, so they are all returned.
    """
    return [
        IncidentRuns(*row)
        for ids in in_chunks(trace_ids)
        for row in store.rows(
            "SELECT incident_id, kind, sure, groupUniqArray(trace_id) FROM incident_findings FINAL"
            " WHERE trace_id IN {ids:Array(String)} AND kind IN {kinds:Array(String)}"
            " AND incident_id NOT IN (SELECT id FROM incidents WHERE ended_at < {since:Int64})"
            " AND status != 'withdrawn' AND NOT informational AND NOT related"
            " GROUP BY incident_id, kind, sure",
            {"ids": ids, "kinds": [*kinds, ""], "since": since},
        )
    ]


@dataclass(frozen=True)
class FindingTotals:
    """Totals over an incident's findings.

    Withdrawn and related findings are left out. Informational findings count only if the incident has no
    others, and warnings only until one has come true.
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
    owners: Owners
    """Of all findings that were not withdrawn."""
    known_owners: Owners
    kinds: list[str]
    """The kinds of all findings that were not withdrawn, even those that do not count."""
    related: list[tuple[str, str]]
    """The kinds and subjects of the related findings about runs."""
    related_metrics: list[str]
    """The metrics of the related regressions."""
    release: dict[str, str]
    """The release in the related regression with the largest effect, if there is one."""
    release_size: float
    release_share: float
    # The rest describe the main finding: active before resolved, then one whose effect is large enough to
    # raise the severity, then one that names a release, then a score's, then the largest, then the latest.
    kind: str
    subject: str
    headline: str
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
        argMin(onset, (NOT eligible, late, onset)), max(latest), maxIf(seen_at, counted OR NOT any_valid),
        countIf(recent), uniqExactIf(session, recent), minIf(onset, recent),
        sumIf(wasted_usd, counted AND seen_at > {{now:Int64}} - {IMPACT_WINDOW}),
        max(counted AND accepted), uniqExactIf(metric, counted),
        arrayMap(pair -> pair.2,
            groupArraySortedIf({_MAX_AGENTS})((agent_joined_at, own_agent), first_of_agent)),
        max(environment), {all_owners("status != 'withdrawn'")},
        {all_owners("status != 'withdrawn'", known_only=True)},
        groupUniqArrayIf(toString(kind), status != 'withdrawn'),
        groupUniqArrayIf({_MAX_RELATED_CAUSES})(
            (toString(kind), subject), related AND trace_id != '' AND status != 'withdrawn'),
        arraySort(groupUniqArrayIf(toString(metric), related AND metric != '' AND status != 'withdrawn')),
        argMaxIf(release, size, blamed), maxIf(size, blamed),
        argMaxIf(ifNull(session_share, 0), size, blamed),
        argMaxIf(kind, priority, counted), argMaxIf(subject, priority, counted),
        argMaxIf(headline, priority, NOT related),
        argMaxIf(metric, priority, NOT related), argMaxIf(cohort, priority, NOT related),
        argMaxIf(effect, priority, NOT related),
        argMax(size, priority), argMaxIf(session_share, priority, NOT related),
        argMax(summary, priority), argMax(span_id, priority),
        arrayConcat(
            argMax(arrayPushFront(examples, trace_id), priority),
            arrayMap(pair -> pair.2, groupArraySortedIf({MAX_EXAMPLES})((-detected_at, trace_id), counted)))
    FROM (
        SELECT *, counted AND detected_at > latest - {IMPACT_WINDOW} AS recent,
            related AND notEmpty(release) AND status != 'withdrawn' AS blamed,
            (counted, NOT related, status = 'active',
                (size >= 0.5) + (size >= 1 AND ifNull(session_share, 0) >= 0.05),
                notEmpty(release), startsWith(metric, 'score:'), size, stage, recent, sure, detected_at,
                finding_id) AS priority,
            min(joined_at) OVER (PARTITION BY incident_id, own_agent) AS agent_joined_at,
            own_agent != '' AND row_number() OVER (PARTITION BY incident_id, own_agent) = 1 AS first_of_agent
        FROM (
            SELECT *, eligible AND (stage = 0 OR stage = last_stage) AS counted,
                max(if(eligible AND (stage = 0 OR stage = last_stage), detected_at, 0))
                    OVER incident AS latest
            FROM (
                SELECT *, valid AND (NOT informational OR NOT any_alerting) AS eligible
                FROM (
                    SELECT *, status != 'withdrawn' AND NOT related AS valid,
                        if(related, '', agent) AS own_agent, max(valid) OVER incident AS any_valid,
                        max(valid AND NOT informational) OVER incident AS any_alerting,
                        argMax(stage, (valid, NOT informational, sure, stage)) OVER incident AS last_stage
                    FROM incident_findings FINAL WHERE incident_id IN {{ids:Array(String)}}
                    WINDOW incident AS (PARTITION BY incident_id)
                )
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
