"""The title and the severities of each kind of incident. Most of them come from the detectors."""

from fleetlens_analytics.detectors.detector import IncidentType
from fleetlens_analytics.detectors.registry import DETECTORS
from fleetlens_core.model.incident import Incident, Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.symptom import counted_by, is_symptom_metric

_WITHOUT_FINDINGS = (
    IncidentType(kind=Kind.NO_TRAFFIC, title="Runs have stopped arriving"),
    IncidentType(
        kind=Kind.NO_SCORES, title="Scores have stopped arriving", highest_severity=Severity.WARNING
    ),
    IncidentType(kind=Kind.PIPELINE_FAULT, title="Part of Fleetlens has stopped working"),
    IncidentType(kind=Kind.DATA_DAMAGED, title="Stored data was damaged"),
)

INCIDENT_TYPES: dict[Kind, IncidentType] = {each.kind: each for each in (*DETECTORS, *_WITHOUT_FINDINGS)}


def title(incident: Incident, agents: int) -> str:
    """Return the full title. `agents` is the number affected, which may be more than the incident lists."""
    who = incident.agent or "Fleet"
    if incident.has_several_agents:
        who += f" and {agents - 1:,} more"
    if incident.environment:
        who += f" ({incident.environment})"
    return f"{who}: {_problem(incident)}{_cohort(incident)}"


def _problem(incident: Incident) -> str:
    incident_type = INCIDENT_TYPES[incident.kind]
    if incident.subject in incident_type.titles_by_subject:
        return incident_type.titles_by_subject[incident.subject]
    if incident.kind is Kind.COHORT_REGRESSION and is_symptom_metric(incident.metric):
        return f"More {counted_by(incident.metric)}"
    text = incident_type.title
    if incident.metric and not incident_type.title_names_metric:
        text += f" in {incident.metric}"
    if incident.subject:
        text += incident_type.subject_format.format(incident.subject)
    return text


def _cohort(incident: Incident) -> str:
    already_named = {("agent", incident.agent), ("environment", incident.environment)}
    cohort = ", ".join(f"{name}={value}" for name, value in sorted(incident.cohort.items() - already_named))
    if not cohort:
        return ""
    return f" ({cohort})" if INCIDENT_TYPES[incident.kind].title_names_metric else f" for {cohort}"
