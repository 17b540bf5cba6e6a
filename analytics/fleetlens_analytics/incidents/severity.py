"""How grave an incident is, and why. Pure."""

from fleetlens_analytics.incidents.effects import effect_text
from fleetlens_analytics.incidents.kinds import PROFILES
from fleetlens_analytics.incidents.members import RECENT, Tally
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.model.incident import Incident, Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.settings.alerts import AlertSettings, Criticality

# Two bad sessions in three is a test, not an outage.
_FEWEST_SESSIONS = 10
# A narrower problem is graded up only for being deep or long, and only if it reaches this share.
_NOTICEABLE_SHARE = 0.05
_LONG = HOUR
_LEVELS = list(Severity)


def duration_text(nanoseconds: int) -> str:
    hours, minutes = divmod(max(nanoseconds, 0) // MINUTE, 60)
    if hours >= 48:
        return f"{hours // 24} days"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def grade(incident: Incident, tally: Tally, settings: AlertSettings) -> tuple[Severity, list[str]]:
    """One level above the kind's usual for great impact, then adjusted for doubt and criticality."""
    impact = _impact(incident, tally, settings)
    reasons = [text for text, _ in impact]
    if tally.informational:
        return Severity.INFO, [*reasons, "Its findings are informational"]
    if incident.background:
        return Severity.INFO, [*reasons, "This rate is usual for the agent"]
    profile = PROFILES[incident.kind]
    rank = profile.usual.rank + any(grave for _, grave in impact)
    if incident.kind is Kind.PREFIX_BREAK and (tally.recent_usd or 0) >= settings.critical_usd:
        rank = Severity.CRITICAL.rank  # money is all that this kind costs
    if rank > profile.highest.rank:
        rank = profile.highest.rank
        reasons.append(f"This kind does not rise above {profile.highest} by impact")
    if not tally.sure:
        rank -= 1
        reasons.append("Lowered because confidence is low")
    rank += _criticality(incident, settings, reasons)
    if tally.late and rank > Severity.WARNING.rank:
        rank = Severity.WARNING.rank
        reasons.append("Held at warning because the evidence was over an hour old when it arrived")
    return _LEVELS[min(max(rank, 0), len(_LEVELS) - 1)], reasons


def _impact(incident: Incident, tally: Tally, settings: AlertSettings) -> list[tuple[str, bool]]:
    """Each measure in words, and whether it raises the severity."""
    if incident.kind is Kind.NO_TRAFFIC:
        return [("Steady traffic has stopped, so no problem can be seen", True)]
    if incident.kind is Kind.NO_SCORES:
        return [("Runs continue, but a fall in their quality cannot be seen", False)]
    found = []
    share = incident.impact.session_share
    enough = incident.standing or tally.recent_sessions >= _FEWEST_SESSIONS
    noticeable = enough and (share or 0) >= _NOTICEABLE_SHARE
    if share is not None:
        text = f"{share:.1%} of sessions affected"
        if not incident.standing:
            text += f" ({tally.recent_sessions:,} in {duration_text(RECENT)})"
        # A wide cohort may be only slightly worse, so there the effect decides with the share.
        wide = enough and share >= settings.critical_share
        found.append((text, wide and (tally.effect is None or tally.size >= 0.5)))
    if tally.effect is not None:
        found.append((effect_text(tally.metric, tally.effect), noticeable and tally.size >= 1))
    if tally.metrics > 1:
        found.append((f"{tally.metrics} metrics moved", False))
    if (lasted := tally.last_at - incident.started_at) >= _LONG:
        found.append((f"Going on for {duration_text(lasted)}", noticeable))
    if (usd := tally.recent_usd or 0) >= 0.01:
        found.append((f"${usd:,.2f} wasted", usd >= settings.critical_usd))
    return found or [(f"Findings so far: {tally.findings:,}", False)]


def _criticality(incident: Incident, settings: AlertSettings, reasons: list[str]) -> int:
    levels = {settings.criticality.get(agent, Criticality.NORMAL) for agent in incident.agents}
    if Criticality.HIGH in levels:
        reasons.append("Raised because the agent's criticality is high")
        return 1
    if levels == {Criticality.LOW}:
        reasons.append("Lowered because the agent's criticality is low")
        return -1
    return 0
