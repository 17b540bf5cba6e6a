"""The rows and columns that a limited caller sees of each table that is not read by trace id.

Every rule reads only current rows, because an earlier version may have had other owners.
"""

from fleetlens_core.model.owners import Limits
from fleetlens_core.model.prompt import PROMPT_CHANGE
from fleetlens_core.queries.owners import inside, is_allowed

# What a finding about a cohort may show. The rest describes other cohorts, or the whole fleet.
_COHORT_EVIDENCE = (
    *("observed", "expected", "effect", "effect_interval", "runs", "sessions", "series", "also_moved"),
    *("failures", "agents", "errors", "heuristic", "moved", "came_with"),
    *("as_of", "resolution", "resolved_at", "ended_at"),
)
_NORM_EVIDENCE = ("usual_p99", "usual_of_runs")
# A regression's summary goes on to other releases and to the fleet, and a runaway's to its agent's norm.
_SUMMARY = r"replaceRegexpOne(summary, '(?s)(\\. That is |; 99% of this agent).*', '.')"
_NO_SHARE = "The share of sessions affected counts other teams too, so it is not shown"
_NO_TEXTS, _NO_MAP = "CAST([], 'Array(String)')", "CAST(map(), 'Map(String, String)')"

# What replaces the columns of a shared incident. `incidents/shared.py` fills some in again.
_OF_SHARED_INCIDENT = {
    **dict.fromkeys(("title", "subject", "metric", "service", "example_span_id"), "''"),
    **dict.fromkeys(("kinds", "related_causes", "agents", "examples"), _NO_TEXTS),
    "cohort": _NO_MAP,
    "started_at": "opened_at",
    "last_seen": "opened_at",
}


def visible_tables(limits: Limits) -> dict[str, str]:
    """Return a query for each table, with the table's columns. Bind `limit_values(limits)`."""
    own, by_team = inside(limits), inside(limits, "within")
    own_incidents = f"(SELECT id FROM incidents FINAL WHERE {own})"
    variants = f"FROM prompt_variants FINAL WHERE {own}"
    notifications = f"FROM notifications FINAL WHERE incident_id IN {own_incidents}"
    # A silence by kind, agent or environment that may cover the caller's incidents is shown, without text.
    covers_some = (
        "incident_id = '' AND empty(within) AND (agent = '' AND environment = '' OR (agent, environment) IN ("
        "SELECT arrayJoin([(agent, environment), (agent, ''), ('', environment)])"
        f" FROM incidents FINAL WHERE {own}))"
    )
    return {
        "summaries": f"SELECT * FROM summaries FINAL WHERE {own}",
        "runs": f"SELECT * FROM summaries FINAL WHERE is_run AND {own}",
        "findings": _masked(
            f"FROM findings FINAL WHERE {own}",
            summary=_SUMMARY,
            evidence=_evidence(f"(SELECT agent {variants})"),
            session_share="CAST(NULL, 'Nullable(Float64)')",
            controls=_NO_TEXTS,
        ),
        "acceptances": "SELECT * FROM acceptances"
        f" WHERE finding_id IN (SELECT id FROM findings FINAL WHERE trace_id = '' AND {own})",
        "incident_findings": _masked(
            f"FROM incident_findings FINAL WHERE {own}",
            summary=_SUMMARY,
            session_share="CAST(NULL, 'Nullable(Float64)')",
        ),
        "incidents": _incidents(limits),
        "incident_actions": f"SELECT * FROM incident_actions FINAL WHERE {by_team}"
        f" OR incident_id IN {own_incidents}",
        "silences": _masked(
            f", {by_team} OR incident_id IN {own_incidents} AS is_own"
            f" FROM silences FINAL WHERE is_own OR ({covers_some})",
            author="if(is_own, author, '')",
            note="if(is_own, note, '')",
        ),
        "notifications": f"SELECT * {notifications}",
        "delivery_attempts": "SELECT * FROM delivery_attempts FINAL"
        f" WHERE notification_id IN (SELECT id {notifications})",
        "prompt_variants": f"SELECT * {variants}",
        "erasures": f"SELECT * FROM erasures FINAL WHERE {by_team}",
        "action_log": f"SELECT * FROM action_log FINAL WHERE {by_team}",
    }


def _masked(rows: str, **columns: str) -> str:
    """`rows` follows `SELECT *`. It may begin with more columns, for the replacements to use."""
    replaced = ", ".join(f"{value} AS {name}" for name, value in columns.items())
    return f"SELECT * REPLACE ({replaced}) FROM (SELECT * {rows})"


def _evidence(own_agents: str) -> str:
    shown = (
        f"multiIf(pair.1 = '{PROMPT_CHANGE}', JSONExtractString(pair.2, 'agent') IN {own_agents},"
        f" trace_id = '', pair.1 IN {_COHORT_EVIDENCE}, pair.1 NOT IN {_NORM_EVIDENCE})"
    )
    value = """if(pair.1 = 'series', replaceRegexpAll(pair.2, '"fleet":[^,}]+', '"fleet":null'), pair.2)"""
    pairs = f"arrayFilter(pair -> {shown}, JSONExtractKeysAndValuesRaw(evidence))"
    members = f"arrayMap(pair -> concat(toJSONString(pair.1), ':', {value}), {pairs})"
    return f"concat(char(123), arrayStringConcat({members}, ','), char(125))"


def _with_own_findings(limits: Limits) -> str:
    """Return a subquery for the ids of the shared incidents in which the caller has a main finding."""
    may_have = " AND ".join(
        f"(empty(owners['{name}']) OR arrayExists(each -> {is_allowed(name, 'each')}, owners['{name}']))"
        for name in limits
    )
    shared = f"SELECT id FROM incidents FINAL WHERE {may_have} AND NOT {inside(limits)}"
    return (
        f"(SELECT incident_id FROM incident_findings FINAL WHERE incident_id IN ({shared})"
        f" AND {inside(limits)} AND status != 'withdrawn' AND NOT related)"
    )


def _incidents(limits: Limits) -> str:
    """Occurrences are counted again, among the incidents that the caller sees."""
    window = (
        "OVER (PARTITION BY cause, agent, environment, resolution = 'withdrawn' ORDER BY opened_at, sequence"
        " ROWS BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW)"
    )
    agent_allowed = is_allowed("agent", "agent") if "agent" in limits else "true"
    environment_allowed = is_allowed("environment", "environment") if "environment" in limits else "true"
    added = (
        f"{inside(limits)} AS is_own, {inside(limits, 'known_owners')} AS is_own_so_far,"
        f" row_number() {window} AS place, lagInFrame(id) {window} AS before"
    )
    # The share of sessions is a share of every team's.
    impact = """replaceRegexpOne(impact, '"session_share":[^,}]+', '"session_share":null')"""
    reason = f"if(text LIKE '%of sessions%', '{_NO_SHARE}', text)"
    return _masked(
        f", {added} FROM incidents FINAL WHERE is_own OR id IN {_with_own_findings(limits)}",
        **{name: f"if(is_own, {name}, {blank})" for name, blank in _OF_SHARED_INCIDENT.items()},
        agent=f"if(is_own OR (length(agents) <= 1 AND {agent_allowed}), agent, '')",
        environment=f"if(is_own OR {environment_allowed}, environment, '')",
        owners="mapFilter((dimension, listed) -> is_own, owners)",
        known_owners="mapFilter((dimension, listed) -> is_own OR is_own_so_far, known_owners)",
        summary=f"if(is_own, {_SUMMARY}, '')",
        impact=f"if(is_own, {impact}, '')",
        reasons=f"if(is_own, arrayDistinct(arrayMap(text -> {reason}, reasons)), [])",
        occurrence="toUInt32(least(occurrence, place))",
        previous_id="if(previous_id = '', '', before)",
        relapses="toUInt32(least(relapses, place - 1))",
    )
