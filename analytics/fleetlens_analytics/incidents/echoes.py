"""Regressions that only repeat another incident: looping runs are also slow, costly and bad."""

from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.store import Store

# Any other dimension says where the problem lies, which is news.
_SIGNATURE = {"agent", "service", "environment"}
# A few loops are among the worst runs of any regression, without being its cause.
_LEAST_SHARE = 0.1
# These count the very runs that those incidents hold, however few they are.
_OWN_RATES = ("loop_rate", "exhaustion_rate")
# Broken prefixes cost only money, by which their own incident is graded.
_PREFIX_BREAK_RATE = "prefix_break_rate"
_MOST_INCIDENTS = 1000


def is_echo(store: Store, finding: Finding) -> bool:
    """Whether its worst runs, and a good part of all its runs, are in incidents that people are told of."""
    whole_agent = finding.kind is Kind.COHORT_REGRESSION and finding.cohort.keys() <= _SIGNATURE
    if not (whole_agent and finding.examples):
        return False
    if finding.metric == _PREFIX_BREAK_RATE:
        return True
    incidents = store.rows(
        "SELECT id FROM incidents FINAL WHERE kind IN ('loop', 'context_exhausted') AND severity != 'info'"
        f" AND last_seen >= {{onset:Int64}} ORDER BY last_seen DESC LIMIT {_MOST_INCIDENTS}",
        {"onset": finding.onset or finding.detected_at},
    )
    ((examples, runs),) = store.rows(
        "SELECT sum(examples), sum(runs) FROM (SELECT uniqExact(trace_id) AS runs,"
        " uniqExactIf(trace_id, trace_id IN {examples:Array(String)}) AS examples"
        " FROM incident_findings FINAL WHERE incident_id IN {ids:Array(String)} AND status != 'withdrawn'"
        " GROUP BY incident_id HAVING examples > 0)",
        {"ids": [each for (each,) in incidents], "examples": finding.examples},
    )
    least = 0 if finding.metric in _OWN_RATES else _LEAST_SHARE * finding.evidence.get("runs", 0)
    return bool(examples >= len(finding.examples) and runs >= least)
