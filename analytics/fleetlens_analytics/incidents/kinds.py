"""The title and the severities of each kind of incident. Most of them come from the detectors."""

from collections.abc import Mapping

from fleetlens_analytics.cohorts import wording
from fleetlens_analytics.cohorts.score_units import score_unit
from fleetlens_analytics.detectors.detector import IncidentType
from fleetlens_analytics.detectors.environment.fault import fault_headline
from fleetlens_analytics.detectors.registry import DETECTORS
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.incident import Incident, Severity
from fleetlens_core.model.kinds import COHORT_SCAN_KINDS, Kind
from fleetlens_core.queries.incident_findings import FindingTotals
from fleetlens_core.settings import Settings

_WITHOUT_FINDINGS = (
    IncidentType(kind=Kind.NO_TRAFFIC, title="Runs have stopped arriving"),
    IncidentType(
        kind=Kind.NO_SCORES, title="Scores have stopped arriving", highest_severity=Severity.WARNING
    ),
    IncidentType(kind=Kind.PIPELINE_FAULT, title="Part of Fleetlens has stopped working"),
    IncidentType(kind=Kind.DATA_DAMAGED, title="Stored data was damaged"),
)

INCIDENT_TYPES: dict[Kind, IncidentType] = {each.kind: each for each in (*DETECTORS, *_WITHOUT_FINDINGS)}


def headline(finding: Finding, settings: Settings, known: Mapping[str, str]) -> str:
    """Return one line with the figures of a finding about a cohort, or "" for any other finding.

    `known` are the dimension values that the line need not name.
    """
    if finding.kind in COHORT_SCAN_KINDS:
        return wording.headline(finding, score_unit(finding.metric, settings), known)
    return fault_headline(finding) if finding.kind is Kind.ENVIRONMENT_FAULT else ""


def problem(kind: Kind, subject: str) -> str:
    """Return words such as "Runs are looping on search"."""
    incident_type = INCIDENT_TYPES[kind]
    if subject in incident_type.titles_by_subject:
        return incident_type.titles_by_subject[subject]
    return incident_type.title + (incident_type.subject_format.format(subject) if subject else "")


def title(incident: Incident, totals: FindingTotals, agents: int) -> str:
    """Return the full title. `agents` is the number affected, which may be more than the incident lists."""
    who = incident.agent or "Fleet"
    if incident.has_several_agents:
        who += f" and {agents - 1:,} more"
    if incident.environment:
        who += f" ({incident.environment})"
    since = f" since {wording.cohort_words(totals.release)}" if totals.release else ""
    return f"{who}: {totals.headline or _without_figures(incident)}{since}"


def _without_figures(incident: Incident) -> str:
    text = problem(incident.kind, incident.subject)
    if incident.kind in COHORT_SCAN_KINDS:
        text += f" in {wording.metric_words(incident.metric)}"
    already_named = {("agent", incident.agent), ("environment", incident.environment)}
    cohort = dict(sorted(incident.cohort.items() - already_named))
    return f"{text} for {wording.cohort_words(cohort)}" if cohort else text
