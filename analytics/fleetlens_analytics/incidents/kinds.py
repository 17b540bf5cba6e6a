"""How each kind of incident is worded, and how grave it is before its impact is counted."""

from dataclasses import dataclass

from fleetlens_core.model.incident import Incident, Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.loop import Pattern


@dataclass(frozen=True)
class Profile:
    happening: str
    subject: str = " ({})"
    """How the title names the tool, model or rule."""
    usual: Severity = Severity.WARNING
    highest: Severity = Severity.CRITICAL
    """Forecasts, and faults that spoil measurements without hurting users, stop at a warning."""


PROFILES = {
    Kind.LOOP: Profile("Runs are looping", " on {}"),
    Kind.CONTEXT_RISK: Profile("Runs are about to exhaust their context", highest=Severity.WARNING),
    Kind.CONTEXT_EXHAUSTED: Profile("Runs are exhausting their context"),
    Kind.COHORT_REGRESSION: Profile("Regression"),
    Kind.SUSPICIOUS_IMPROVEMENT: Profile("Unexplained improvement", highest=Severity.WARNING),
    Kind.ENVIRONMENT_FAULT: Profile("The environment is failing runs"),
    Kind.PREFIX_BREAK: Profile("Prompts are breaking their cached prefix", usual=Severity.INFO),
    Kind.MODEL_CHANGED: Profile("The model changed in mid-run", highest=Severity.WARNING),
    Kind.FALSE_COMPLETION: Profile("Runs report a success that their steps or scores contradict"),
    Kind.REWARD_HACKING: Profile("Runs appear to tamper with their tests or grader"),
    Kind.SPLIT_LEAK: Profile("Tasks appear in more than one data set split", highest=Severity.WARNING),
    Kind.REPLAY_DIVERGENCE: Profile("Replayed messages led to different or repeated actions"),
    Kind.NO_TRAFFIC: Profile("Runs have stopped arriving"),
    Kind.NO_SCORES: Profile("Scores have stopped arriving", highest=Severity.WARNING),
    Kind.PIPELINE_FAULT: Profile("Part of Fleetlens has stopped working"),
    Kind.DATA_DAMAGED: Profile("Stored data was damaged"),
}


def title(incident: Incident, agents: int) -> str:
    """`agents` is how many it concerns, which may be more than it lists."""
    profile = PROFILES[incident.kind]
    text = profile.happening
    fault = incident.kind is Kind.ENVIRONMENT_FAULT  # its words already say what its metric is
    if incident.metric and not fault:
        text += f" in {incident.metric}"
    if incident.kind is Kind.LOOP and incident.subject == Pattern.RUNAWAY:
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
