"""The table `incident_findings`. Figures are recounted from it, so a repeated finding changes none."""

from collections.abc import Iterable
from dataclasses import dataclass

from fleetlens_analytics.incidents.claims import MOST_EXAMPLES
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.incident import Member
from fleetlens_core.store import Store, in_chunks

RECENT = 15 * MINUTE
"""Impact is measured over this long, up to an incident's latest finding by the runs' own times."""

_MOST_AGENTS = 10_000


@dataclass(frozen=True)
class Tally:
    """Of the findings that were not withdrawn. Informational ones count only where there are no others."""

    findings: int
    sessions: int
    active: bool
    informational: bool
    sure: bool
    late: bool
    wasted_usd: float | None
    onset: int
    """Old evidence does not backdate an incident that has fresh evidence."""
    last_at: int
    last_seen: int
    recent_runs: int
    recent_sessions: int
    recent_onset: int
    recent_usd: float | None
    accepted: bool
    metrics: int
    metric: str
    cohort: dict[str, str]
    effect: float | None
    size: float
    session_share: float | None
    summary: str
    agents: list[str]
    environment: str
    span_id: str
    examples: list[str]


# `counts` picks the rows to count. The highest `lead` gives the summary and the first example.
_TALLY = f"""
    SELECT incident_id, countIf(counts), uniqExactIf(session, counts), max(counts AND status = 'active'),
        NOT max(firm), max(counts AND sure), min(late OR NOT counts), sumIf(wasted_usd, counts),
        argMin(onset, (NOT counts, late, onset)), max(latest), maxIf(seen_at, counts OR NOT any_left),
        countIf(recent), uniqExactIf(session, recent), minIf(onset, recent),
        sumIf(wasted_usd, counts AND seen_at > {{now:Int64}} - {RECENT}),
        max(counts AND accepted), uniqExactIf(metric, counts), argMax(metric, lead), argMax(cohort, lead),
        argMax(effect, lead), argMax(size, lead), argMax(session_share, lead),
        argMax(summary, lead),
        arrayMap(each -> each.2, groupArraySortedIf({_MOST_AGENTS})((first_named, agent), names_agent)),
        max(environment), argMax(span_id, lead),
        arrayConcat(
            argMax(arrayPushFront(examples, trace_id), lead),
            arrayMap(each -> each.2, groupArraySortedIf({MOST_EXAMPLES})((-detected_at, trace_id), counts)))
    FROM (
        SELECT *, counts AND detected_at > latest - {RECENT} AS recent,
            (counts, status = 'active', size, recent, sure, detected_at, finding_id) AS lead,
            min(joined_at) OVER (PARTITION BY incident_id, agent) AS first_named,
            agent != '' AND row_number() OVER (PARTITION BY incident_id, agent) = 1 AS names_agent
        FROM (
            SELECT *, stands AND (NOT informational OR NOT firm) AS counts,
                max(if(stands AND (NOT informational OR NOT firm), detected_at, 0)) OVER own AS latest
            FROM (
                SELECT *, status != 'withdrawn' AS stands, max(status != 'withdrawn') OVER own AS any_left,
                    max(status != 'withdrawn' AND NOT informational) OVER own AS firm
                FROM incident_findings FINAL WHERE incident_id IN {{ids:Array(String)}}
                WINDOW own AS (PARTITION BY incident_id)
            ) WINDOW own AS (PARTITION BY incident_id)
        )
    ) GROUP BY incident_id
"""


def tally(store: Store, incident_ids: Iterable[str], now: int) -> dict[str, Tally]:
    return {
        incident_id: Tally(*figures)
        for ids in in_chunks(incident_ids)
        for incident_id, *figures in store.rows(_TALLY, {"ids": ids, "now": now})
    }


def known(store: Store, finding_ids: Iterable[str]) -> dict[str, Member]:
    """Each finding's place in the latest incident that it joined."""
    return {
        member.finding_id: member
        for ids in in_chunks(finding_ids)
        for member in store.select(
            Member,
            "FROM incident_findings WHERE finding_id IN {ids:Array(String)}"
            " ORDER BY joined_at DESC, version DESC LIMIT 1 BY finding_id",
            {"ids": ids},
        )
    }
