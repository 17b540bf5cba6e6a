"""How each kind of incident is worded, and how grave it is before its impact is counted."""

from dataclasses import dataclass

from fleetlens_core.rows.incident import Incident, IncidentKind, Severity
from fleetlens_core.rows.loop import Pattern


@dataclass(frozen=True)
class Profile:
    happening: str
    subject: str = " ({})"
    """How the title names the tool, model or rule."""
    usual: Severity = Severity.WARNING
    highest: Severity = Severity.CRITICAL
    """Forecasts, and faults that spoil measurements without hurting users, stop at a warning."""


PROFILES = {
    IncidentKind.LOOP: Profile("Runs are looping", " on {}"),
    IncidentKind.CONTEXT_RISK: Profile("Runs are about to exhaust their context", highest=Severity.WARNING),
    IncidentKind.CONTEXT_EXHAUSTED: Profile("Runs are exhausting their context"),
    IncidentKind.COHORT_REGRESSION: Profile("Regression"),
    IncidentKind.SUSPICIOUS_IMPROVEMENT: Profile("Unexplained improvement", highest=Severity.WARNING),
    IncidentKind.ENVIRONMENT_FAULT: Profile("The environment is failing runs"),
    IncidentKind.PREFIX_BREAK: Profile("Prompts are breaking their cached prefix", usual=Severity.INFO),
    IncidentKind.MODEL_CHANGED: Profile("The model changed in mid-run", highest=Severity.WARNING),
    IncidentKind.FALSE_COMPLETION: Profile("Runs report a success that their steps or scores contradict"),
    IncidentKind.REWARD_HACKING: Profile("Runs appear to tamper with their tests or grader"),
    IncidentKind.SPLIT_LEAK: Profile(
        "Tasks appear in more than one data set split", highest=Severity.WARNING
    ),
    IncidentKind.REPLAY_DIVERGENCE: Profile("Replayed messages led to different or repeated actions"),
    IncidentKind.NO_TRAFFIC: Profile("Runs have stopped arriving"),
    IncidentKind.NO_SCORES: Profile("Scores have stopped arriving", highest=Severity.WARNING),
    IncidentKind.PIPELINE_FAULT: Profile("Part of Fleetlens has stopped working"),
    IncidentKind.DATA_DAMAGED: Profile("Stored data was damaged"),
}


def title(incident: Incident, agents: int) -> str:
    """`agents` is how many it concerns, which may be more than it lists."""
    profile = PROFILES[incident.kind]
    text = profile.happening
    fault = incident.kind is IncidentKind.ENVIRONMENT_FAULT  # its words already say what its metric is
    if incident.metric and not fault:
        text += f" in {incident.metric}"
    if incident.kind is IncidentKind.LOOP and incident.subject == Pattern.RUNAWAY:
        text = "Runs are going far beyond their usual size"
    elif incident.subject:
        text += profile.subject.format(incident.subject)
    said = {("agent", incident.agent), ("environment", incident.environment)}
    if cohort := ", ".join(f"{name}={value}" for name, value in sorted(incident.cohort.items() - said)):
        text += f" ({cohort})" if fault else f" for {cohort}"
    who = incident.agent or "Fleet"
    if incident.shared:
        who += f" and {agents - 1:,} more"
    return f"{who} ({incident.environment}): {text}" if incident.environment else f"{who}: {text}"
